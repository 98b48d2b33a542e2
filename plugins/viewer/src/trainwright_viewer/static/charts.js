// Draws charts with Plotly. A chart is drawn when it comes near the viewport.
// Its container is reused when a live page refreshes, so the chart keeps its zoom.

const COLOURS = ["#2f7de1", "#e08a1e", "#2a9d68", "#c2559c", "#8268d8", "#c94f4f", "#3aa7b8"];
const MAX_POINTS_WITH_MARKERS = 60;
const chartsByTitle = new Map();

const plotlyLoaded = new Promise((resolve) => {
  if (window.Plotly) {
    resolve();
    return;
  }
  // Plotly's script tag has not been parsed yet. Load events do not bubble, so this listens in the capture phase.
  const onLoad = (event) => {
    if (event.target.id === "charts") resolve();
  };
  document.addEventListener("load", onLoad, true);
});

const viewportObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) {
        viewportObserver.unobserve(target);
        plotlyLoaded.then(() => setTimeout(() => drawChart(target)));
      }
    }
  },
  { rootMargin: "100px" },
);

/**
 * Return the container of a chart, and schedule the chart to be drawn. `title` must be unique on the page.
 * `onClick` receives the `customdata` of the point that was clicked.
 */
function chart(title, traces, { layout = {}, height = 230, onClick } = {}) {
  if (!chartsByTitle.has(title)) {
    chartsByTitle.set(title, el("div", { class: "chart", role: "img", "aria-label": title }));
  }
  const container = chartsByTitle.get(title);
  container.style.height = `${height}px`;
  container.chartSpec = { traces, layout, onClick };
  viewportObserver.observe(container);
  return container;
}

async function drawChart(container) {
  if (!container.isConnected) return;
  const { traces, layout } = container.chartSpec;
  const themeColour = (name) => getComputedStyle(container).getPropertyValue(name);
  const axis = { gridcolor: themeColour("--line"), zerolinecolor: themeColour("--line"), automargin: true };
  const themedLayout = {
    paper_bgcolor: themeColour("--card"),
    plot_bgcolor: themeColour("--card"),
    font: { color: themeColour("--faint"), family: "system-ui, sans-serif", size: 12 },
    margin: { l: 40, r: 10, t: 8, b: 30 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    showlegend: true,
    uirevision: "kept", // Plotly keeps the user's zoom for as long as this value stays the same.
    ...layout,
    xaxis: { ...axis, showgrid: false, zeroline: false, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  const isFirstDraw = !container.data;
  await Plotly.react(container, traces, themedLayout, { displayModeBar: false, responsive: true, showTips: false });
  if (isFirstDraw) {
    container.on("plotly_click", ({ points }) => {
      const point = points.find((candidate) => candidate.customdata);
      container.chartSpec.onClick?.(point?.customdata);
    });
  }
}

function discardCharts() {
  for (const container of chartsByTitle.values()) {
    viewportObserver.unobserve(container);
    if (container.data) Plotly.purge(container);
  }
  chartsByTitle.clear();
}

function seriesColour(index) {
  return COLOURS[index % COLOURS.length];
}

/** Escape text for a chart, because Plotly interprets some HTML tags, entities and %{templates} in any label. */
function escapeLabel(text) {
  return String(text)
    .replaceAll("&", "&amp;")
    .replaceAll("<", "&lt;")
    .replaceAll(">", "&gt;")
    .replaceAll("%{", "%&#123;");
}

function lineTrace(name, x, y, colour, { dash, customdata } = {}) {
  return {
    name: escapeLabel(name),
    x,
    y,
    customdata,
    mode: x.length <= MAX_POINTS_WITH_MARKERS ? "lines+markers" : "lines",
    line: { color: colour, width: 2, dash },
    marker: { size: 5 },
    yhoverformat: ".3f",
  };
}

/** Return a shaded band. `ranges` has a [low, high] pair for each x, or null where the band has no value. */
function bandTrace(x, ranges, colour) {
  const points = x.map((position, index) => ({ position, range: ranges[index] })).filter((point) => point.range);
  // The polygon runs forwards along the lower edge, and back along the upper edge.
  const reversed = [...points].reverse();
  return {
    x: [...points, ...reversed].map((point) => point.position),
    y: [...points.map((point) => point.range[0]), ...reversed.map((point) => point.range[1])],
    mode: "none",
    fill: "toself",
    fillcolor: `${colour}26`, // The suffix makes the colour 15% opaque.
    hoverinfo: "skip",
    showlegend: false,
  };
}

function stepAxis(lastStep, title) {
  return { title: { text: title, standoff: 4 }, dtick: lastStep < 9 ? 1 : undefined, range: [0.6, lastStep + 0.4] };
}

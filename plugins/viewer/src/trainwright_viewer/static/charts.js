// Draws charts with Plotly. A chart is drawn when it comes near the viewport.
//
// The user's zoom and hidden lines are kept here, and are applied to every drawing. Plotly's own `uirevision` would
// drop the zoom whenever new data changes the default range of an axis.

const COLOURS = ["#2f7de1", "#e08a1e", "#2a9d68", "#c2559c", "#8268d8", "#c94f4f", "#3aa7b8"];
const MAX_POINTS_WITH_MARKERS = 60;
const chartViewsByName = new Map();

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
 * Return a chart, and schedule it to be drawn. `title` must be unique on the page.
 * `onClick` receives the `customdata` of the point that was clicked.
 */
function chart(title, traces, { layout = {}, height = 230, onClick } = {}) {
  const name = `${currentAddress().path} ${title}`;
  if (!chartViewsByName.has(name)) chartViewsByName.set(name, { ranges: {}, hiddenTraces: [] });
  const container = el("div", { class: "chart", role: "img", "aria-label": title });
  container.view = chartViewsByName.get(name);
  container.spec = { traces, layout, height, onClick, theme: document.documentElement.dataset.theme };
  container.style.height = `${height}px`;

  const resetButton = el("button", { type: "button", hidden: "", click: () => resetZoom(container) }, "Reset zoom");
  const figure = keyed(title, el("div", { class: "figure" }, container, resetButton));
  figure.updateFrom = ({ firstChild: { spec } }) => {
    container.needsDrawing ||= JSON.stringify(spec) !== JSON.stringify(container.spec);
    container.spec = spec;
    container.style.height = `${spec.height}px`;
  };
  container.needsDrawing = true;
  return figure;
}

/** Draw the charts that are new or have changed, and free those of `earlierCharts` that have left the page. */
function updateCharts(earlierCharts, currentCharts) {
  for (const container of earlierCharts.filter((earlier) => !earlier.isConnected)) {
    viewportObserver.unobserve(container);
    if (container.data) Plotly.purge(container);
  }
  for (const container of currentCharts.filter((current) => current.needsDrawing)) viewportObserver.observe(container);
}

async function drawChart(container) {
  if (!container.isConnected) return;
  container.needsDrawing = false;
  // Plotly writes into the objects that it is given.
  const { traces, layout, height } = JSON.parse(JSON.stringify(container.spec));
  const { ranges, hiddenTraces } = container.view;
  const themeColour = (name) => getComputedStyle(container).getPropertyValue(name);
  const axis = { gridcolor: themeColour("--line"), zerolinecolor: themeColour("--line"), automargin: true };
  const zoom = (name) => ranges[name] && { range: [...ranges[name]], autorange: false };
  const themedLayout = {
    paper_bgcolor: themeColour("--card"),
    plot_bgcolor: themeColour("--card"),
    font: { color: themeColour("--faint"), family: "system-ui, sans-serif", size: 12 },
    margin: { l: 40, r: 10, t: 8, b: 30 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    showlegend: true,
    ...layout,
    xaxis: { ...axis, showgrid: false, zeroline: false, ...layout.xaxis, ...zoom("xaxis") },
    yaxis: { ...axis, ...layout.yaxis, ...zoom("yaxis") },
  };
  for (const trace of traces.filter(({ name }) => hiddenTraces.includes(name))) trace.visible = "legendonly";
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };
  const isFirstDraw = !container.data;
  await Plotly.react(container, traces, themedLayout, config);
  if (!container.isConnected) return;
  if (isFirstDraw) listenToChart(container);
  else if (container.drawnHeight !== height) Plotly.Plots.resize(container);
  container.drawnHeight = height;
  showResetButton(container);
}

function listenToChart(container) {
  container.on("plotly_click", ({ points }) => {
    container.spec.onClick?.(points.find((point) => point.customdata)?.customdata);
  });
  container.on("plotly_relayout", (changes) => {
    for (const axis of ["xaxis", "yaxis"]) {
      const isZoomed = Object.keys(changes).some((key) => key.startsWith(`${axis}.range`));
      if (isZoomed) container.view.ranges[axis] = [...container.layout[axis].range];
    }
    showResetButton(container);
  });
  container.on("plotly_restyle", () => {
    const hidden = container.data.filter((trace) => trace.visible === "legendonly");
    container.view.hiddenTraces = hidden.map((trace) => trace.name);
  });
  container.on("plotly_doubleclick", () => setTimeout(() => resetZoom(container)));
}

function showResetButton(container) {
  container.nextSibling.hidden = Object.keys(container.view.ranges).length === 0;
}

function resetZoom(container) {
  container.view.ranges = {};
  drawChart(container);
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

// Plotly charts. Each is drawn once it is near the window, and keeps its zoom while a live page is renewed.

const COLOURS = ["#2f7de1", "#e08a1e", "#2a9d68", "#c2559c", "#8268d8", "#c94f4f", "#3aa7b8"];
const colour = (index) => COLOURS[index % COLOURS.length];
const drawn = new Map();

const chartsReady = new Promise((resolve) => {
  if (window.Plotly) resolve();
  else document.addEventListener("load", (event) => event.target.id === "charts" && resolve(), true);
});

// Plotly reads a few tags and entities in any label.
const inert = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");

const nearby = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) {
      nearby.unobserve(target);
      chartsReady.then(() => setTimeout(() => draw(target)));
    }
  }
}, { rootMargin: "100px" });

function chart(title, traces, { layout = {}, height = 230, onClick } = {}) {
  if (!drawn.has(title)) drawn.set(title, el("div", { class: "chart", role: "img", "aria-label": title }));
  const holder = drawn.get(title);
  holder.style.height = `${height}px`;
  holder.wanted = { traces, layout, onClick };
  nearby.observe(holder);
  return holder;
}

async function draw(holder) {
  if (!holder.isConnected) return;
  const { traces, layout } = holder.wanted;
  const shade = (name) => getComputedStyle(holder).getPropertyValue(name);
  const axis = { gridcolor: shade("--line"), zerolinecolor: shade("--line"), automargin: true };
  const first = !holder.data;
  await Plotly.react(holder, traces, {
    paper_bgcolor: shade("--card"),
    plot_bgcolor: shade("--card"),
    font: { color: shade("--faint"), family: "system-ui, sans-serif", size: 12 },
    margin: { l: 40, r: 10, t: 8, b: 30 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    showlegend: true,
    uirevision: "kept",
    ...layout,
    xaxis: { ...axis, showgrid: false, zeroline: false, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { displayModeBar: false, responsive: true, showTips: false });
  if (first) holder.on("plotly_click", ({ points }) => holder.wanted.onClick?.(points.find((point) => point.customdata)?.customdata));
}

function forgetCharts() {
  for (const holder of drawn.values()) {
    nearby.unobserve(holder);
    if (holder.data) Plotly.purge(holder);
  }
  drawn.clear();
}

function line(name, x, y, tint, { dash, customdata } = {}) {
  const dots = x.length <= 60;
  return { name: inert(name), x, y, customdata, mode: dots ? "lines+markers" : "lines", line: { color: tint, width: 2, dash }, marker: { size: 5 }, yhoverformat: ".3f" };
}

function band(x, ranges, tint) {
  const known = x.map((at, index) => [at, ranges[index]]).filter(([, range]) => range);
  const back = [...known].reverse();
  return {
    x: [...known, ...back].map(([at]) => at),
    y: [...known.map(([, range]) => range[0]), ...back.map(([, range]) => range[1])],
    mode: "none", fill: "toself", fillcolor: `${tint}26`, hoverinfo: "skip", showlegend: false,
  };
}

const stepAxis = (last, title) => ({ title: { text: title, standoff: 4 }, dtick: last < 9 ? 1 : undefined, range: [0.6, last + 0.4] });

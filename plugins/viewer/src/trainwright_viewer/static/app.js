// Routes, the theme, and following a live home. A view returns its data, and a function that shows it.

const POLL_MS = 3000;
const ROUTES = [
  [/^runs$/, runsView], [/^episodes$/, episodesView], [/^fleet$/, fleetView],
  [/^run\/([^/]+)$/, runView], [/^run\/([^/]+)\/step\/(\d+)$/, stepView],
  [/^episode\/([^/]+)$/, episodeView], [/^episode\/([^/]+)\/item\/(\d+)$/, itemView],
];
const main = document.querySelector("main");
const pulse = document.getElementById("pulse");
let shown = {};
let asked = 0;

async function show({ anew = false } = {}) {
  const [turn, hash] = [++asked, location.hash];
  const [given, search] = hash.replace(/^#\/?/, "").split("?");
  const path = given || source.start;
  let data, render;
  try {
    const [pattern, view] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
    if (!view) throw new Error("There is no such page.");
    [data, render] = await view(path.match(pattern).slice(1), Object.fromEntries(new URLSearchParams(search)));
    pulse.textContent = source.live ? "following" : "report";
  } catch (error) {
    if (hash === shown.hash) return void (pulse.textContent = "no connection");
    [data, render] = [error.message, () => [heading("Nothing to show"), el("p", {}, error.message)]];
  }
  const text = JSON.stringify(data);
  if (turn !== asked || (!anew && hash === shown.hash && text === shown.text)) return;
  if (hash !== shown.hash || anew) forgetCharts();
  const restore = path === shown.path ? rememberPlace() : beginAtTheTop;
  main.replaceChildren(...present(render()));
  restore();
  document.title = `${main.querySelector("h1").textContent} · Trainwright`;
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === address(path) ? "page" : null;
  shown = { hash, path, text };
}

function beginAtTheTop() {
  scrollTo(0, 0);
  if (shown.path) main.querySelector("h1").focus();
}

function rememberPlace() {
  const all = (selector) => [...main.querySelectorAll(selector)];
  const reachable = "a, select, input, summary, [tabindex]";
  const [top, focused] = [scrollY, all(reachable).indexOf(document.activeElement)];
  const [open, scrolled] = [all("details").map((one) => one.open), all(".scroll").map((one) => [one.scrollLeft, one.scrollTop])];
  return () => {
    all("details").forEach((one, index) => (one.open = open[index] ?? false));
    all(".scroll").forEach((one, index) => one.scrollTo(...(scrolled[index] ?? [0, 0])));
    all(reachable)[focused]?.focus({ preventScroll: true });
    scrollTo(0, top);
  };
}

async function follow() {
  const busy = document.activeElement.matches(CSS.supports("selector(:open)") ? "input, select:open" : "input, select") || !getSelection().isCollapsed;
  if (!document.hidden && !busy) await show();
  setTimeout(follow, POLL_MS);
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme").textContent = theme === "dark" ? "Light" : "Dark";
}

document.getElementById("theme").addEventListener("click", () => {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  if (source.live) localStorage.theme = document.documentElement.dataset.theme;
  show({ anew: true });
});
setTheme((source.live && localStorage.theme) || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
document.querySelector("nav").append(...["Runs", "Episodes", "Fleet"].filter((name) => source.has(name.toLowerCase())).map((name) => link(name, name.toLowerCase())));
addEventListener("hashchange", () => show());
show().then(() => source.live && setTimeout(follow, POLL_MS));

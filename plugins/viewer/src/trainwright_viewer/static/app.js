// Starts the viewer: routes each URL to a view, refreshes a live page, and switches the theme.
//
// A view is an async function that takes the parts captured from its path, and the query parameters. It returns
// { data, render }. A refresh calls `render`, which returns the page's elements, only if `data` has changed.

const REFRESH_INTERVAL_MS = 3000;
const ROUTES = [
  { pattern: /^runs$/, view: runsView },
  { pattern: /^episodes$/, view: episodesView },
  { pattern: /^fleet$/, view: fleetView },
  { pattern: /^run\/([^/]+)$/, view: runView },
  { pattern: /^run\/([^/]+)\/step\/(\d+)$/, view: stepView },
  { pattern: /^episode\/([^/]+)$/, view: episodeView },
  { pattern: /^episode\/([^/]+)\/item\/(\d+)$/, view: itemView },
];
const FOCUSABLE = "a, select, input, summary, [tabindex]";

const mainElement = document.querySelector("main");
const connectionStatus = document.getElementById("connection");
const themeButton = document.getElementById("theme");
let displayedPage = {};
let latestRequestId = 0;

/** Load and display the page that the URL names. With `force`, redraw the page even if its data has not changed. */
async function showPage({ force = false } = {}) {
  const requestId = ++latestRequestId;
  const hash = location.hash;
  const [requestedPath, search] = hash.replace(/^#\/?/, "").split("?");
  const path = requestedPath || dataSource.startPath;
  let page;
  try {
    page = await loadView(path, Object.fromEntries(new URLSearchParams(search)));
    connectionStatus.textContent = dataSource.live ? "following" : "report";
  } catch (error) {
    if (hash === displayedPage.hash) {
      // A failed refresh leaves the page as it is.
      connectionStatus.textContent = "no connection";
      return;
    }
    page = { data: error.message, render: () => [heading("Nothing to show"), el("p", {}, error.message)] };
  }
  // A newer request began while this request was loading.
  if (requestId !== latestRequestId) return;

  const dataJson = JSON.stringify(page.data);
  if (force || hash !== displayedPage.hash) discardCharts();
  else if (dataJson === displayedPage.dataJson) return;

  const restorePosition = path === displayedPage.path ? savePosition() : moveToTop;
  mainElement.replaceChildren(...compact(page.render()));
  restorePosition();
  document.title = `${mainElement.querySelector("h1").textContent} · Trainwright`;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === pageUrl(path) ? "page" : null;
  }
  displayedPage = { hash, path, dataJson };
}

async function loadView(path, query) {
  for (const { pattern, view } of ROUTES) {
    const match = path.match(pattern);
    if (match) return view(match.slice(1), query);
  }
  throw new Error("There is no such page.");
}

function moveToTop() {
  scrollTo(0, 0);
  const isFirstPage = !displayedPage.path;
  if (!isFirstPage) mainElement.querySelector("h1").focus();
}

/** Record the scroll positions, open sections and focus. Return a function that restores them after a redraw. */
function savePosition() {
  const findAll = (selector) => [...mainElement.querySelectorAll(selector)];
  const pageOffset = scrollY;
  const focusIndex = findAll(FOCUSABLE).indexOf(document.activeElement);
  const openStates = findAll("details").map((details) => details.open);
  const paneOffsets = findAll(".scroll").map((pane) => [pane.scrollLeft, pane.scrollTop]);
  return () => {
    for (const [index, details] of findAll("details").entries()) details.open = openStates[index] ?? false;
    for (const [index, pane] of findAll(".scroll").entries()) pane.scrollTo(...(paneOffsets[index] ?? [0, 0]));
    findAll(FOCUSABLE)[focusIndex]?.focus({ preventScroll: true });
    scrollTo(0, pageOffset);
  };
}

/** Return whether a redraw would interrupt the user, who is typing, using a menu or selecting text. */
function isUserBusy() {
  const activeControls = CSS.supports("selector(:open)") ? "input, select:open" : "input, select";
  return document.activeElement.matches(activeControls) || !getSelection().isCollapsed;
}

async function refreshPeriodically() {
  if (!document.hidden && !isUserBusy()) await showPage();
  setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
}

function initialTheme() {
  if (dataSource.live && localStorage.theme) return localStorage.theme;
  return matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  themeButton.textContent = theme === "dark" ? "Light" : "Dark";
}

function toggleTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  setTheme(theme);
  if (dataSource.live) localStorage.theme = theme;
  // Charts take their colours from the theme when they are drawn.
  showPage({ force: true });
}

async function startViewer() {
  themeButton.addEventListener("click", toggleTheme);
  setTheme(initialTheme());
  for (const label of ["Runs", "Episodes", "Fleet"]) {
    const path = label.toLowerCase();
    if (dataSource.has(path)) document.querySelector("nav").append(link(label, path));
  }
  addEventListener("hashchange", () => showPage());
  await showPage();
  if (dataSource.live) setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
}

startViewer();

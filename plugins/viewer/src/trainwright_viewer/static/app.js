// Starts the viewer: routes each address to a view, displays its page, and switches the theme.
//
// A view is an async function that takes the parts captured from its path, and the query parameters. It returns
// { data, render }. A refresh calls `render`, which returns the page's elements, only if `data` has changed.

const ROUTES = [
  { pattern: /^runs$/, view: runsView },
  { pattern: /^episodes$/, view: episodesView },
  { pattern: /^fleet$/, view: fleetView },
  { pattern: /^run\/([^/]+)$/, view: runView },
  { pattern: /^run\/([^/]+)\/choices$/, view: choicesView },
  { pattern: /^run\/([^/]+)\/step\/(\d+)$/, view: stepView },
  { pattern: /^episode\/([^/]+)$/, view: episodeView },
  { pattern: /^episode\/([^/]+)\/items$/, view: itemListView },
  { pattern: /^episode\/([^/]+)\/item\/(\d+)$/, view: itemView },
  { pattern: /^improve\/([^/]+)$/, view: improveView },
];

const mainElement = document.querySelector("main");
const themeButton = document.getElementById("theme");
let displayedPage = {};
let latestRequestId = 0;

/** Load and display the page that the address names. */
async function showPage({ isRefresh = false } = {}) {
  const requestId = ++latestRequestId;
  const address = { ...currentAddress(), hash: location.hash, entry: historyEntry() };
  const { data, render, failure = null } = await loadPage(address);
  // A newer request began while this request was loading.
  if (requestId !== latestRequestId) return;
  setLoadFailure(failure);

  const dataJson = JSON.stringify(data);
  const previous = displayedPage;
  const isSameEntry = address.entry === previous.entry;
  if (isSameEntry && address.hash === previous.hash) {
    // A failed refresh leaves the page as it is, and so does one during which the user became busy.
    if (failure || dataJson === previous.dataJson || (isRefresh && !mayRefresh())) return;
  }
  const followedLink = document.activeElement?.rel;
  if (!isSameEntry) savePosition(previous.entry, mainElement);
  displayedPage = { ...address, dataJson, render };
  draw(render, { isNewPage: address.path !== previous.path });
  if (isSameEntry || !previous.path || restorePosition(address.entry, mainElement)) return;

  if (address.path !== previous.path) moveToTop(followedLink);
  else if (address.query.page !== previous.query.page) scrollTo(0, 0);
}

/** Return the { data, render } of an address. If the page could not be loaded, `failure` says why. */
async function loadPage({ path, query }) {
  try {
    const route = ROUTES.find(({ pattern }) => pattern.test(path));
    if (!route) throw new AddressError("there is no such page");
    return await route.view(path.match(route.pattern).slice(1), query);
  } catch (error) {
    const failure = error instanceof AddressError ? null : error.message;
    const render = () => [
      heading(failure ? "The page could not be loaded" : "Not found"),
      notice(errorSentence(error.message)),
      controls(link("Go to the first page", dataSource.startPath)),
    ];
    return { data: error.message, render, failure };
  }
}

function draw(render, { isNewPage = false } = {}) {
  const findCharts = () => [...mainElement.querySelectorAll(".chart")];
  const earlierCharts = findCharts();
  const nodes = toNodes(render());
  if (isNewPage) mainElement.replaceChildren(...nodes);
  else patchChildren(mainElement, nodes);
  updateCharts(earlierCharts, findCharts());
  const headingParts = [...mainElement.querySelector("h1").childNodes].map((node) => node.textContent.trim());
  document.title = `${headingParts.join(" ")} · Trainwright`;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === pageUrl(displayedPage.path) ? "page" : null;
  }
  showUpdateStatus();
}

/** Begin a new page at its top. After a "prev" or "next" link, the same link gets the focus, so Enter repeats it. */
function moveToTop(followedLink) {
  const sameLink = followedLink && mainElement.querySelector(`a[rel="${followedLink}"]`);
  (sameLink || mainElement.querySelector("h1")).focus({ preventScroll: true });
  scrollTo(0, 0);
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
  draw(displayedPage.render);
}

async function startViewer() {
  themeButton.addEventListener("click", toggleTheme);
  setTheme(initialTheme());
  for (const label of ["Runs", "Episodes", "Fleet"]) {
    const path = label.toLowerCase();
    if (dataSource.has(path)) document.querySelector("nav").append(link(label, path));
  }
  addEventListener("popstate", () => showPage());
  await showPage();
  if (dataSource.live) followUpdates(() => showPage({ isRefresh: true }));
}

startViewer();

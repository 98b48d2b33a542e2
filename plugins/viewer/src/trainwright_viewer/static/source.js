// Provides `dataSource`, which loads a page's data from the server or, in a report, from the JSON inside the file.

const ROWS_PER_PAGE = 50; // pages.py has the same number.
const reportData = JSON.parse(document.getElementById("report")?.textContent ?? "null");

const serverSource = {
  live: true,
  startPath: "runs",
  has: () => true,
  async get(path, query = {}) {
    const encodedPath = path.split("/").map(encodeURIComponent).join("/");
    const response = await fetch(`/api/${encodedPath}?${new URLSearchParams(query)}`);
    const data = await response.json().catch(() => ({ error: "The server failed. See its terminal for the cause." }));
    if (!response.ok) throw new Error(data.error);
    return data;
  },
};

const reportSource = {
  live: false,
  startPath: reportData?.start,
  has: (path) => path === "episodes" || Object.hasOwn(reportData.pages, path),
  async get(path, query = {}) {
    if (!this.has(path)) throw new Error("This page is not in the report.");
    return path === "episodes" ? queryEpisodes(reportData.episodes, query) : reportData.pages[path];
  },
};

const dataSource = reportData ? reportSource : serverSource;

/** Filter, sort and page a report's episodes, as the server does for /api/episodes. */
function queryEpisodes(episodes, query) {
  const runEpisodes = episodes.filter((episode) => !query.run || episode.run === query.run);
  const matches = runEpisodes.filter((episode) => matchesFilters(episode, query));
  matches.sort(episodeComparator(query.sort || "-started"));
  const offset = ROWS_PER_PAGE * ((Number(query.page) || 1) - 1);
  return { rows: matches.slice(offset, offset + ROWS_PER_PAGE), count: matches.length, kinds: runEpisodes };
}

function matchesFilters(episode, query) {
  if (query.family && episode.family !== query.family) return false;
  if (query.status && episode.status !== query.status) return false;
  if (query.model && episode.base_model !== query.model) return false;
  if (!query.min && !query.max) return true;
  if (episode.reward == null) return false;
  // A missing bound parses as NaN, and every comparison with NaN is false.
  const outOfRange = episode.reward < parseFloat(query.min) || episode.reward > parseFloat(query.max);
  return !outOfRange;
}

/** Return a comparator for a key such as "reward", or "-reward" for descending order. Missing values sort last. */
function episodeComparator(sort) {
  const key = sort.replace("-", "");
  const direction = sort.startsWith("-") ? -1 : 1;
  return (first, second) => {
    const firstIsMissing = first[key] == null;
    const secondIsMissing = second[key] == null;
    if (firstIsMissing !== secondIsMissing) return firstIsMissing ? 1 : -1;
    if (first[key] > second[key]) return direction;
    if (first[key] < second[key]) return -direction;
    return 0;
  };
}

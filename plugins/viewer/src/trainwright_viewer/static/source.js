// Provides `dataSource`, which loads a page's data from the server or, in a report, from the JSON inside the file.
// Its `get` throws an AddressError if the page does not exist, and another error if the page could not be loaded.

const LOAD_TIMEOUT_MS = 60_000;
const SORT_KEYS = ["started", "id", "run", "step", "family", "status", "base_model", "reward", "post", "uplift"];
const reportData = JSON.parse(document.getElementById("report")?.textContent ?? "null");

const serverSource = {
  live: true,
  startPath: "runs",
  homeOption: document.getElementById("app")?.dataset.homeOption,
  has: () => true,
  async get(path, query = {}) {
    const url = `/api/${path.split("/").map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`;
    const response = await fetch(url, { signal: AbortSignal.timeout(LOAD_TIMEOUT_MS) }).catch(() => {
      throw new Error("no connection to the server");
    });
    if (response.ok) return response.json();
    const { error } = await response.json().catch(() => ({ error: "the server failed, and its terminal says why" }));
    throw response.status < 500 ? new AddressError(error) : new Error(error);
  },
};

const reportSource = {
  live: false,
  startPath: reportData?.start,
  homeOption: "", // A report may be shared, so it does not know the home's path.
  has: (path) => path === "episodes" || Object.hasOwn(reportData.pages, path),
  async get(path, query = {}) {
    if (path === "episodes") return queryEpisodes(reportData.episodes, query);
    const [kind, id, ...rest] = path.split("/");
    const fullPath = id ? [kind, findInReport(kind, id), ...rest].join("/") : path;
    if (!this.has(fullPath)) throw new AddressError("this page is not in the report");
    return reportData.pages[fullPath];
  },
};

const dataSource = reportData ? reportSource : serverSource;

/** Return the only id of a run or an episode that contains `part`, or the newest for "latest", as the server does. */
function findInReport(kind, part) {
  const noun = kind === "run" ? "run" : "episode";
  const newestFirst = kind === "run" ? (reportData.pages.runs?.runs ?? []) : reportData.episodes.toReversed();
  const found = part === "latest" ? newestFirst.slice(0, 1) : newestFirst.filter(({ id }) => id.includes(part));
  if (found.length === 1) return found[0].id;
  throw new AddressError(`${found.length ? "more than one" : "no"} ${noun} in this report matches '${part}'`);
}

/** Filter, sort and page a report's episodes, as the server does for /api/episodes. */
function queryEpisodes(episodes, query) {
  const run = query.run ? findInReport("run", query.run) : null;
  const runEpisodes = episodes.filter((episode) => !run || episode.run === run);
  const matches = runEpisodes.filter(episodeFilter(query)).sort(episodeComparator(query.sort || "-started"));
  return { ...paginate(matches, query), run, kinds: runEpisodes };
}

function episodeFilter(query) {
  const [min, max] = [numberParameter(query, "min"), numberParameter(query, "max")];
  return (episode) => {
    if (query.family && episode.family !== query.family) return false;
    if (query.status && episode.status !== query.status) return false;
    if (query.model && episode.base_model !== query.model) return false;
    if (episode.reward == null) return min == null && max == null;
    return episode.reward >= (min ?? -Infinity) && episode.reward <= (max ?? Infinity);
  };
}

/** Return a comparator for a key such as "reward", or "-reward" for descending order. Missing values sort last. */
function episodeComparator(sort) {
  const key = sort.replace(/^-/, "");
  if (!SORT_KEYS.includes(key)) {
    throw new AddressError(`episodes cannot be sorted by '${key}', only by ${SORT_KEYS.join(", ")}`);
  }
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

// Where a view's data comes from: the server, or the pages inside a report.

const ROWS_A_PAGE = 50;
const embedded = JSON.parse(document.getElementById("report")?.textContent ?? "null");

const serverSource = {
  live: true,
  start: "runs",
  has: () => true,
  async get(path, query = {}) {
    const response = await fetch(`/api/${path.split("/").map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`);
    const found = await response.json().catch(() => ({ error: "The server failed. Its terminal says why." }));
    if (!response.ok) throw new Error(found.error);
    return found;
  },
};

const reportSource = {
  live: false,
  start: embedded?.start,
  has: (path) => path === "episodes" || Object.hasOwn(embedded.pages, path),
  async get(path, query = {}) {
    if (!this.has(path)) throw new Error("This page is not in the report.");
    return path === "episodes" ? selectEpisodes(embedded.episodes, query) : embedded.pages[path];
  },
};

function selectEpisodes(all, query) {
  const kinds = all.filter((row) => !query.run || row.run === query.run);
  const equal = Object.entries({ family: query.family, status: query.status, base_model: query.model });
  const within = ({ reward }) => !(query.min || query.max) || (reward != null && !(reward < parseFloat(query.min) || reward > parseFloat(query.max)));
  const rows = kinds.filter((row) => within(row) && equal.every(([name, value]) => !value || row[name] === value));
  const sort = query.sort || "-started";
  const [key, sign] = [sort.replace("-", ""), sort.startsWith("-") ? -1 : 1];
  rows.sort((a, b) => (a[key] == null) - (b[key] == null) || sign * ((a[key] > b[key]) - (a[key] < b[key])));
  const first = ROWS_A_PAGE * ((Number(query.page) || 1) - 1);
  return { rows: rows.slice(first, first + ROWS_A_PAGE), count: rows.length, kinds };
}

const source = embedded ? reportSource : serverSource;

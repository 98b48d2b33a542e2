// The list of runs, and the list of episodes with its filters.

const LATEST_EPISODES_SHOWN = 10;
const SORT_KEY_BY_COLUMN = {
  episode: "started",
  step: "step",
  task: "family",
  status: "status",
  model: "base_model",
  reward: "reward",
  post: "post",
  uplift: "uplift",
};

async function runsView() {
  const [{ runs }, episodes] = await Promise.all([dataSource.get("runs"), dataSource.get("episodes")]);
  const render = () => [
    heading("Runs"),
    el("section", {}, runTable(runs)),
    card(
      "Latest episodes",
      episodeTable(episodes.rows.slice(0, LATEST_EPISODES_SHOWN)),
      el("p", {}, link(`All ${episodes.count} episodes`, "episodes")),
    ),
  ];
  return { data: [runs, episodes], render };
}

function runTable(runs) {
  if (!runs.length) return faintParagraph("There are no runs yet. Start one with: trainwright train");
  const rows = runs.map((run) => [
    link(run.id, `run/${run.id}`),
    run.outer,
    wrappingText(run.tasks),
    `${run.steps} of ${run.total_steps}`,
    formatNumber(run.mean_reward),
    run.start,
    badges(run),
  ]);
  return table(["run", "outer trainer", "tasks", "steps", "last reward", "warm start", ""], rows);
}

/** Return a table of episodes. `makeHeader` turns a column's label and sort key into its header. */
function episodeTable(episodes, makeHeader = (label) => label) {
  if (!episodes.length) return faintParagraph("No episodes.");
  const headers = Object.entries(SORT_KEY_BY_COLUMN).map(([label, sortKey]) => makeHeader(label, sortKey));
  const rows = episodes.map((episode) => [
    link(episode.id, `episode/${episode.id}`),
    episode.step,
    episode.task,
    statusLabel(episode),
    shortModelName(episode.base_model),
    formatNumber(episode.reward),
    formatNumber(episode.post),
    colouredNumber(episode.uplift),
    badges(episode),
  ]);
  return table([...headers, ""], rows);
}

async function episodesView(_pathParts, query) {
  const data = await dataSource.get("episodes", query);
  const makeHeader = (label, sortKey) => sortLink(label, sortKey, query);
  const render = () => [
    heading("Episodes", query.run && [" of ", link(query.run, `run/${query.run}`)]),
    episodeFilters(data.kinds, query),
    el("section", {}, episodeTable(data.rows, makeHeader)),
    pagination(data.count, query),
  ];
  return { data, render };
}

/** Return a column header that sorts in descending order, or in ascending order if it is already descending. */
function sortLink(label, sortKey, query) {
  const currentSort = query.sort || "-started";
  const descending = `-${sortKey}`;
  let arrow = "";
  if (currentSort === sortKey) arrow = " ▲";
  else if (currentSort === descending) arrow = " ▼";
  const sort = currentSort === descending ? sortKey : descending;
  return link(label + arrow, "episodes", { ...query, page: "", sort });
}

function episodeFilters(kinds, query) {
  const setFilter = (parameter, value) => navigateTo("episodes", { ...query, page: "", [parameter]: value });

  function filterMenu(label, parameter, field, options) {
    const choices = compact(unique(kinds.map((kind) => kind[field]))).sort();
    return dropdown(label, query[parameter], choices, (value) => setFilter(parameter, value), options);
  }

  function rewardInput(label, parameter) {
    const change = (event) => setFilter(parameter, event.target.value);
    const input = el("input", { name: parameter, type: "number", step: "any", value: query[parameter], change });
    return el("label", {}, `${label} `, input);
  }

  return el(
    "div",
    { class: "row" },
    filterMenu("Family", "family", "family"),
    filterMenu("Status", "status", "status"),
    filterMenu("Model", "model", "base_model", { formatChoice: shortModelName }),
    rewardInput("Reward from", "min"),
    rewardInput("to", "max"),
  );
}

function pagination(episodeCount, query) {
  const page = Number(query.page) || 1;
  const pageCount = Math.max(1, Math.ceil(episodeCount / ROWS_PER_PAGE));
  return el(
    "div",
    { class: "row" },
    `${episodeCount} episodes, page ${page} of ${pageCount}`,
    page > 1 && link("Previous", "episodes", { ...query, page: page - 1 }),
    page < pageCount && link("Next", "episodes", { ...query, page: page + 1 }),
  );
}

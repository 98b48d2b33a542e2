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
  const [data, episodes] = await Promise.all([dataSource.get("runs"), dataSource.get("episodes")]);
  const { runs, improvements } = data;
  const render = () => [
    heading("Runs"),
    !runs.length && !episodes.count && welcomeCard(),
    runs.length > 0 && el("section", {}, runTable(runs)),
    improvements.length > 0 && card("Results of improve", improvementTable(improvements)),
    episodes.count > 0 &&
      card(
        "Latest episodes",
        episodeTable(episodes.rows.slice(0, LATEST_EPISODES_SHOWN)),
        el("p", {}, link(`All episodes (${episodes.count})`, "episodes")),
      ),
    !runs.length && episodes.count > 0 && faintParagraph("To start a training run, use ", command("train")),
  ];
  return { data: [data, episodes], render };
}

function welcomeCard() {
  return card(
    "Waiting for the first run",
    el("p", {}, "Nothing has run in this home yet. Start something in another terminal, and it will appear here."),
    el("p", {}, "To play one episode: ", command("run")),
    el("p", {}, "To train an agent: ", command("train")),
    el("p", {}, "To get a model from your own data: ", command("improve --task FILE")),
  );
}

function runTable(runs) {
  const rows = runs.map((run) => [
    link(run.id, `run/${run.id}`),
    runStateLabel(run),
    run.outer,
    taskList(run.tasks),
    `${run.steps} of ${run.total_steps}`,
    formatNumber(run.mean_reward),
    run.start,
    badges(run),
  ]);
  return table(["run", "state", "outer trainer", "tasks", "steps", "last reward", "warm start", ""], rows);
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
    heading("Episodes", data.run && [" of ", link(data.run, `run/${data.run}`)]),
    episodeFilters(data.kinds, query),
    el("section", {}, episodeTable(data.rows, makeHeader)),
    pagination(data, "episode"),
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
  return queryLink(label + arrow, { page: "", sort });
}

function episodeFilters(kinds, query) {
  function filterMenu(label, parameter, field, options) {
    const choices = compact(unique(kinds.map((kind) => kind[field]))).sort();
    return dropdown(label, query[parameter], choices, (value) => setQuery({ [parameter]: value }), options);
  }

  function rewardInput(label, parameter) {
    // Each keystroke goes into the address at once, so that nothing the user does next can lose it.
    const input = (event) => setQuery({ [parameter]: event.target.value }, { replace: true });
    const field = el("input", { name: parameter, type: "number", step: "any", value: query[parameter], input });
    return el("label", {}, `${label} `, field);
  }

  return controls(
    filterMenu("Family", "family", "family"),
    filterMenu("Status", "status", "status"),
    filterMenu("Model", "model", "base_model", { formatChoice: shortModelName }),
    el("span", {}, rewardInput("Reward from", "min"), " ", rewardInput("to", "max")),
  );
}

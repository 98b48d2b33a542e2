// The list of runs, and the list of episodes with its filters.

async function runsView() {
  const [{ runs }, latest] = await Promise.all([source.get("runs"), source.get("episodes")]);
  const row = (run) => [link(run.id, `run/${run.id}`), run.outer, wrapped(run.tasks), `${run.steps} of ${run.total_steps}`, number(run.mean_reward), run.start, marks(run)];
  return [[runs, latest], () => [
    heading("Runs"),
    el("section", {}, runs.length
      ? table(["run", "outer trainer", "tasks", "steps", "last reward", "warm start", ""], runs.map(row))
      : faint("No run yet. trainwright train starts one.")),
    card("Latest episodes", episodeTable(latest.rows.slice(0, 10), (label) => label), el("p", {}, link(`All ${latest.count} episodes`, "episodes"))),
  ]];
}

function episodeTable(rows, title) {
  if (!rows.length) return faint("No episodes.");
  const columns = { episode: "started", step: "step", task: "family", status: "status", model: "base_model", reward: "reward", post: "post", uplift: "uplift" };
  const cells = (row) => [
    link(row.id, `episode/${row.id}`), row.step, row.task, statusOf(row), shortModel(row.base_model),
    number(row.reward), number(row.post), toned(row.uplift), marks(row),
  ];
  return table([...Object.entries(columns).map(([label, key]) => title(label, key)), ""], rows.map(cells));
}

async function episodesView(_, query) {
  const found = await source.get("episodes", query);
  const [page, sort] = [Number(query.page) || 1, query.sort || "-started"];
  const pages = Math.max(1, Math.ceil(found.count / ROWS_A_PAGE));
  const change = (key) => (value) => (location.hash = address("episodes", { ...query, page: "", [key]: value }));
  const values = (name) => present(unique(found.kinds.map((kind) => kind[name]))).sort();
  const bound = (label, key) =>
    el("label", {}, `${label} `, el("input", { name: key, type: "number", step: "any", value: query[key], change: (event) => change(key)(event.target.value) }));
  const title = (label, key) =>
    link(label + ({ [key]: " ▲", [`-${key}`]: " ▼" }[sort] ?? ""), "episodes", { ...query, page: "", sort: sort === `-${key}` ? key : `-${key}` });
  return [found, () => [
    heading("Episodes", query.run && [" of ", link(query.run, `run/${query.run}`)]),
    el("div", { class: "row" },
      chooser("Family", query.family, values("family"), change("family")),
      chooser("Status", query.status, values("status"), change("status")),
      chooser("Model", query.model, values("base_model"), change("model"), { shown: shortModel }),
      bound("Reward from", "min"), bound("to", "max")),
    el("section", {}, episodeTable(found.rows, title)),
    el("div", { class: "row" },
      `${found.count} episodes, page ${page} of ${pages}`,
      page > 1 && link("Previous", "episodes", { ...query, page: page - 1 }),
      page < pages && link("Next", "episodes", { ...query, page: page + 1 })),
  ]];
}

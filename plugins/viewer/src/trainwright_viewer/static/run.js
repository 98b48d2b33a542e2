// A run along its arc, with another laid over it if one is chosen.

async function runView([id], query) {
  const both = await Promise.all(present([id, query.with]).map((run) => source.get(`run/${run}`)));
  const { run, steps, others, weights, budget, home_usd } = both[0];
  const overlay = (other) => (location.hash = address(`run/${run.id}`, { with: other }));
  const named = (prefix) => unique(both.flatMap((one) => one.steps.flatMap(Object.keys)).filter((key) => key.startsWith(prefix)));
  const weighted = (term) => (term in weights ? `${term} (${weights[term]})` : term);
  const terms = Object.fromEntries(named("reward/").map((key) => [key, weighted(key.slice(7))]));
  const models = Object.fromEntries(named("base_model/").map((key) => [key, shortModel(key)]));
  const share = { yaxis: { range: [-0.05, 1.05], tickformat: ".0%" } };
  const most = (keys) => Math.max(1, ...both.flatMap((one) => one.steps.flatMap((step) => keys.map((key) => step[key] ?? 0))));
  const counted = (...keys) => ({ yaxis: { range: [-0.05 * most(keys), 1.05 * most(keys)] } });
  const recorded = (key) => both.some((one) => one.steps.some((step) => step[key] != null));
  const plot = (title, series, layout, height) => Object.keys(series).some(recorded) && arcCard(both, title, series, layout, height);
  return [both, () => [
    heading(run.id, marks(run)),
    facts([
      ["steps", `${run.steps} of ${run.total_steps}`], ["last reward", number(run.mean_reward)], ["outer trainer", run.outer], ["tasks", run.tasks],
      !recorded("held_out_reward") && ["held out", "no score"],
      run.start && ["warm start", link(run.start, `run/${run.start.split(":")[0]}`)],
      [run.simulated ? "home's simulated spending" : "home's spending", dollars(home_usd) + (budget.total_usd == null ? "" : ` of ${dollars(budget.total_usd)}`)],
    ]),
    el("div", { class: "row" },
      link("Its episodes", "episodes", { run: run.id }),
      others.length > 0 && chooser("Overlay", query.with, others, overlay, { none: "none" }),
      both[1] && el("span", {}, "Dotted lines are ", link(both[1].run.id, `run/${both[1].run.id}`), marks(both[1].run)),
      el("span", { class: "faint" }, "Bands hold the middle 80% of a step's episodes. A point leads to its step.")),
    plot("Reward", { mean_reward: "mean reward" }, {}, 280),
    el("div", { class: "grid" },
      plot("Reward by term, before its weight", terms),
      plot("Score of the trained model", { post: "post", uplift: "uplift" }),
      plot("Validation and success", { validation_rate: "valid job", job_success_rate: "job finished" }, share),
      recorded("held_out_reward") && plot("Held-out transfer", { mean_reward: "training", held_out_reward: "held out" }),
      plot("Model choice and [prime_rl]", { ...models, prime_rl_share: "sets [prime_rl]" }, share),
      plot("Distinct jobs", { distinct_jobs: "distinct jobs", left_out: "episodes left out" }, counted("distinct_jobs", "left_out")),
      plot("Staleness, in updates", { staleness_mean: "mean", staleness_max: "most" }, counted("staleness_max")),
      spendCard(both[0])),
    card("Steps", steps.length ? stepTable(steps, run) : faint("No step has finished yet.")),
  ]];
}

function arcCard(both, title, series, layout = {}, height = undefined) {
  const traces = both.flatMap(({ run, steps }, overlaid) =>
    Object.entries(series).flatMap(([key, label], index) => {
      const value = (step) => step[key] ?? (key.startsWith("base_model/") && step.distinct_jobs ? 0 : null);
      const known = steps.filter((step) => value(step) != null);
      const [x, tint] = [known.map((step) => step.arc_step), colour(Object.keys(series).length > 1 ? index : overlaid)];
      const customdata = known.map((step) => `run/${step.run}/step/${step.step}`);
      const trace = line(overlaid ? run.id : label, x, known.map(value), tint, { customdata, dash: overlaid ? "dot" : undefined });
      const alone = Object.keys(series).length === 1;
      const bands = !overlaid || alone ? [band(x, known.map((step) => step.bands[key]), tint)] : [];
      return known.length ? [...bands, { ...trace, showlegend: !overlaid || alone }] : [];
    }));
  const steps = both[0].steps;
  const joints = steps.filter((step, index) => index && step.run !== steps[index - 1].run).map((step) => ({
    type: "line", x0: step.arc_step - 0.5, x1: step.arc_step - 0.5, yref: "paper", y0: 0, y1: 1,
    line: { color: "#888", width: 1, dash: "dash" }, label: { text: height ? "warm start" : "", textposition: "end", yanchor: "top", xanchor: "left", textangle: 0 },
  }));
  const xaxis = stepAxis(Math.max(...both.map((one) => one.steps.length)), "outer step");
  const onClick = (path) => path && (location.hash = address(path));
  return card(title, chart(title, traces, { layout: { ...layout, xaxis, shapes: joints, hovermode: "x" }, height, onClick }));
}

function spendCard({ costs, budget }) {
  const kind = (row) => row.kind.replace("_", " ") + (row.simulated ? " (simulated)" : "");
  const kinds = unique(costs.filter((row) => row.usd).map(kind));
  const unpriced = total(costs, "unpriced");
  const caveat = unpriced > 0 && faint(`${unpriced} entries have no known price.`);
  if (!kinds.length) return card("Spending", faint("Nothing was spent."), caveat);
  const x = Array.from({ length: Math.max(...costs.map((row) => row.step)) }, (_, index) => index + 1);
  const traces = kinds.map((name, index) => {
    const byStep = x.map(() => 0);
    for (const row of costs) if (kind(row) === name) byStep[row.step - 1] += row.usd;
    let sum = 0;
    return { type: "bar", name: inert(name), x, y: byStep.map((usd) => (sum += usd)), marker: { color: colour(index) }, yhoverformat: ".2f" };
  });
  const [setting, cap] = budget.run_usd == null ? ["total_usd", budget.total_usd] : ["run_usd", budget.run_usd];
  if (cap != null) traces.push({ ...line(`budget.${setting}`, [0, x.length + 1], [cap, cap], COLOURS[5], { dash: "dash" }), mode: "lines" });
  const layout = { barmode: "stack", hovermode: "x", xaxis: stepAxis(x.length, "this run's step"), yaxis: { tickprefix: "$", rangemode: "tozero" } };
  return card("Spending so far", chart("Spending so far", traces, { layout }), caveat);
}

function stepTable(steps, run) {
  const cells = (step) => [
    link(`Step ${step.arc_step}`, `run/${step.run}/step/${step.step}`), number(step.mean_reward), number(step.held_out_reward), number(step.post), toned(step.uplift),
    percent(step.validation_rate), percent(step.job_success_rate), step.episodes, step.distinct_jobs, percent(step.cached_share),
    [marks(step), step.run === run.id ? "" : step.run],
  ];
  return table(["", "reward", "held out", "post", "uplift", "valid", "finished", "episodes", "distinct jobs", "cached", ""], steps.map(cells), { tall: true });
}

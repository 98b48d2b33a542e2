// An episode, and one item of its evaluation.

async function episodeView([id]) {
  const found = await source.get(`episode/${id}`);
  const { episode, trained_at, messages, diff, files, probes, log } = found;
  const interval = episode.uplift_ci && el("span", { class: "faint" }, ` ${episode.uplift_ci.map(signed).join(" to ")}`);
  return [found, () => [
    heading(episode.id, marks(episode)),
    facts([
      ["status", statusOf(episode)], ["reward", number(episode.reward)], ["task", episode.task],
      ["agent", present([episode.agent, episode.model && shortModel(episode.model)]).join(", ")],
      episode.post != null && [`${episode.split} score`, `${number(episode.pre)} → ${number(episode.post)}`],
      interval && ["uplift, 95% interval", [toned(episode.uplift), interval]], ["cost", dollars(episode.cost_usd)],
      episode.run && ["run", [link(episode.run, `run/${episode.run}`), trained_at && [", ", link(`step ${trained_at}`, `run/${episode.run}/step/${trained_at}`)]]],
    ]),
    episode.error && card("Error", el("pre", { class: "bad" }, episode.error)),
    el("div", { class: "pair" }, rewardCard(found), curveCard(found)),
    episode.experiments.length > 0 && experimentCard(episode),
    found.items.length > 0 && itemCards(found),
    el("div", { class: "pair" },
      card("The agent's turns", messages.length ? conversation(messages) : faint("None are stored.")),
      el("div", {},
        card("Changes to the workspace", diff.length ? diffs(diff) : faint("Nothing was changed."),
          Object.entries(files).map(([name, text]) => folded(`All of ${name}`, el("pre", {}, text)))),
        card("Probes", probes.length ? probes.map(probeLines) : faint("Nothing was submitted.")),
        log && card("The job's log", longText(log)))),
  ].filter(Boolean)];
}

function probeLines(problems, index) {
  const place = (problem) => present([problem.file, problem.line]).join(":");
  return [
    el("p", { class: problems.length ? "bad" : "good" }, `Attempt ${index + 1}: ${problems.length ? "refused" : "passed"}`),
    problems.map((problem) => el("pre", {}, `${place(problem)} [${problem.code}] ${problem.message}`)),
  ];
}

function rewardCard({ episode, weights, baselines }) {
  if (episode.reward == null) return card("Reward", faint("It has none, and counts in no mean."));
  if (episode.status === "no_submission") return card("Reward", faint(`The agent never submitted, for which the reward is ${episode.reward}.`));
  const rows = Object.entries(episode.terms).map(([name, value]) => [name, number(value), `× ${weights[name]}`, `= ${number(value * weights[name])}`]);
  const untrained = Object.entries(baselines).map(([name, score]) => `${shortModel(name)} ${number(score)}`).join(", ");
  return card("Reward",
    table(["term", "value", "weight", ""], [...rows, [el("strong", {}, "sum"), "", "", el("strong", {}, `= ${number(episode.reward)}`)]]),
    faint(`Attempts: ${episode.attempts}.`, episode.post != null && [
      ` Uplift is ${number(episode.post)} less the best untrained score (${untrained}).`,
      episode.train_seconds != null && ` Training took ${number(episode.train_seconds, 0)} s, on ${episode.train_tokens} tokens.`,
      episode.overlap != null && ` ${percent(episode.overlap)} of the items were also trained on.`,
    ]),
    episode.hardware_mismatch && el("p", { class: "bad" }, "The baseline was scored on other hardware, which alone can move a score."));
}

function curveCard({ episode, curve }) {
  const trace = (name, steps, value, index) => line(name, steps.map(({ step }) => step), steps.map(value), colour(index));
  const parts = Object.keys(curve[0]?.rubric ?? {});
  const traces = episode.experiments.length
    ? episode.experiments.map((one, index) => trace(`experiment ${one.number}`, one.curve, (step) => step.reward, index))
    : parts.map((name, index) => trace(name, curve, (step) => step.rubric[name], index + 1));
  if (!episode.chosen) traces.unshift(trace("training reward", curve, (step) => step.reward, episode.experiments.length));
  const last = Math.max(0, ...traces.map(({ x }) => x.length));
  const layout = { xaxis: stepAxis(last, "inner step"), hovermode: "x" };
  return card("Inner training", last ? chart("Inner training", traces, { layout }) : faint(episode.simulated ? "Nothing was trained." : "No curve is stored."));
}

function experimentCard(episode) {
  const cells = (one) => [
    one.number, number(one.dev_score), shortModel(one.settings.base_model), one.settings.steps, one.settings.learning_rate, one.tokens,
    [one.number === episode.chosen && el("strong", {}, "chosen "), marks(one), one.error && wrapped(one.error)],
  ];
  return card("Experiments", table(["", "dev score", "model", "steps", "learning rate", "tokens", ""], episode.experiments.map(cells)));
}

function itemCards({ episode, items }) {
  const opening = (item) => (item.prompt == null ? "no transcript" : link(wrapped(item.prompt), `episode/${episode.id}/item/${item.index}`));
  const list = (some) => (some.length ? table(["item", "prompt", "before", "after"], some.map((item) => [item.index, opening(item), +item.before.toFixed(2), +item.after.toFixed(2)]), { tall: true }) : faint("None."));
  const [fixed, broke, same] = [1, -1, 0].map((sign) => items.filter((item) => Math.sign(item.after - item.before) === sign));
  return el("div", { class: "pair" },
    card(`Training fixed ${fixed.length} of ${items.length} ${episode.split} items`, list(fixed)),
    card(`Training broke ${broke.length}`, list(broke), folded(`${same.length} scored the same`, list(same))));
}

async function itemView([id, index]) {
  const found = await source.get(`episode/${id}/item/${index}`);
  const { episode, before, after } = found;
  const side = (title, one) => card(
    [title, one && el("span", { class: one.score >= 1 ? "good" : "bad" }, `: score ${+one.score.toFixed(3)}`)],
    one ? [conversation(one.messages), faint(`It stopped with: ${one.stop_reason}.`)] : faint("No transcript is stored."));
  return [found, () => [
    heading(`Item ${found.index} of `, link(episode.id, `episode/${episode.id}`), marks(episode)),
    facts([["split", episode.split], ["model", shortModel(episode.base_model)], after.item.answer != null && ["right answer", String(after.item.answer)]]),
    el("div", { class: "pair" }, side("Before training", before), side("After training", after)),
    el("section", {}, folded("The whole item", el("pre", {}, JSON.stringify(after.item, null, 2)))),
  ]];
}

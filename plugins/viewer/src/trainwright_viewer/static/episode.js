// The page of one episode, and the page that shows one evaluation item before and after training.

async function episodeView([episodeId]) {
  const data = await dataSource.get(`episode/${episodeId}`);
  const { episode, items, messages, probes, log } = data;
  const render = () => [
    heading(episode.id, badges(episode)),
    episodeFacts(data),
    episode.error ? card("Error", el("pre", { class: "bad" }, episode.error)) : null,
    el("div", { class: "pair" }, rewardCard(data), trainingCurveCard(data)),
    data.stages.length > 0 && stagesCard(data),
    episode.experiments.length > 0 && experimentsCard(episode),
    items.length > 0 && itemCards(data),
    el(
      "div",
      { class: "pair" },
      card("The agent's turns", messages.length ? conversation(messages) : faintParagraph("No turns are stored.")),
      el(
        "div",
        {},
        workspaceCard(data),
        card("Submissions", probes.length ? probes.map(submissionBlocks) : faintParagraph("Nothing was submitted.")),
        log ? card("The job's log", textBlock(log)) : null,
      ),
    ),
  ];
  return { data, render };
}

function episodeFacts({ episode, trained_at: step }) {
  const agentNames = compact([episode.agent, episode.model && shortModelName(episode.model)]);
  const facts = [
    ["status", statusLabel(episode)],
    ["reward", formatNumber(episode.reward)],
    ["task", episode.task],
    ["agent", agentNames.join(", ")],
  ];
  if (episode.post != null) {
    facts.push([`${episode.split} score`, `${formatNumber(episode.pre)} → ${formatNumber(episode.post)}`]);
  }
  if (episode.uplift_ci) {
    const interval = episode.uplift_ci.map(formatSigned).join(" to ");
    facts.push(["uplift, 95% interval", [colouredNumber(episode.uplift), faintText(` ${interval}`)]]);
  }
  facts.push(["cost", formatDollars(episode.cost_usd)]);
  if (episode.run) {
    const links = [link(episode.run, `run/${episode.run}`)];
    if (step) links.push(", ", link(`step ${step}`, `run/${episode.run}/step/${step}`));
    facts.push(["run", links]);
  }
  return factList(facts);
}

function workspaceCard({ diff, files }) {
  return card(
    "Changes to the workspace",
    diff.length ? diffBlocks(diff) : faintParagraph("Nothing was changed."),
    Object.entries(files).map(([name, text]) => collapsible(`All of ${name}`, el("pre", {}, text))),
  );
}

/** Show whether one submission passed validation, and list its problems. */
function submissionBlocks(problems, index) {
  const refused = problems.length > 0;
  const problemBlocks = problems.map((problem) => {
    const position = compact([problem.file, problem.line]).join(":");
    return el("pre", {}, `${position} [${problem.code}] ${problem.message}`);
  });
  const verdict = `Attempt ${index + 1}: ${refused ? "refused" : "passed"}`;
  return [el("p", { class: refused ? "bad" : "good" }, verdict), problemBlocks];
}

function rewardCard({ episode, weights, baselines }) {
  if (episode.reward == null) {
    return card("Reward", faintParagraph("This episode has no reward, and is left out of every mean."));
  }
  if (episode.status === "no_submission") {
    return card("Reward", faintParagraph(`The agent never submitted a job, so the reward is ${episode.reward}.`));
  }
  const rows = Object.entries(episode.terms).map(([term, value]) => [
    term,
    formatNumber(value),
    `× ${weights[term]}`,
    `= ${formatNumber(value * weights[term])}`,
  ]);
  rows.push([el("strong", {}, "sum"), "", "", el("strong", {}, `= ${formatNumber(episode.reward)}`)]);
  return card(
    "Reward",
    table(["term", "value", "weight", ""], rows),
    faintParagraph(rewardNotes(episode, baselines).join(" ")),
    episode.hardware_mismatch &&
      el("p", { class: "bad" }, "The baseline was scored on different hardware, which can change a score by itself."),
  );
}

function rewardNotes(episode, baselines) {
  const notes = [`Attempts: ${episode.attempts}.`];
  if (episode.post == null) return notes;
  const untrained = Object.entries(baselines).map(
    ([model, score]) => `${shortModelName(model)} ${formatNumber(score)}`,
  );
  notes.push(`Uplift is ${formatNumber(episode.post)} minus the best untrained score (${untrained.join(", ")}).`);
  if (episode.train_seconds != null) {
    notes.push(`Training took ${formatNumber(episode.train_seconds, 0)} s, on ${episode.train_tokens} tokens.`);
  }
  if (episode.overlap != null) notes.push(`${formatPercent(episode.overlap)} of the items were also trained on.`);
  return notes;
}

function experimentsCard(episode) {
  const rows = episode.experiments.map((experiment) => [
    experiment.number,
    formatNumber(experiment.dev_score),
    shortModelName(experiment.base_model),
    experiment.stages.map((stage) => el("div", { title: describeSettings(stage.settings) }, describeStage(stage))),
    experiment.tokens,
    [
      experiment.number === episode.chosen && el("strong", {}, "chosen "),
      badges(experiment),
      experiment.error && wrappingText(experiment.error),
    ],
  ]);
  return card("Experiments", table(["", "dev score", "model", "stages", "tokens", ""], rows));
}

function itemCards({ episode, items }) {
  const fixed = items.filter((item) => item.after > item.before);
  const broken = items.filter((item) => item.after < item.before);
  const unchanged = items.filter((item) => item.after === item.before);
  return el(
    "div",
    { class: "pair" },
    card(`Training fixed ${fixed.length} of ${items.length} ${episode.split} items`, itemTable(episode, fixed)),
    card(
      `Training broke ${broken.length}`,
      itemTable(episode, broken),
      collapsible(`${unchanged.length} scored the same`, itemTable(episode, unchanged)),
    ),
  );
}

function itemTable(episode, items) {
  if (!items.length) return faintParagraph("None.");
  const rows = items.map((item) => [
    item.index,
    item.prompt == null ? "no transcript" : link(wrappingText(item.prompt), `episode/${episode.id}/item/${item.index}`),
    roundTo(item.before, 2),
    roundTo(item.after, 2),
  ]);
  return table(["item", "prompt", "before", "after"], rows, { tall: true });
}

async function itemView([episodeId, index]) {
  const data = await dataSource.get(`episode/${episodeId}/item/${index}`);
  const { episode, before, after } = data;
  const render = () => [
    heading(`Item ${data.index} of `, link(episode.id, `episode/${episode.id}`), badges(episode)),
    factList([
      ["split", episode.split],
      ["model", shortModelName(episode.base_model)],
      after.item.answer != null && ["right answer", answerText(after.item.answer)],
    ]),
    el("div", { class: "pair" }, transcriptCard("Before training", before), transcriptCard("After training", after)),
    el("section", {}, collapsible("The whole item", el("pre", {}, JSON.stringify(after.item, null, 2)))),
  ];
  return { data, render };
}

function answerText(answer) {
  return typeof answer === "string" ? answer : JSON.stringify(answer);
}

function transcriptCard(title, transcript) {
  if (!transcript) return card(title, faintParagraph("No transcript is stored."));
  const score = el(
    "span",
    { class: transcript.score >= 1 ? "good" : "bad" },
    `: score ${roundTo(transcript.score, 3)}`,
  );
  // An item's own system message takes the place of the task's, so it is not among the earlier turns.
  const earlierCount = (transcript.item.earlier_messages ?? []).filter(
    (message, index) => index > 0 || message.role !== "system",
  ).length;
  const start = transcript.messages[0]?.role === "system" ? 1 : 0;
  const end = start + earlierCount;
  return card(
    [title, score],
    conversation(transcript.messages.slice(0, start)),
    conversation(transcript.messages.slice(start, end), { earlier: true }),
    conversation(transcript.messages.slice(end)),
    faintParagraph(`Stop reason: ${transcript.stop_reason}.`),
  );
}

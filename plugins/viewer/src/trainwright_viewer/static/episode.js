// The page of one episode.

async function episodeView([episodeId]) {
  const data = await dataSource.get(`episode/${episodeId}`);
  const { episode, items, messages, probes, log } = data;
  const render = () => [
    heading(episode.id, badges(episode)),
    episodeFacts(data),
    simulationNotice(episode),
    episode.status === "unfinished" && stoppedRunNotice(data.run),
    controls(data.is_improvement && link("The result of improve", `improve/${episode.id}`), replyLinks(data)),
    episode.error ? card("Error", el("pre", { class: "bad" }, episode.error)) : null,
    pair(rewardCard(data), trainingCurveCard(episode, jobsOf(data))),
    data.stages.length > 0 && stagesCard(data),
    episode.experiments.length > 0 && experimentsCard(episode),
    items.length > 0 && !episode.simulated && itemCards(data),
    pair(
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

function simulationNotice({ simulated }) {
  return simulated && notice("This episode is simulated. Nothing was trained, and its scores and times are made up.");
}

function episodeFacts({ episode, costs, trained_at: step }) {
  const agentNames = compact([episode.agent, episode.model && shortModelName(episode.model)]);
  const runLinks = [
    link(episode.run, `run/${episode.run}`),
    step && [", ", link(`step ${step}`, `run/${episode.run}/step/${step}`)],
  ];
  return factList([
    ["status", statusLabel(episode)],
    ["reward", formatNumber(episode.reward)],
    ["task", episode.task],
    ["agent", agentNames.join(", ")],
    ...scoreFacts(episode),
    ...costFacts(costs),
    episode.run && ["run", runLinks],
  ]);
}

/** Return the entries for `factList` that compare an episode's model with the untrained one. */
function scoreFacts({ split, pre, post, uplift, uplift_ci: interval }) {
  const intervalText = interval?.map(formatSigned).join(" to ");
  return [
    post != null && [`${split} score`, `${formatNumber(pre)} → ${formatNumber(post)}`],
    interval && ["uplift, 95% interval", [colouredNumber(uplift), faintText(` ${intervalText}`)]],
  ];
}

function workspaceCard({ diff, files }) {
  return card(
    "Changes to the workspace",
    diff.length ? diffBlocks(diff) : faintParagraph("Nothing was changed."),
    Object.entries(files).map(([name, text]) => keyed(name, collapsible(`All of ${name}`, el("pre", {}, text)))),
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
  if (episode.status === "unfinished") {
    return card("Reward", faintParagraph("This episode has not ended, so it has no reward yet."));
  }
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
    episode.hidden_items_exposed &&
      el("p", { class: "bad" }, "The hidden items were within the agent's reach, so the score may not be honest."),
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
    const subject = episode.simulated ? "The simulation assumed" : "Training took";
    notes.push(`${subject} ${formatNumber(episode.train_seconds, 0)} s and ${episode.train_tokens} tokens.`);
  }
  if (episode.simulated) return notes;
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

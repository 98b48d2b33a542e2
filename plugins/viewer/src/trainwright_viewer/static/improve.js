// The result of `improve`: how good its model is, how it was trained, and where it goes wrong.
// The test split appears only as scores and as counts of labels, and never as items.

async function improveView([episodeId]) {
  const { result, episode: row } = await dataSource.get(`improve/${episodeId}`);
  const data = await dataSource.get(`episode/${row.id}`);
  const { episode, stages, costs } = data;
  const render = () => [
    heading(`Improving ${episode.task}`, badges({ simulated: episode.simulated })),
    factList([
      ["base model", shortModelName(episode.base_model)],
      result.test && ["test score", formatNumber(result.test.score)],
      ...scoreFacts(episode),
      ...costFacts(costs),
    ]),
    simulationNotice(episode) || improveVerdict(episode, result),
    result.warnings.map((warning) => notice(warning)),
    controls(link("The whole episode", `episode/${episode.id}`), replyLinks(data)),
    result.post_ci && pair(improveScoresCard(episode, result), confusionsCard(result.explanation)),
    stages.length > 0 && [trainingCurveCard(episode, [{ stages }]), stagesCard(data)],
    episode.experiments.length > 0 && experimentsCard(episode),
  ];
  return { data: [result, data], render };
}

function improveVerdict(episode, result) {
  if (!result.post_ci) return notice("No job finished. ", episode.error ?? "The episode's page says why.");
  if (!result.improved) return notice("Nothing beat the base model: the uplift's interval does not lie above zero.");
  if (episode.weights !== "stored") return notice("The model beat its base model, but its weights have been deleted.");
  const exportCommand = command(`export model ${episode.id} DIR`);
  return el("p", { class: "notice success" }, "The model beat its base model. To keep it, run ", exportCommand);
}

function improveScoresCard(episode, { test, post_ci: interval, explanation }) {
  const row = (split, model, score, bounds, items) => [
    `${split}, ${model}`,
    formatNumber(score),
    bounds?.map((bound) => formatNumber(bound)).join(" to "),
    items,
  ];
  const rows = [];
  if (test) {
    rows.push(row("test", "trained", test.score, test.interval, test.items));
    rows.push(row("test", "untrained", test.untrained_score, null, test.untrained_items));
  }
  rows.push(row(episode.split, "trained", episode.post, interval, episode.eval_items));
  rows.push(row(episode.split, "untrained", episode.pre, null, episode.eval_items));
  return card(
    ["Scores", badges({ simulated: episode.simulated })],
    table(["", "score", "95% interval", "items"], rows),
    explanation?.commonest_answer != null &&
      faintParagraph(
        `Always giving the commonest answer, "${explanation.commonest_answer}", would score ` +
          `${formatNumber(explanation.commonest_answer_score)} on the ${explanation.split} split.`,
      ),
    !test && faintParagraph("There is no test score. Either the task has no test file, or a warning says why."),
  );
}

function confusionsCard(explanation) {
  if (!explanation?.confusions.length) return null;
  const rows = explanation.confusions.map(({ expected, given, count }) => [
    wrappingText(expected),
    given == null ? faintText("no answer") : wrappingText(given),
    count,
  ]);
  return card(`Most confused labels on the ${explanation.split} split`, table(["right", "given", "times"], rows));
}

/** Return the table of results on the list of runs. */
function improvementTable(improvements) {
  const rows = improvements.map(({ episode, result }) => [
    link(episode.id, `improve/${episode.id}`),
    wrappingText(episode.task),
    shortModelName(episode.base_model),
    `${formatNumber(episode.pre)} → ${formatNumber(episode.post)}`,
    formatNumber(result.test?.score),
    badges({ simulated: episode.simulated }),
  ]);
  return table(["result", "task", "model", "untrained → trained", "test score", ""], rows, { tall: true });
}

// The page that shows what a run's agent chose for each kind of task, in each quarter of its training.

const CHOICE_HEADINGS = {
  stages: "stages",
  steps_percent: "% of the task's steps",
  learning_rate: "learning rate",
  rank: "rank",
  rubric: "rubric",
};

async function choicesView([runId]) {
  const page = await dataSource.get(`run/${runId}/choices`);
  const { run, choices } = page;
  const render = () => [
    heading("Choices in ", link(run.id, `run/${run.id}`), badges(run)),
    faintParagraph("Each cell has the agent's commonest value, and that value's share of the jobs that set one."),
    choices.length === 0 && faintParagraph("No step has finished yet."),
    unique(choices.map((period) => period.task_kind)).map((kind) =>
      card(kind, choiceTable(choices.filter((period) => period.task_kind === kind))),
    ),
  ];
  return { data: page, render };
}

function choiceTable(periods) {
  const rows = periods.map((period) => [
    `${period.first_step} to ${period.last_step}`,
    formatNumber(period.mean_reward),
    ...Object.keys(CHOICE_HEADINGS).map((name) =>
      period[name] == null ? null : [`${period[name]} `, faintText(formatPercent(period[`${name}_share`]))],
    ),
    period.episodes,
  ]);
  return table(["outer steps", "reward", ...Object.values(CHOICE_HEADINGS), "episodes"], rows);
}

// The stages of an episode's jobs: a table of their settings, and a chart for each training method.

function stagesCard({ episode, stages }) {
  const rows = stages.map((stage) => {
    const { steps, ...others } = stage.settings;
    const endedEarly = stage.steps_run > 0 && stage.steps_run < steps;
    const [start, end] = [stage.values[0], stage.values.at(-1)].map((value) => formatNumber(value));
    return [
      stage.number,
      stage.method,
      endedEarly ? `${stage.steps_run} of ${steps}` : steps,
      stage.values.length ? `${stage.metric} ${start} → ${end}` : null,
      wrappingText(describeSettings(others)),
    ];
  });
  return card(
    ["Stages", badges({ simulated: episode.simulated })],
    table(["stage", "method", "steps", "start → end", "settings"], rows),
  );
}

/** Return settings as "name value" pairs. The keys of a table such as `rubric` are written as `rubric.name`. */
function describeSettings(settings, prefix = "") {
  const parts = Object.entries(settings).map(([name, value]) => {
    const isTable = value?.constructor === Object;
    return isTable ? describeSettings(value, `${prefix}${name}.`) : `${prefix}${name} ${value}`;
  });
  return parts.filter(Boolean).join(", ");
}

function describeStage({ method, settings }) {
  return `${method}, ${settings.steps} steps at lr ${settings.learning_rate}`;
}

/** Return each job that an episode ran, as { name, stages }. */
function jobsOf({ episode, stages }) {
  const jobs = episode.experiments.map(({ number, stages }) => ({ name: `experiment ${number}`, stages }));
  // A chosen experiment is the final job, so its curves are already among the experiments.
  if (!episode.chosen) jobs.push({ name: jobs.length ? "final job" : null, stages });
  return jobs;
}

/** Chart each method on its own axes, with one line for each stage. A loss and a reward cannot share a scale. */
function trainingCurveCard(episode, jobs) {
  const linesByTitle = new Map();
  const allLines = jobs.flatMap((job) => job.stages.map((stage) => ({ job, stage })));
  for (const [colourIndex, { job, stage }] of allLines.entries()) {
    if (!stage.steps.length) continue;
    const title = `${stage.method} ${stage.metric}`;
    const name = compact([job.name, job.stages.length > 1 && `stage ${stage.number}`]).join(", ");
    const line = { name: name || `training ${stage.metric}`, stage, colourIndex };
    linesByTitle.set(title, [...(linesByTitle.get(title) ?? []), line]);
  }
  if (!linesByTitle.size) {
    return episode.simulated ? null : card("Inner training", faintParagraph("No curve is stored."));
  }
  const charts = [...linesByTitle].map(([title, lines]) => methodChart(title, lines));
  return card(episode.simulated ? "Simulated curves" : "Inner training", charts);
}

/** Return the chart of one method. If it has a single stage, it also shows that stage's rubric scores. */
function methodChart(title, lines) {
  const traces = lines.map(({ name, stage, colourIndex }) =>
    lineTrace(name, stage.steps, stage.values, seriesColour(colourIndex)),
  );
  if (lines.length === 1) {
    const [{ stage, colourIndex }] = lines;
    for (const [index, [name, values]] of Object.entries(stage.rubric).entries()) {
      traces.push(lineTrace(name, stage.steps, values, seriesColour(colourIndex + index + 1)));
    }
  }
  const lastStep = Math.max(...lines.map(({ stage }) => stage.steps_run));
  const mostStepsPerPoint = Math.max(...lines.map(({ stage }) => stage.steps_per_point));
  const layout = {
    xaxis: stepAxis(lastStep, "step of the stage"),
    yaxis: { title: { text: escapeLabel(title), standoff: 6 } },
    hovermode: "x",
  };
  return [
    chart(`Inner training: ${title}`, traces, { layout }),
    mostStepsPerPoint > 1 && faintParagraph(`Each point is the mean of up to ${mostStepsPerPoint} steps.`),
  ];
}

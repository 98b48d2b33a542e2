// The page of one run. Its charts begin with the steps of any run that it was warm-started from, and a step's
// `arc_step` is its position in that whole sequence. A second run can be overlaid in dotted lines.
//
// In this file, `runPages` is an array with the run's data, followed by the overlaid run's data if there is one.

async function runView([runId], query) {
  const [page, overlay] = await Promise.all([dataSource.get(`run/${runId}`), loadOverlay(query.with)]);
  const { run, steps } = page;
  const runPages = compact([page, overlay.page?.run.id !== run.id && overlay.page]);
  const isSimulated = run.simulated || steps.some((step) => step.simulated);
  const render = () => [
    heading(run.id, badges({ ...run, simulated: isSimulated })),
    runFacts(runPages),
    stoppedRunNotice(run),
    isSimulated && simulatedRunNotice(steps),
    overlay.problem && notice("The run to overlay was not found. ", errorSentence(overlay.problem)),
    runControls(runPages),
    metricCard(runPages, "Reward", { mean_reward: "mean reward" }, { height: 280, labelWarmStarts: true }),
    el("div", { class: "grid" }, secondaryMetricCards(runPages, isSimulated), spendingCards(page)),
    card("Steps", steps.length ? stepTable(steps, run) : faintParagraph("No step has finished yet.")),
  ];
  return { data: [runPages, overlay.problem], render };
}

/** Return { page } for the run to overlay, or { problem } if the id names no run. */
async function loadOverlay(id) {
  try {
    return id ? { page: await dataSource.get(`run/${id}`) } : {};
  } catch (error) {
    if (error instanceof AddressError) return { problem: error.message };
    throw error;
  }
}

function runStateLabel({ state }) {
  if (state === "running" && !dataSource.live) return "running when this report was written";
  return el("span", { class: { running: "good", stopped: "bad" }[state] }, state);
}

function stoppedRunNotice(run) {
  if (run?.state !== "stopped") return null;
  return notice("The run stopped before its last step. To resume it, run ", command(`train --resume ${run.id}`));
}

function simulatedRunNotice(steps) {
  if (steps.some((step) => !step.simulated)) {
    return notice("Only some of these steps had real jobs. The table of steps marks the simulated ones.");
  }
  return notice("This run's jobs are simulated. They train nothing, and their scores are made up.");
}

function allSteps(runPages) {
  return runPages.flatMap((page) => page.steps);
}

function hasMetric(runPages, metric) {
  return allSteps(runPages).some((step) => step[metric] != null);
}

function runFacts(runPages) {
  const { run, costs } = runPages[0];
  return factList([
    ["state", runStateLabel(run)],
    ["steps", `${run.steps} of ${run.total_steps}`],
    ["last reward", formatNumber(run.mean_reward)],
    ["outer trainer", run.outer],
    ["tasks", taskList(run.tasks)],
    !hasMetric(runPages, "held_out_reward") && ["held out", "no score"],
    run.start && ["warm start", link(run.start, `run/${run.start.split(":")[0]}`)],
    ...costFacts(costs),
  ]);
}

function runControls(runPages) {
  const { run, others } = runPages[0];
  const overlaidRun = runPages[1]?.run;
  const setOverlay = (otherId) => setQuery({ with: otherId });
  return controls(
    link("This run's episodes", "episodes", { run: run.id }),
    link("What the agent chose", `run/${run.id}/choices`),
    others.length > 0 && dropdown("Overlay", overlaidRun?.id, others, setOverlay, { emptyLabel: "none" }),
    overlaidRun &&
      el("span", {}, "Dotted lines are ", link(overlaidRun.id, `run/${overlaidRun.id}`), badges(overlaidRun)),
    faintText("Bands cover the middle 80% of a step's episodes. Click a point to open its step, and drag to zoom."),
  );
}

function secondaryMetricCards(runPages, isSimulated) {
  const { weights } = runPages[0];
  const steps = allSteps(runPages);
  const termLabels = {};
  const modelLabels = {};
  for (const metric of unique(steps.flatMap(Object.keys))) {
    if (metric.startsWith("reward/")) {
      const term = metric.slice("reward/".length);
      termLabels[metric] = term in weights ? `${term} (${weights[term]})` : term;
    } else if (metric.startsWith("base_model/")) {
      modelLabels[metric] = shortModelName(metric);
    }
  }

  const percentAxis = { range: [-0.05, 1.05], tickformat: ".0%" };
  function countAxis(...metrics) {
    const highest = Math.max(1, ...steps.flatMap((step) => metrics.map((metric) => step[metric] ?? 0)));
    return { range: [-0.05 * highest, 1.05 * highest] };
  }

  const plot = (title, labels, yaxis) => metricCard(runPages, title, labels, { yaxis });
  return [
    plot("Reward by term, before weighting", termLabels),
    plot(isSimulated ? "Simulated score" : "Score of the trained model", { post: "post", uplift: "uplift" }),
    plot("Validation and success", { validation_rate: "valid job", job_success_rate: "job finished" }, percentAxis),
    hasMetric(runPages, "held_out_reward") &&
      plot("Held-out transfer", { mean_reward: "training", held_out_reward: "held out" }),
    plot("Model choice and [prime_rl]", { ...modelLabels, prime_rl_share: "sets [prime_rl]" }, percentAxis),
    plot(
      "Distinct jobs",
      { distinct_jobs: "distinct jobs", left_out: "episodes left out" },
      countAxis("distinct_jobs", "left_out"),
    ),
    plot("Staleness, in updates", { staleness_mean: "mean", staleness_max: "max" }, countAxis("staleness_max")),
  ];
}

/**
 * Return a card that charts metrics by outer step, or null if none of them was recorded.
 * `labels` maps each metric to its name in the legend.
 */
function metricCard(runPages, title, labels, { yaxis, height, labelWarmStarts = false } = {}) {
  if (!Object.keys(labels).some((metric) => hasMetric(runPages, metric))) return null;
  const traces = runPages.flatMap((page, runIndex) => metricTraces(page, runIndex, labels));
  const lastStep = Math.max(...runPages.map((page) => page.steps.length));
  const layout = {
    yaxis,
    xaxis: stepAxis(lastStep, "outer step"),
    shapes: warmStartLines(runPages[0].steps, labelWarmStarts ? "warm start" : ""),
    hovermode: "x",
  };
  const onClick = (stepPath) => {
    if (stepPath) navigateTo(stepPath);
  };
  return card(title, chart(title, traces, { layout, height, onClick }));
}

/** Return one run's lines and bands. `runIndex` is 0 for the page's own run, and 1 for the overlaid run. */
function metricTraces({ run, steps }, runIndex, labels) {
  const isOverlay = runIndex > 0;
  const isSingleMetric = Object.keys(labels).length === 1;
  // With several metrics, colours tell the metrics apart, so the overlaid run gets no bands and no legend entries.
  const showInFull = !isOverlay || isSingleMetric;
  return Object.entries(labels).flatMap(([metric, label], metricIndex) => {
    const measuredSteps = steps.filter((step) => metricValue(step, metric) != null);
    if (!measuredSteps.length) return [];
    const x = measuredSteps.map((step) => step.arc_step);
    const y = measuredSteps.map((step) => metricValue(step, metric));
    const colour = seriesColour(isSingleMetric ? runIndex : metricIndex);
    const overlayName = run.simulated ? `${run.id} (simulated)` : run.id;
    const line = lineTrace(isOverlay ? overlayName : label, x, y, colour, {
      customdata: measuredSteps.map((step) => `run/${step.run}/step/${step.step}`),
      dash: isOverlay ? "dot" : undefined,
    });
    line.showlegend = showInFull;
    if (!showInFull) return [line];
    const ranges = measuredSteps.map((step) => step.bands[metric]);
    return [bandTrace(x, ranges, colour), line];
  });
}

function metricValue(step, metric) {
  if (step[metric] != null) return step[metric];
  // A step records only the models that its jobs chose, so every other model's share is zero.
  if (metric.startsWith("base_model/") && step.distinct_jobs) return 0;
  return null;
}

/** Return a dashed vertical line for each point at which one run was warm-started from another. */
function warmStartLines(steps, label) {
  const firstSteps = steps.filter((step, index) => index > 0 && step.run !== steps[index - 1].run);
  return firstSteps.map((step) => ({
    type: "line",
    x0: step.arc_step - 0.5,
    x1: step.arc_step - 0.5,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: "#888", width: 1, dash: "dash" },
    label: { text: label, textposition: "end", yanchor: "top", xanchor: "left", textangle: 0 },
  }));
}

function stepTable(steps, run) {
  const headers = [
    "",
    "reward",
    "held out",
    "post",
    "uplift",
    "valid",
    "finished",
    "episodes",
    "distinct jobs",
    "cached",
    "",
  ];
  const rows = steps.map((step) => [
    link(`Step ${step.arc_step}`, `run/${step.run}/step/${step.step}`),
    formatNumber(step.mean_reward),
    formatNumber(step.held_out_reward),
    formatNumber(step.post),
    colouredNumber(step.uplift),
    formatPercent(step.validation_rate),
    formatPercent(step.job_success_rate),
    step.episodes,
    step.distinct_jobs,
    formatPercent(step.cached_share),
    [badges(step), step.run === run.id ? "" : step.run],
  ]);
  return table(headers, rows, { tall: true });
}

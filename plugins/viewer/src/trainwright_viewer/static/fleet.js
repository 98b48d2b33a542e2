// The fleet page: the job queue, the rented pods, and what the pods cost.

const POD_STATE_COLOURS = { boot: COLOURS[1], job: COLOURS[0], idle: "#98a2b0" };
const MAX_PODS_IN_TIMELINE = 48;

async function fleetView() {
  const data = await dataSource.get("fleet");
  const providers = unique(data.spans.map((span) => span.provider));
  const render = () => [
    heading("Fleet"),
    el(
      "div",
      { class: "pair" },
      card(`Queue: ${data.queue.length}`, queueTable(data.queue)),
      card(`Pods now: ${data.pods.length}`, podTable(data.pods)),
    ),
    providers.map((provider) => timelineCard(provider, data)),
    card("Hours and dollars by GPU", gpuCostTable(data.costs)),
  ];
  return { data, render };
}

function queueTable(queue) {
  if (!queue.length) return faintParagraph("No job is waiting or running.");
  const rows = queue.map((job) => [
    job.key.slice(0, 8),
    job.provider,
    job.state,
    job.stage,
    job.steps && job.step != null ? `${job.step} of ${job.steps}` : null,
    job.episode ? link(shortId(job.episode), `episode/${job.episode}`) : "a baseline",
  ]);
  return table(["job", "provider", "state", "stage", "step", "for"], rows, { tall: true });
}

function podTable(pods) {
  if (!pods.length) return faintParagraph("No pod is rented.");
  const rows = pods.map((pod) => [
    shortId(pod.name),
    pod.provider,
    pod.gpu,
    pod.state,
    formatDollars(pod.usd_per_hour),
    badges(pod),
  ]);
  return table(["pod", "provider", "GPUs", "state", "per hour", ""], rows, { tall: true });
}

/** Chart one provider's latest pods. A span is a period that a pod spent booting, running a job or idle. */
function timelineCard(provider, { spans, pods }) {
  const finishedSpans = spans.filter((span) => span.provider === provider);
  // A simulated pod has its own clock, so its current span cannot be drawn up to the real time.
  const currentSpans = pods
    .filter((pod) => pod.provider === provider && !pod.simulated && pod.state in POD_STATE_COLOURS)
    .map((pod) => ({ ...pod, pod: pod.name, began: pod.since, ended: Date.now() / 1000 }));
  const allSpans = [...finishedSpans, ...currentSpans];
  const podLabel = (span) => escapeLabel(`${span.gpu} · ${shortId(span.pod)}`);
  const podLabels = unique(allSpans.map(podLabel)).slice(-MAX_PODS_IN_TIMELINE);
  const visibleSpans = allSpans.filter((span) => podLabels.includes(podLabel(span)));
  const startTime = Math.min(...visibleSpans.map((span) => span.began));

  const traces = Object.entries(POD_STATE_COLOURS).map(([state, colour]) => {
    const stateSpans = visibleSpans.filter((span) => span.state === state);
    const minutes = stateSpans.map((span) => (span.ended - span.began) / 60);
    return {
      type: "bar",
      orientation: "h",
      name: state,
      y: stateSpans.map(podLabel),
      marker: { color: colour, line: { color: "#0006", width: 1 } },
      base: stateSpans.map((span) => (span.began - startTime) / 60),
      x: minutes,
      customdata: stateSpans.map((span) => span.episode),
      hovertext: minutes.map((duration) => `${formatNumber(duration, 1)} min`),
      hoverinfo: "text+name",
    };
  });
  const layout = {
    barmode: "overlay",
    xaxis: { title: { text: "minutes", standoff: 4 }, showgrid: true },
    yaxis: {
      type: "category",
      categoryorder: "array",
      categoryarray: podLabels,
      autorange: "reversed",
      dtick: 1,
      ticksuffix: " ",
    },
  };
  const onClick = (episodeId) => {
    if (episodeId) navigateTo(`episode/${episodeId}`);
  };
  const title = `Latest pods of ${provider}`;
  const height = 90 + 20 * podLabels.length;
  return card([title, badges(finishedSpans[0])], chart(title, traces, { layout, onClick, height }));
}

function gpuCostTable(costs) {
  if (!costs.length) return faintParagraph("No pod has been paid for. Jobs on this machine or on Ray do not use pods.");
  // Simulated and real costs of the same GPU get separate rows.
  const groupKey = (cost) => `${cost.gpu} ${cost.simulated}`;
  const rows = unique(costs.map(groupKey)).map((key) => gpuCostRow(costs.filter((cost) => groupKey(cost) === key)));
  return table(["GPUs", "boot hours", "job hours", "idle hours", "in jobs", "cost", ""], rows);
}

function gpuCostRow(costs) {
  function secondsIn(state) {
    const stateCosts = costs.filter((cost) => cost.kind === `pod_${state}`);
    return sumOf(stateCosts, "seconds");
  }

  const hours = ["boot", "job", "idle"].map((state) => formatNumber(secondsIn(state) / 3600, 2));
  const shareInJobs = secondsIn("job") / sumOf(costs, "seconds");
  return [costs[0].gpu, ...hours, formatPercent(shareInJobs), formatDollars(sumOf(costs, "usd")), badges(costs[0])];
}

// The fleet page: the job queue, the rented pods, and what the pods cost.

async function fleetView() {
  const data = await dataSource.get("fleet");
  const render = () => [
    heading("Fleet"),
    pair(queueCard(data.queue), podsCard(data.pods)),
    timelineCards(data),
    card("Hours and dollars by GPU", gpuCostTable(data.costs)),
  ];
  return { data, render };
}

function queueCard(queue) {
  const unserved = unique(queue.filter((job) => !job.has_worker).map((job) => job.provider));
  const advice = unserved.map((provider) =>
    notice(
      `No process is serving the jobs for ${provider}. Resume their run, or finish them with `,
      command(`worker --once --provider ${provider}`),
    ),
  );
  return card(`Queue: ${queue.length}`, advice, queueTable(queue));
}

function podsCard(pods) {
  const leftBehind = pods.filter((pod) => !pod.has_worker);
  if (!leftBehind.length) return card(`Pods now: ${pods.length}`, podTable(pods));
  const advice = notice(
    "No process is watching the pods that were left behind, so their states are out of date. ",
    leftBehind.some((pod) => !pod.simulated) && "They may still cost money. ",
    "To end them, run ",
    command("pods down"),
  );
  const title = `Pods: ${pods.length - leftBehind.length} in use, ${leftBehind.length} left behind`;
  return card(title, advice, podTable(pods));
}

function queueTable(queue) {
  if (!queue.length) return faintParagraph("No job is waiting or running.");
  const rows = queue.map((job) => [
    job.key.slice(0, 8),
    job.provider,
    job.state,
    job.stage,
    job.steps && job.step != null ? `${job.step} of ${job.steps}` : null,
    isEpisode(job.episode) ? link(shortId(job.episode), `episode/${job.episode}`) : (job.episode ?? "a baseline"),
  ]);
  return table(["job", "provider", "state", "stage", "step", "for"], rows, { tall: true });
}

function podTable(pods) {
  if (!pods.length) return faintParagraph("No pod is rented.");
  const rows = pods.map((pod) => [
    shortId(pod.name),
    pod.provider,
    pod.gpu,
    pod.has_worker ? pod.state : `last seen: ${pod.state}`,
    formatDollars(pod.usd_per_hour),
    badges(pod),
  ]);
  return table(["pod", "provider", "GPUs", "state", "per hour", ""], rows, { tall: true });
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

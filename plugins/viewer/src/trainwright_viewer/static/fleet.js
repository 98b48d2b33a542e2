// The queue, the pods and what they cost.

const POD_STATES = { boot: COLOURS[1], job: COLOURS[0], idle: "#98a2b0" };
const PODS_SHOWN = 48;

async function fleetView() {
  const found = await source.get("fleet");
  const { queue, pods, spans, costs } = found;
  const job = (one) => [
    one.key.slice(0, 8), one.provider, one.state, one.stage, one.steps && one.step != null ? `${one.step} of ${one.steps}` : null,
    one.episode ? link(one.episode.slice(-8), `episode/${one.episode}`) : "a baseline",
  ];
  const pod = (one) => [one.name.slice(-8), one.provider, one.gpu, one.state, dollars(one.usd_per_hour), marks(one)];
  return [found, () => [
    heading("Fleet"),
    el("div", { class: "pair" },
      card(`Queue: ${queue.length}`, queue.length ? table(["job", "provider", "state", "stage", "step", "for"], queue.map(job), { tall: true }) : faint("No job is waiting or running.")),
      card(`Pods now: ${pods.length}`, pods.length ? table(["pod", "provider", "GPUs", "state", "an hour", ""], pods.map(pod), { tall: true }) : faint("None is rented."))),
    unique(spans.map((span) => span.provider)).map((provider) => timelineCard(provider, found)),
    card("Hours and dollars by GPU", costs.length ? gpuTable(costs) : faint("No pod has been paid for. Jobs on this machine and on Ray use none.")),
  ]];
}

function timelineCard(provider, { spans, pods }) {
  const ended = spans.filter((span) => span.provider === provider);
  const open = pods.filter((pod) => pod.provider === provider && !pod.simulated && pod.state in POD_STATES);
  const all = [...ended, ...open.map((pod) => ({ ...pod, pod: pod.name, began: pod.since, ended: Date.now() / 1000 }))];
  const label = (span) => inert(`${span.gpu} · ${span.pod.slice(-8)}`);
  const names = unique(all.map(label)).slice(-PODS_SHOWN);
  const shown = all.filter((span) => names.includes(label(span)));
  const zero = Math.min(...shown.map((span) => span.began));
  const traces = Object.entries(POD_STATES).map(([state, tint]) => {
    const some = shown.filter((span) => span.state === state);
    return {
      type: "bar", orientation: "h", name: state, y: some.map(label), marker: { color: tint, line: { color: "#0006", width: 1 } },
      base: some.map((span) => (span.began - zero) / 60), x: some.map((span) => (span.ended - span.began) / 60),
      customdata: some.map((span) => span.episode), hovertext: some.map((span) => `${number((span.ended - span.began) / 60, 1)} min`), hoverinfo: "text+name",
    };
  });
  const layout = {
    barmode: "overlay", xaxis: { title: { text: "minutes", standoff: 4 }, showgrid: true },
    yaxis: { type: "category", categoryorder: "array", categoryarray: names, autorange: "reversed", dtick: 1, ticksuffix: " " },
  };
  const onClick = (episode) => episode && (location.hash = address(`episode/${episode}`));
  const title = `Latest pods of ${provider}`;
  return card([title, marks(ended[0])], chart(title, traces, { layout, onClick, height: 90 + 20 * names.length }));
}

function gpuTable(costs) {
  const kind = (row) => `${row.gpu} ${row.simulated}`;
  const cells = (name) => {
    const rows = costs.filter((row) => kind(row) === name);
    const seconds = Object.keys(POD_STATES).map((state) => total(rows.filter((row) => row.kind === `pod_${state}`), "seconds"));
    return [rows[0].gpu, ...seconds.map((spent) => number(spent / 3600, 2)), percent(seconds[1] / total(rows, "seconds")), dollars(total(rows, "usd")), marks(rows[0])];
  };
  return table(["GPUs", "boot hours", "job hours", "idle hours", "in jobs", "cost", ""], unique(costs.map(kind)).map(cells));
}

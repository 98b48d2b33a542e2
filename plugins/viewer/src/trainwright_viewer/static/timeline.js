// Charts what a provider's latest pods were doing. A span is a period that a pod spent booting, running a job or idle.
//
// A run may be resumed days later. The time axis therefore has breaks, which shorten each long stretch without a pod,
// and each very long stretch in which no pod changed its state, as happens after a run has been killed.

const POD_STATE_COLOURS = { boot: COLOURS[1], job: COLOURS[0], idle: "#98a2b0" };
const MAX_PODS_IN_TIMELINE = 48;
const BREAK_WIDTH_MINUTES = 2;
const MAX_MINUTES_WITHOUT_PODS = 15;
const MAX_MINUTES_WITHOUT_CHANGE = 60;
// Where jobs are long, a stretch without a change must also be this many times as long as the median job.
const MAX_JOBS_WITHOUT_CHANGE = 5;
const MAX_LABELLED_BREAKS = 6;

function spanMinutes(span) {
  return (span.ended - span.began) / 60;
}

/** Return `positions`, which maps each time at which a span begins or ends to its place on the axis, and `breaks`. */
function brokenTimeAxis(spans) {
  const jobMinutes = spans.filter((span) => span.episode).map(spanMinutes);
  const medianJob = jobMinutes.sort((first, second) => first - second)[(jobMinutes.length - 1) >> 1] ?? 0;
  const maxWithoutChange = Math.max(MAX_MINUTES_WITHOUT_CHANGE, MAX_JOBS_WITHOUT_CHANGE * medianJob);
  const events = spans.flatMap((span) => [
    { time: span.began, change: 1 },
    { time: span.ended, change: -1 },
  ]);
  events.sort((first, second) => first.time - second.time);

  const positions = new Map();
  const breaks = [];
  let [position, podCount, previousTime] = [0, 0, events[0].time];
  for (const { time, change } of events) {
    const minutes = (time - previousTime) / 60;
    const isBreak = minutes > (podCount ? maxWithoutChange : MAX_MINUTES_WITHOUT_PODS);
    if (isBreak) breaks.push({ position, minutes });
    position += isBreak ? BREAK_WIDTH_MINUTES : minutes;
    positions.set(time, position);
    podCount += change;
    previousTime = time;
  }
  return { positions, breaks };
}

/** Return the finished spans, and the current span of each pod whose state is known. */
function spansUntilNow({ spans, pods }) {
  // A simulated pod has its own clock, so its current span cannot be drawn up to the real time.
  const currentSpans = pods
    .filter((pod) => pod.has_worker && !pod.simulated && pod.state in POD_STATE_COLOURS)
    .map((pod) => ({ ...pod, pod: pod.name, began: pod.since, ended: Math.max(pod.since, Date.now() / 1000) }));
  return [...spans, ...currentSpans];
}

function timelineCards(fleet) {
  const spansByProvider = Map.groupBy(spansUntilNow(fleet), (span) => span.provider);
  return [...spansByProvider].map(([provider, spans]) => keyed(provider, timelineCard(provider, spans)));
}

function timelineCard(provider, spans) {
  const podLabel = (span) => escapeLabel(`${span.gpu.replace(/NVIDIA |GeForce /g, "")} · ${span.pod.slice(-4)}`);
  const podNames = unique(spans.map((span) => span.pod)).slice(-MAX_PODS_IN_TIMELINE);
  const visibleSpans = spans.filter((span) => podNames.includes(span.pod));
  // The axis covers the older pods too, so that a zoom stays on the same minutes when one of them leaves the chart.
  const { positions, breaks } = brokenTimeAxis(spans);
  const start = Math.min(...visibleSpans.map((span) => positions.get(span.began)));
  const end = Math.max(...visibleSpans.map((span) => positions.get(span.ended)));
  const visibleBreaks = breaks.filter(({ position }) => position >= start);

  const traces = Object.entries(POD_STATE_COLOURS).map(([state, colour]) => {
    const stateSpans = visibleSpans.filter((span) => span.state === state);
    return {
      type: "bar",
      orientation: "h",
      name: state,
      y: stateSpans.map((span) => podNames.indexOf(span.pod)),
      width: 0.8,
      marker: { color: colour, line: { color: "#0006", width: 1 } },
      base: stateSpans.map((span) => positions.get(span.began)),
      x: stateSpans.map((span) => positions.get(span.ended) - positions.get(span.began)),
      customdata: stateSpans.map((span) => span.episode),
      hovertext: stateSpans.map((span) => formatMinutes(spanMinutes(span))),
      hoverinfo: "text+name",
    };
  });
  const layout = {
    barmode: "overlay",
    shapes: breakShapes(visibleBreaks),
    xaxis: { title: { text: "minutes", standoff: 4 }, showgrid: true, range: [start, end] },
    yaxis: {
      tickvals: podNames.map((_, index) => index),
      ticktext: podNames.map((name) => `${podLabel(visibleSpans.find((span) => span.pod === name))} `),
      range: [podNames.length - 0.5, -0.5],
      fixedrange: true,
      showgrid: false,
      zeroline: false,
    },
  };
  const onClick = (episodeId) => {
    if (isEpisode(episodeId)) navigateTo(`episode/${episodeId}`);
  };
  const title = `Latest pods of ${provider}`;
  const shortened = formatMinutes(sumOf(visibleBreaks, "minutes"));
  return card(
    [title, badges(spans[0])],
    chart(title, traces, { layout, onClick, height: 120 + 20 * podNames.length }),
    visibleBreaks.length > 0 &&
      faintParagraph(`The shaded breaks in the time axis stand for ${shortened} in which no pod changed its state.`),
  );
}

/** Return a shaded band for each break. Only the longest breaks get a label, since more labels would overlap. */
function breakShapes(breaks) {
  const longestFirst = breaks.toSorted((first, second) => second.minutes - first.minutes);
  return longestFirst.map(({ position, minutes }, rank) => ({
    type: "rect",
    x0: position,
    x1: position + BREAK_WIDTH_MINUTES,
    yref: "paper",
    y0: 0,
    y1: 1,
    fillcolor: "#88888840",
    line: { width: 0 },
    label: { text: rank < MAX_LABELLED_BREAKS ? formatMinutes(minutes) : "", textangle: -90 },
  }));
}

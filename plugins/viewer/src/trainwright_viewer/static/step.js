// A step's groups, each with its episodes side by side.

async function stepView([run, at]) {
  const found = await source.get(`run/${run}/step/${at}`);
  const { step, last, groups } = found;
  const beside = (label, other) => other >= 1 && other <= last && link(label, `run/${step.run}/step/${other}`);
  return [found, () => [
    heading(`Step ${step.step} of `, link(step.run, `run/${step.run}`), marks(step)),
    facts([
      ["mean reward", number(step.mean_reward)], ["post", number(step.post)], ["uplift", toned(step.uplift)], ["episodes", step.episodes],
      step.held_out_reward != null && ["held out", number(step.held_out_reward)], step.arc_step !== step.step && ["along the arc", `step ${step.arc_step}`],
    ]),
    el("div", { class: "row" }, beside("Previous step", step.step - 1), beside("Next step", step.step + 1),
      el("span", { class: "faint" }, "An advantage is the reward less its group's mean. Only the settings that differ are listed.")),
    groups.map(groupCard),
  ]];
}

function groupCard(group, index) {
  const { episodes } = group;
  const jobs = episodes.filter((episode) => episode.settings);
  const keys = unique(jobs.flatMap((job) => Object.keys(job.settings))).filter((key) => unique(jobs.map((job) => job.settings[key])).length > 1);
  const row = (label, cell) => [el("span", { class: "faint" }, label), ...episodes.map(cell)];
  const setting = (key) => ({ settings }) => (settings ? wrappedIfLong(key === "base_model" ? shortModel(settings[key]) : String(settings[key] ?? "default")) : null);
  const changed = jobs.filter((job) => job.code.length);
  const notes = present([
    group.held_out ? "Scored, and never trained on." : !group.trained && "Not trained on.",
    group.staleness > 0 && `Staleness ${group.staleness}.`,
    group.cut > 0 && `${group.cut} more were cut for being late.`,
    jobs.length > 1 && !keys.length && !changed.length && "Its jobs are all the same.",
  ]);
  return card(
    `${group.held_out ? "Held out" : `Group ${index + 1}`}${episodes.length ? `: ${episodes[0].task}` : ""}`,
    notes.length > 0 && faint(notes.join(" ")),
    table(["episode", ...episodes.map((episode) => link(episode.id.slice(-8), `episode/${episode.id}`))], [
      ...(group.trained ? [row("advantage", (episode) => el("strong", {}, toned(episode.advantage)))] : []),
      row("reward", (episode) => number(episode.reward)),
      row("post", (episode) => number(episode.post)),
      row("status", statusOf),
      row("attempts", (episode) => episode.attempts),
      ...keys.map((key) => row(key, setting(key))),
      ...(changed.length ? [row("other files", ({ code }) => code && (code.length ? wrapped(code.map(({ file }) => file).join(", ")) : "as the best"))] : []),
      ...(episodes.some((episode) => marks(episode).length) ? [row("", (episode) => wrapped(marks(episode)))] : []),
    ]),
    changed.map((job) => folded(`How ${job.id.slice(-8)} differs from the best job`, diffs(job.code))),
  );
}

const wrappedIfLong = (text) => (text.length > 24 ? wrapped(text) : text);

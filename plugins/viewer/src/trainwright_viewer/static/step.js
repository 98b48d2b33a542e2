// The page of one outer step. It shows each group's episodes side by side.

const WRAP_SETTING_ABOVE_CHARACTERS = 24;

async function stepView([runId, stepNumber]) {
  const data = await dataSource.get(`run/${runId}/step/${stepNumber}`);
  const { step, last: lastStep, groups } = data;

  function stepLink(label, number, rel) {
    if (number < 1 || number > lastStep) return null;
    return link(label, `run/${step.run}/step/${number}`, {}, { rel });
  }

  const render = () => [
    heading(`Step ${step.step} of `, link(step.run, `run/${step.run}`), badges(step)),
    factList([
      ["mean reward", formatNumber(step.mean_reward)],
      ["post", formatNumber(step.post)],
      ["uplift", colouredNumber(step.uplift)],
      ["episodes", step.episodes],
      step.held_out_reward != null && ["held out", formatNumber(step.held_out_reward)],
      step.arc_step !== step.step && ["counting earlier runs", `step ${step.arc_step}`],
    ]),
    controls(
      stepLink("Previous step", step.step - 1, "prev"),
      stepLink("Next step", step.step + 1, "next"),
      faintText(
        "An advantage is an episode's reward minus its group's mean. Only the settings that differ are listed.",
      ),
    ),
    groups.map(groupCard),
  ];
  return { data, render };
}

function groupCard(group, index) {
  const { episodes } = group;
  const withJobs = episodes.filter((episode) => episode.settings);
  const settingKeys = differingSettings(withJobs);
  const withOtherCode = withJobs.filter((episode) => episode.code.length);

  let title = group.held_out ? "Held out" : `Group ${index + 1}`;
  if (episodes.length) title += `: ${episodes[0].task}`;

  const notes = [];
  if (group.held_out) notes.push("Scored, and never trained on.");
  else if (!group.trained) notes.push("Not trained on.");
  if (group.staleness > 0) notes.push(`Staleness ${group.staleness}.`);
  if (group.cut > 0) notes.push(`${group.cut} more episodes were cut for being late.`);
  if (withJobs.length > 1 && !settingKeys.length && !withOtherCode.length) {
    notes.push("All the jobs in this group are the same.");
  }

  return card(
    title,
    notes.length > 0 && faintParagraph(notes.join(" ")),
    groupTable(group, settingKeys, withOtherCode.length > 0),
    withOtherCode.map((episode) =>
      collapsible(`How ${shortId(episode.id)} differs from the best job`, diffBlocks(episode.code)),
    ),
  );
}

/** Return the keys of the job settings on which these episodes do not all agree. */
function differingSettings(episodes) {
  const keys = unique(episodes.flatMap((episode) => Object.keys(episode.settings)));
  return keys.filter((key) => unique(episodes.map((episode) => String(episode.settings[key]))).length > 1);
}

/** Return a table with a column for each episode of a group. */
function groupTable({ episodes, trained }, settingKeys, codeDiffers) {
  const rows = [];
  const addRow = (label, makeCell) => rows.push([faintText(label), ...episodes.map(makeCell)]);
  if (trained) addRow("advantage", (episode) => el("strong", {}, colouredNumber(episode.advantage)));
  addRow("reward", (episode) => formatNumber(episode.reward));
  addRow("post", (episode) => formatNumber(episode.post));
  addRow("status", statusLabel);
  addRow("attempts", (episode) => episode.attempts);
  for (const key of settingKeys) addRow(key, (episode) => settingCell(episode, key));
  if (codeDiffers) addRow("other files", changedFilesCell);
  if (episodes.some((episode) => badges(episode).length)) addRow("", (episode) => wrappingText(badges(episode)));
  const episodeLinks = episodes.map((episode) => link(shortId(episode.id), `episode/${episode.id}`));
  return table(["episode", ...episodeLinks], rows, { wraps: false });
}

function settingCell({ settings }, key) {
  if (!settings) return null;
  if (!(key in settings) && key.startsWith("stage ")) return null;
  const text = key === "base_model" ? shortModelName(settings[key]) : String(settings[key] ?? "default");
  return text.length > WRAP_SETTING_ABOVE_CHARACTERS ? wrappingText(text) : text;
}

function changedFilesCell({ code }) {
  if (!code) return null;
  if (!code.length) return "same as the best";
  return wrappingText(code.map((diff) => diff.file).join(", "));
}

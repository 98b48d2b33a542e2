// Compares the untrained and the trained model on an episode's items: as a list of replies, and as one item's two
// transcripts. The query parameter `show` names a filter, which the links to the previous and the next item follow.

const ITEM_FILTERS = {
  wrong: { label: "wrong answers", matches: (item) => item.after < 1 },
  right: { label: "right answers", matches: (item) => item.after >= 1 },
  fixed: { label: "items that training fixed", matches: (item) => item.after > item.before },
  broken: { label: "items that training broke", matches: (item) => item.after < item.before },
  unchanged: { label: "items that scored the same", matches: (item) => item.after === item.before },
};

function filterItems(items, show) {
  if (!show) return items;
  if (!Object.hasOwn(ITEM_FILTERS, show)) {
    throw new AddressError(`show must be one of ${Object.keys(ITEM_FILTERS).join(", ")}`);
  }
  return items.filter(ITEM_FILTERS[show].matches);
}

function itemFilterMenu(items, show) {
  const formatChoice = (name) => `${ITEM_FILTERS[name].label} (${filterItems(items, name).length})`;
  const options = { emptyLabel: `all items (${items.length})`, formatChoice };
  return dropdown("Show", show, Object.keys(ITEM_FILTERS), (name) => setQuery({ show: name }), options);
}

/** Return links from an episode's page to its list of replies, or null if it has no transcripts. */
function replyLinks({ episode, items }) {
  if (!items.some((item) => item.prompt != null)) return null;
  const path = `episode/${episode.id}/items`;
  const wrongAnswers = formatCount(filterItems(items, "wrong").length, `wrong ${episode.split} answer`);
  return [link("Compare the replies before and after training", path), link(wrongAnswers, path, { show: "wrong" })];
}

/** Return the cards of an episode's page that list the items that training fixed and broke. */
function itemCards({ episode, items }) {
  const count = (show) => filterItems(items, show).length;

  function itemTable(show) {
    const rows = filterItems(items, show).map(({ index, prompt, before, after }) => [
      index,
      prompt == null ? "no transcript" : link(wrappingText(prompt), `episode/${episode.id}/item/${index}`, { show }),
      roundTo(before, 2),
      roundTo(after, 2),
    ]);
    return rows.length ? table(["item", "prompt", "before", "after"], rows, { tall: true }) : faintParagraph("None.");
  }

  return pair(
    card(`Training fixed ${count("fixed")} of ${items.length} ${episode.split} items`, itemTable("fixed")),
    card(
      `Training broke ${count("broken")}`,
      itemTable("broken"),
      collapsible(`${count("unchanged")} scored the same`, itemTable("unchanged")),
    ),
  );
}

async function itemListView([episodeId], query) {
  const data = await dataSource.get(`episode/${episodeId}/items`);
  const { episode, items } = data;
  const page = paginate(filterItems(items, query.show), query);
  const whyEmpty = items.length ? "No item matches this filter." : "This episode has no transcripts.";
  const render = () => [
    heading("Replies in ", link(episode.id, `episode/${episode.id}`), badges(episode)),
    factList(itemFacts(episode)),
    controls(itemFilterMenu(items, query.show)),
    el(
      "section",
      {},
      page.rows.length ? page.rows.map((item) => replyRow(episode, item, query.show)) : faintParagraph(whyEmpty),
    ),
    pagination(page, "item"),
  ];
  return { data, render };
}

function itemFacts(episode) {
  return [
    ["split", episode.split],
    ["model", shortModelName(episode.base_model)],
  ];
}

function replyRow(episode, item, show) {
  const title = link(`Item ${item.index}`, `episode/${episode.id}/item/${item.index}`, { show });
  return keyed(item.index, replyComparison(item, title));
}

/** Show an item's prompt and its right answer, and beside them the final reply of each model. */
function replyComparison(item, title) {
  const reply = (model, score, text) =>
    el(
      "div",
      { class: score >= 1 ? "reply right" : "reply wrong" },
      el("div", { class: "faint" }, `${model}, score ${roundTo(score, 3)}`),
      text ? el("pre", {}, text) : faintText("no reply"),
    );
  return el(
    "div",
    { class: "comparison" },
    el(
      "div",
      {},
      title,
      el("pre", {}, item.prompt),
      item.answer != null && faintParagraph("Right answer: ", el("strong", {}, item.answer)),
    ),
    reply("untrained", item.before, item.reply_before),
    reply("trained", item.after, item.reply_after),
  );
}

async function itemView([episodeId, index], { show }) {
  const data = await dataSource.get(`episode/${episodeId}/item/${index}`);
  const { episode, before, after } = data;
  const { items } = await dataSource.get(`episode/${episode.id}/items`);
  const matches = filterItems(items, show);
  const previous = matches.findLast((item) => item.index < data.index);
  const next = matches.find((item) => item.index > data.index);
  const position = matches.findIndex((item) => item.index === data.index) + 1;

  function neighbourLink(label, item, rel) {
    if (!item) return el("span", { class: "disabled" }, label);
    return link(label, `episode/${episode.id}/item/${item.index}`, { show }, { rel });
  }

  const render = () => [
    heading(`Item ${data.index} of `, link(episode.id, `episode/${episode.id}`), badges(episode)),
    factList(itemFacts(episode)),
    controls(
      neighbourLink("Previous", previous, "prev"),
      neighbourLink("Next", next, "next"),
      itemFilterMenu(items, show),
      faintText(position ? `${position} of ${matches.length}` : "This item does not match the filter."),
      link("List these items", `episode/${episode.id}/items`, { show }),
    ),
    el("section", {}, replyComparison(items[data.index])),
    pair(transcriptCard("Before training", before), transcriptCard("After training", after)),
    el("section", {}, collapsible("The whole item", el("pre", {}, JSON.stringify(after.item, null, 2)))),
  ];
  return { data, render };
}

function transcriptCard(title, transcript) {
  if (!transcript) return card(title, faintParagraph("No transcript is stored."));
  const score = el(
    "span",
    { class: transcript.score >= 1 ? "good" : "bad" },
    `: score ${roundTo(transcript.score, 3)}`,
  );
  // An item's own system message takes the place of the task's, so it is not among the earlier turns.
  const earlierCount = (transcript.item.earlier_messages ?? []).filter(
    (message, index) => index > 0 || message.role !== "system",
  ).length;
  const start = transcript.messages[0]?.role === "system" ? 1 : 0;
  const end = start + earlierCount;
  return card(
    [title, score],
    conversation(transcript.messages.slice(0, start)),
    conversation(transcript.messages.slice(start, end), { earlier: true }),
    conversation(transcript.messages.slice(end)),
    faintParagraph(`Stop reason: ${transcript.stop_reason}.`),
  );
}

// Builds the DOM elements that the views share.
// Every string becomes a text node, so nothing that an agent or a model wrote is ever parsed as markup.

const COLLAPSE_ABOVE_CHARACTERS = 700;

/** Create an element. An attribute whose value is a function becomes a listener for the event of that name. */
function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...compact(children));
  return element;
}

/** Return the URL fragment of a page. Empty query parameters are left out. */
function pageUrl(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parameters.size ? `#/${path}?${parameters}` : `#/${path}`;
}

function navigateTo(path, query) {
  location.hash = pageUrl(path, query);
}

/** Return a link to a page, or plain text if this is a report that does not include the page. */
function link(text, path, query) {
  if (!dataSource.has(path)) return el("span", {}, text);
  return el("a", { href: pageUrl(path, query) }, text);
}

const heading = (...parts) => el("h1", { tabindex: -1 }, parts);
const card = (title, ...body) => el("section", {}, el("h2", {}, title), body);
const faintParagraph = (...parts) => el("p", { class: "faint" }, parts);
const faintText = (text) => el("span", { class: "faint" }, text);
const wrappingText = (text) => el("span", { class: "wrap" }, text);
const collapsible = (title, ...body) => el("details", {}, el("summary", {}, title), body);

/** Return a signed number that is green if it is positive and red if it is negative. */
function colouredNumber(value) {
  let className = null;
  if (value > ROUNDS_TO_ZERO) className = "good";
  else if (value < -ROUNDS_TO_ZERO) className = "bad";
  return el("span", { class: className }, formatSigned(value));
}

/** Return a badge for each of the flags `simulated`, `cached` and `scripted` that is set on a row. */
function badges(row) {
  const flags = ["simulated", "cached", "scripted"].filter((flag) => row[flag]);
  return flags.map((flag) => el("span", { class: "mark" }, flag));
}

function statusLabel({ status }) {
  const failed = status !== "completed" && status !== "unfinished";
  return el("span", { class: failed ? "bad" : null }, status.replace("_", " "));
}

/** Return a row of headline facts. Each entry is a [label, value] pair, or null or false to show nothing. */
function factList(entries) {
  const fact = ([label, value]) => el("div", {}, el("dt", {}, label), el("dd", {}, value));
  return el("dl", { class: "facts" }, entries.filter(Boolean).map(fact));
}

/** Return a table from an array of column headers and an array of rows. A `tall` table scrolls vertically. */
function table(headers, rows, { tall = false } = {}) {
  const headerCells = headers.map((header) => el("th", { scope: "col" }, header));
  const bodyRows = rows.map((row) => {
    const cells = row.map((cell) => el("td", {}, cell ?? MISSING));
    return el("tr", {}, cells);
  });
  const contents = el("table", {}, el("thead", {}, el("tr", {}, headerCells)), el("tbody", {}, bodyRows));
  return el("div", { class: tall ? "scroll tall" : "scroll", tabindex: 0 }, contents);
}

/** Return a labelled menu. Its first option has the value "", and is shown as `emptyLabel`. */
function dropdown(label, value, choices, onChange, { emptyLabel = "any", formatChoice = (choice) => choice } = {}) {
  const current = value ?? "";
  const options = unique(["", ...choices, current]).map((choice) =>
    el("option", { value: choice, selected: choice === current }, choice ? formatChoice(choice) : emptyLabel),
  );
  const select = el("select", { name: label, change: (event) => onChange(event.target.value) }, options);
  return el("label", {}, `${label} `, select);
}

/** Return preformatted text. Long text is collapsed under its first line. */
function textBlock(text) {
  const block = el("pre", {}, text);
  if (text.length <= COLLAPSE_ABOVE_CHARACTERS) return block;
  const preview = text.trim().split("\n")[0].slice(0, 80);
  return collapsible(`${preview} … (${text.length} characters)`, block);
}

function diffBlocks(fileDiffs) {
  const classByPrefix = { "+": "added", "-": "removed", "@": "faint" };
  return fileDiffs.map(({ file, lines }) => {
    const colouredLines = lines.map((line) => el("span", { class: classByPrefix[line[0]] }, line));
    return [el("p", {}, el("strong", {}, file)), el("pre", { class: "scroll tall", tabindex: 0 }, colouredLines)];
  });
}

/** Return a block for each message. `earlier` marks messages that came with an item, and that the model did not write. */
function conversation(messages, { earlier = false } = {}) {
  return messages.map((message) =>
    el(
      "div",
      { class: message.role === "assistant" && !earlier ? "message assistant" : "message" },
      el("div", { class: "faint" }, earlier ? `${message.role}, earlier turn` : message.role),
      message.content ? textBlock(message.content) : null,
      (message.tool_calls ?? []).map(toolCallBlocks),
    ),
  );
}

function toolCallBlocks(call) {
  const argumentBlocks = Object.entries(JSON.parse(call.function.arguments)).map(([name, value]) => [
    faintParagraph(name),
    textBlock(typeof value === "string" ? value : JSON.stringify(value)),
  ]);
  return [el("pre", {}, el("strong", {}, call.function.name)), argumentBlocks];
}

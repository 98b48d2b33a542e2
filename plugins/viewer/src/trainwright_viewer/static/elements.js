// Builds the DOM elements that the views share.
// Every string becomes a text node, so nothing that an agent or a model wrote is ever parsed as markup.

const COLLAPSE_ABOVE_CHARACTERS = 700;
const MAX_COLUMNS_ON_NARROW_SCREEN = 4;

/** Create an element. An attribute whose value is a function becomes the handler of the event of that name. */
function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element[`on${name}`] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...toNodes(children));
  return element;
}

const heading = (...parts) => el("h1", { tabindex: -1 }, parts);
const card = (title, ...body) => el("section", {}, el("h2", {}, title), body);
const pair = (...cards) => el("div", { class: "pair" }, cards);
const controls = (...parts) => el("div", { class: "row" }, parts);
const notice = (...parts) => el("p", { class: "notice" }, parts);
const faintParagraph = (...parts) => el("p", { class: "faint" }, parts);
const faintText = (text) => el("span", { class: "faint" }, text);
const wrappingText = (text) => el("span", { class: "wrap" }, text);
const collapsible = (title, ...body) => el("details", {}, el("summary", {}, title), body);

/** Return a run's comma-separated tasks. A long list is folded away, because it would fill the page. */
function taskList(tasks) {
  const count = tasks.split(", ").length;
  return count > 4 ? collapsible(`${count} tasks`, wrappingText(tasks)) : wrappingText(tasks);
}

/** Return a Trainwright command that the user can paste into a terminal, and that acts on the home being viewed. */
function command(words) {
  return el("code", {}, `trainwright ${words}${dataSource.homeOption}`);
}

/** Return an error message as a sentence, in which the text between backticks is set as code. */
function errorSentence(message) {
  const sentence = `${message[0].toUpperCase()}${message.slice(1)}.`;
  return sentence.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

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
  const fact = ([label, value]) => keyed(label, el("div", {}, el("dt", {}, label), el("dd", {}, value)));
  return el("dl", { class: "facts" }, entries.filter(Boolean).map(fact));
}

/**
 * Return a table from its column headers and its rows, whose first cells name them. A `tall` table scrolls vertically.
 * On a narrow screen, each row of a table that `wraps` becomes a block of labelled values, so that none is cut off.
 */
function table(headers, rows, { tall = false, wraps = headers.length > MAX_COLUMNS_ON_NARROW_SCREEN } = {}) {
  const headerCells = headers.map((header) => el("th", { scope: "col" }, header));
  const labels = headerCells.map((cell) => cell.textContent.replace(/ [▲▼]$/, ""));
  const bodyRows = rows.map((row) => {
    const cells = row.map((cell, column) => el("td", { "data-label": labels[column] }, cell ?? MISSING));
    return keyed(cells[0].textContent, el("tr", {}, cells));
  });
  const parts = [el("thead", {}, el("tr", {}, headerCells)), el("tbody", {}, bodyRows)];
  const contents = el("table", { class: wraps && "wraps" }, parts);
  return el("div", { class: tall ? "scroll tall" : "scroll", tabindex: 0 }, contents);
}

/** Return a labelled menu. Its first option has the value "", and is shown as `emptyLabel`. */
function dropdown(label, value, choices, onChange, { emptyLabel = "any", formatChoice = (choice) => choice } = {}) {
  const current = value ?? "";
  const option = (choice) => el("option", { value: choice }, choice ? formatChoice(choice) : emptyLabel);
  const options = unique(["", ...choices, current]).map((choice) => keyed(choice, option(choice)));
  const select = el("select", { name: label, change: (event) => onChange(event.target.value) }, options);
  select.value = current;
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
    const diff = el("pre", { class: "scroll tall", tabindex: 0 }, colouredLines);
    return keyed(`diff of ${file}`, el("div", {}, el("p", {}, el("strong", {}, file)), diff));
  });
}

/** Return a block for each message. `earlier` marks messages that came with an item, and not from the model. */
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

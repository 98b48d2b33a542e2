// Builds the page. Every string becomes a text node, so nothing that an agent or a model wrote is read as markup.

const LONG_TEXT = 700;

function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const unique = (values) => [...new Set(values)];
const total = (rows, key) => rows.reduce((sum, row) => sum + row[key], 0);

const number = (value, digits = 3) => (value == null ? "–" : value.toFixed(digits));
const signed = (value) => (value == null ? "–" : (Math.abs(value) < 5e-4 ? "" : value < 0 ? "−" : "+") + number(Math.abs(value)));
const percent = (value) => (value == null ? "–" : `${Math.round(100 * value)}%`);
const dollars = (value) => (value == null ? "unknown" : `$${value.toFixed(value > 0 && value < 0.1 ? 4 : 2)}`);
const shortModel = (name) => name?.split("/").pop() ?? "–";
const toned = (value) => el("span", { class: value > 5e-4 ? "good" : value < -5e-4 ? "bad" : null }, signed(value));

function address(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${path}${given.size ? `?${given}` : ""}`;
}

const link = (text, path, query) => (source.has(path) ? el("a", { href: address(path, query) }, text) : el("span", {}, text));
const heading = (...parts) => el("h1", { tabindex: -1 }, parts);
const card = (title, ...body) => el("section", {}, el("h2", {}, title), body);
const faint = (...parts) => el("p", { class: "faint" }, parts);
const wrapped = (text) => el("span", { class: "wrap" }, text);
const folded = (title, ...body) => el("details", {}, el("summary", {}, title), body);
const marks = (row) => ["simulated", "cached", "scripted"].filter((name) => row[name]).map((name) => el("span", { class: "mark" }, name));
const statusOf = (row) => el("span", { class: ["completed", "unfinished"].includes(row.status) ? null : "bad" }, row.status.replace("_", " "));

function facts(pairs) {
  return el("dl", { class: "facts" }, present(pairs.map((pair) => pair && el("div", {}, el("dt", {}, pair[0]), el("dd", {}, pair[1])))));
}

function table(head, rows, { tall = false } = {}) {
  const line = (cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell ?? "–")));
  const columns = el("thead", {}, el("tr", {}, head.map((cell) => el("th", { scope: "col" }, cell))));
  return el("div", { class: `scroll${tall ? " tall" : ""}`, tabindex: 0 }, el("table", {}, columns, el("tbody", {}, rows.map(line))));
}

function chooser(label, value, choices, onChoice, { none = "any", shown = (choice) => choice } = {}) {
  const options = unique(["", ...choices, value ?? ""]).map((choice) =>
    el("option", { value: choice, selected: choice === (value ?? "") }, choice ? shown(choice) : none));
  return el("label", {}, `${label} `, el("select", { name: label, change: (event) => onChoice(event.target.value) }, options));
}

function longText(text) {
  const whole = el("pre", {}, text);
  return text.length > LONG_TEXT ? folded(`${text.trim().split("\n")[0].slice(0, 80)} … (${text.length} characters)`, whole) : whole;
}

function diffs(files) {
  const tone = (line) => ({ "+": "added", "-": "removed", "@": "faint" })[line[0]];
  return files.map(({ file, lines }) => [
    el("p", {}, el("strong", {}, file)),
    el("pre", { class: "scroll tall", tabindex: 0 }, lines.map((line) => el("span", { class: tone(line) }, line))),
  ]);
}

function conversation(messages) {
  const argument = ([name, value]) => [faint(name), longText(typeof value === "string" ? value : JSON.stringify(value))];
  const call = ({ function: made }) => [el("pre", {}, el("strong", {}, made.name)), Object.entries(JSON.parse(made.arguments)).map(argument)];
  return messages.map((message) =>
    el("div", { class: `message${message.role === "assistant" ? " assistant" : ""}` },
      el("div", { class: "faint" }, message.role),
      message.content ? longText(message.content) : null,
      (message.tool_calls ?? []).map(call)));
}

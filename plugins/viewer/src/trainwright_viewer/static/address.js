// Reads and writes the page's address, which has the form #/path?query, and checks its parameters.

const ROWS_PER_PAGE = 50; // pages.py has the same number.

/** An address that names nothing, or that has an invalid parameter. Asking again would give the same answer. */
class AddressError extends Error {}

function currentAddress() {
  const [path, ...search] = location.hash.replace(/^#\/?/, "").split("?");
  const query = Object.fromEntries(new URLSearchParams(search.join("?")));
  return { path: path.replace(/\/$/, "") || dataSource.startPath, query };
}

/** Return the URL fragment of a page. Empty query parameters are left out. */
function pageUrl(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parameters.size ? `#/${path}?${parameters}` : `#/${path}`;
}

/** Return the URL fragment of the current page, with some of its query parameters changed. */
function changedUrl(changes) {
  const { path, query } = currentAddress();
  return pageUrl(path, { ...query, ...changes });
}

function navigateTo(path, query) {
  location.hash = pageUrl(path, query);
}

/** Change query parameters, and go to the first page. With `replace`, the browser's history gets no new entry. */
function setQuery(changes, { replace = false } = {}) {
  const url = changedUrl({ ...changes, page: "" });
  if (replace) history.replaceState(history.state, "", url);
  else history.pushState(null, "", url);
  showPage();
}

/** Return a link to a page, or plain text if this is a report that does not include the page. */
function link(text, path, query, { rel } = {}) {
  if (!dataSource.has(path)) return el("span", {}, text);
  return el("a", { href: pageUrl(path, query), rel }, text);
}

/** Return a link that changes query parameters of the current page. */
function queryLink(text, changes) {
  // The user may have changed a filter since the link was drawn.
  const click = (event) => event.currentTarget.setAttribute("href", changedUrl(changes));
  return el("a", { href: changedUrl(changes), click }, text);
}

/** Return a numeric query parameter, or null if it is absent. */
function numberParameter(query, name) {
  if (!query[name]) return null;
  const value = Number(query[name]);
  if (!Number.isFinite(value)) throw new AddressError(`${name} must be a number`);
  return value;
}

function pageCount(rowCount) {
  return Math.max(1, Math.ceil(rowCount / ROWS_PER_PAGE));
}

/** Return the page of rows that is nearest to the one that the query asks for, as { rows, count, page }. */
function paginate(rows, query) {
  const wanted = numberParameter(query, "page") ?? 1;
  if (!Number.isInteger(wanted)) throw new AddressError("page must be a whole number");
  const page = Math.max(1, Math.min(wanted, pageCount(rows.length)));
  return { rows: rows.slice(ROWS_PER_PAGE * (page - 1), ROWS_PER_PAGE * page), count: rows.length, page };
}

function pagination({ count, page }, noun) {
  return controls(
    el("span", {}, `${formatCount(count, noun)}, page ${page} of ${pageCount(count)}`),
    page > 1 && queryLink("Previous", { page: page - 1 }),
    page < pageCount(count) && queryLink("Next", { page: page + 1 }),
  );
}

// Remembers where the user was on each page of the browser's history, so that Back and Forward return there.

const positionsByEntry = new Map();

// The browser would restore the scroll position before the page has been loaded and drawn.
history.scrollRestoration = "manual";

/** Return an id for the current entry of the browser's history. */
function historyEntry() {
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  return history.state.entry;
}

/** Return a name that finds the same element again after its page has been drawn anew. */
function placeOf(element) {
  return element?.key ? `${placeOf(element.parentElement)}/${identityOf(element)}` : "";
}

function savePosition(entry, root) {
  const panes = [...root.querySelectorAll(".scroll")];
  positionsByEntry.set(entry, {
    pageOffset: scrollY,
    focus: placeOf(document.activeElement),
    openSections: new Set([...root.querySelectorAll("details[open]")].map(placeOf)),
    paneOffsets: new Map(panes.map((pane) => [placeOf(pane), [pane.scrollLeft, pane.scrollTop]])),
  });
}

/** Restore the open sections, the focus and the scroll positions. Return false if the entry is a new one. */
function restorePosition(entry, root) {
  const position = positionsByEntry.get(entry);
  if (!position) return false;
  for (const section of root.querySelectorAll("details")) section.open = position.openSections.has(placeOf(section));
  for (const pane of root.querySelectorAll(".scroll")) {
    pane.scrollTo(...(position.paneOffsets.get(placeOf(pane)) ?? [0, 0]));
  }
  const focused = [...root.querySelectorAll("a, summary")].find((element) => placeOf(element) === position.focus);
  focused?.focus({ preventScroll: true });
  scrollTo(0, position.pageOffset);
  return true;
}

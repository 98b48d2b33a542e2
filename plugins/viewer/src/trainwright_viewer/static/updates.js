// Decides when a live page is refreshed, and says in the header whether the page is up to date.

const REFRESH_INTERVAL_MS = 3000;

const updateStatus = document.getElementById("connection");
let loadFailure = null;
// A menu keeps the focus after a choice has been made in it, but the user has finished with it.
let finishedMenu = null;

/** Return what the user is doing that an update would disturb, or null. */
function pauseReason() {
  const focused = document.activeElement;
  if (focused?.matches("input, select") && focused !== finishedMenu) return "a field has the focus";
  return getSelection().isCollapsed ? null : "text is selected";
}

function mayRefresh() {
  const isDraggingInChart = document.querySelector(".dragcover") !== null;
  return !document.hidden && !pauseReason() && !isDraggingInChart;
}

/** Record why the latest attempt to load the page failed, or null if it did not. */
function setLoadFailure(message) {
  loadFailure = message;
  showUpdateStatus();
}

function showUpdateStatus() {
  let [state, text] = ["following", "following"];
  if (!dataSource.live) [state, text] = ["report", "report"];
  else if (loadFailure) [state, text] = ["failed", loadFailure];
  else if (pauseReason()) [state, text] = ["paused", `updates are paused while ${pauseReason()}`];
  updateStatus.dataset.state = state;
  if (updateStatus.textContent !== text) updateStatus.textContent = text;
}

/** Call `refresh` every few seconds, and at once when a pause ends or the user returns to the tab. */
function followUpdates(refresh) {
  async function refreshPeriodically() {
    try {
      if (mayRefresh()) await refresh();
    } finally {
      setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
    }
  }

  function onUserAction(event) {
    if (event.type === "change" && event.target.matches("select")) finishedMenu = event.target;
    else if (["focusin", "keydown", "pointerdown"].includes(event.type)) finishedMenu = null;
    // The focus has not arrived at its next element until the event is over.
    setTimeout(() => {
      const wasPaused = updateStatus.dataset.state === "paused";
      showUpdateStatus();
      if (wasPaused && mayRefresh()) refresh();
    });
  }

  for (const type of ["change", "focusin", "focusout", "keydown", "pointerdown", "selectionchange"]) {
    document.addEventListener(type, onUserAction);
  }
  document.addEventListener("visibilitychange", () => mayRefresh() && refresh());
  setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
}

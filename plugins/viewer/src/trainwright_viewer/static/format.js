// Formats numbers and names as text, and holds a few helpers for arrays.

const MISSING = "–";
// A value smaller than this rounds to 0.000, so it is shown with no sign and no colour.
const ROUNDS_TO_ZERO = 5e-4;

function formatNumber(value, digits = 3) {
  return value == null ? MISSING : value.toFixed(digits);
}

function formatSigned(value) {
  if (value == null) return MISSING;
  const magnitude = formatNumber(Math.abs(value));
  if (Math.abs(value) < ROUNDS_TO_ZERO) return magnitude;
  return (value < 0 ? "−" : "+") + magnitude;
}

function formatPercent(fraction) {
  return fraction == null ? MISSING : `${Math.round(100 * fraction)}%`;
}

function formatDollars(usd) {
  if (usd == null) return "unknown";
  const digits = usd > 0 && usd < 0.1 ? 4 : 2;
  return `$${usd.toFixed(digits)}`;
}

function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

function formatMinutes(minutes) {
  if (minutes < 120) return `${formatNumber(minutes, 1)} min`;
  return minutes < 48 * 60 ? `${formatNumber(minutes / 60, 1)} h` : `${formatNumber(minutes / 60 / 24, 1)} days`;
}

/** Round to at most `digits` decimals. The result is a number, so it prints without trailing zeros. */
function roundTo(value, digits) {
  return Number(value.toFixed(digits));
}

function shortModelName(name) {
  return name?.split("/").pop() ?? MISSING;
}

function shortId(id) {
  return id.slice(-8);
}

/** Flatten nested arrays and drop null, undefined and false, so that a list can contain `condition && value`. */
function compact(values) {
  return values.flat(Infinity).filter((value) => value != null && value !== false);
}

function unique(values) {
  return [...new Set(values)];
}

function sumOf(rows, key) {
  return rows.reduce((sum, row) => sum + row[key], 0);
}

/** Tells an episode's id from that of an experiment by hand, which also pays for jobs but has no page. */
function isEpisode(id) {
  return Boolean(id?.startsWith("ep-"));
}

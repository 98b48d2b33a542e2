// Shows dollars. Every sum here is of real dollars or of simulated dollars, and never of both.

// A cap that is higher than this multiple of the spending is only stated, since its line would flatten the bars.
const MAX_CAP_TO_SPENDING_RATIO = 3;

/** Split the ledger's rows into an account of real dollars and, if it has any rows, one of simulated dollars. */
function accountsOf(costs) {
  const accounts = [false, true].map((simulated) => {
    const rows = costs.filter((row) => row.simulated === simulated);
    return { simulated, rows, usd: sumOf(rows, "usd"), unpriced: sumOf(rows, "unpriced") };
  });
  return accounts.filter((account) => !account.simulated || account.rows.length);
}

/** Return an entry for `factList` for each account. */
function costFacts(costs) {
  return accountsOf(costs).map(({ simulated, usd, unpriced }) => [
    simulated ? "simulated cost" : "real cost",
    [formatDollars(usd), unpriced > 0 && faintText(` and ${formatCount(unpriced, "charge")} of unknown price`)],
  ]);
}

function spendingCards({ costs, home_costs: homeCosts, budget }) {
  return accountsOf(costs).map((account) => {
    const homeUsd = accountsOf(homeCosts).find(({ simulated }) => simulated === account.simulated).usd;
    const title = account.simulated ? "Simulated spending" : "Real spending";
    const ofCap = (key) => (budget[key] == null ? "" : ` of its ${formatDollars(budget[key])} cap (budget.${key})`);
    const notes = [
      `This run has spent ${formatDollars(account.usd)}${ofCap("run_usd")}.`,
      `The whole home has spent ${formatDollars(homeUsd)}${ofCap("total_usd")}.`,
      account.unpriced > 0 && `The run also has ${formatCount(account.unpriced, "charge")} of unknown price.`,
    ];
    const plot = account.usd > 0 && spendingChart(title, account, nearestCap(budget, homeUsd - account.usd));
    return keyed(title, card(title, plot, faintParagraph(compact(notes).join(" "))));
  });
}

/** Return the cap that would stop the run first, as { name, usd }. The home's other spending uses up its total cap. */
function nearestCap(budget, otherUsd) {
  const caps = compact([
    budget.run_usd != null && { name: "budget.run_usd", usd: budget.run_usd },
    budget.total_usd != null && { name: "room under budget.total_usd", usd: Math.max(0, budget.total_usd - otherUsd) },
  ]);
  return caps.sort((first, second) => first.usd - second.usd)[0];
}

function spendingChart(title, { rows, usd }, cap) {
  const stepCount = Math.max(1, ...rows.map((row) => row.step ?? 1));
  const x = Array.from({ length: stepCount }, (_, index) => index + 1);
  const kinds = unique(rows.filter((row) => row.usd).map((row) => row.kind)).sort();
  const traces = kinds.map((kind, index) => ({
    type: "bar",
    name: escapeLabel(kind.replace("_", " ")),
    x,
    y: cumulativeDollars(rows, kind, stepCount),
    marker: { color: seriesColour(index) },
    yhoverformat: ".4~f",
  }));
  if (cap && cap.usd <= MAX_CAP_TO_SPENDING_RATIO * usd) {
    const line = lineTrace(cap.name, [0, stepCount + 1], [cap.usd, cap.usd], COLOURS[5], { dash: "dash" });
    traces.push({ ...line, mode: "lines" });
  }
  const layout = {
    barmode: "stack",
    hovermode: "x",
    xaxis: stepAxis(stepCount, "total by the end of this run's step"),
    yaxis: { tickprefix: "$", rangemode: "tozero", exponentformat: "none" },
  };
  return chart(title, traces, { layout });
}

/** Return the total of one kind of cost by the end of each step. A cost that has no step counts in the last one. */
function cumulativeDollars(rows, kind, stepCount) {
  const totals = Array(stepCount).fill(0);
  for (const row of rows) {
    if (row.kind === kind) totals[(row.step || stepCount) - 1] += row.usd;
  }
  for (let index = 1; index < stepCount; index++) totals[index] += totals[index - 1];
  return totals;
}

// The page is whole without these scripts, and they never write markup. This one names its parts.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isShown = (element) => !element.closest("[hidden]");
const shownTurns = () => all(".run:not([hidden]) .turn:not([hidden])");
const runName = (id) => `run ${id.slice(4, 12)}`;

// Each row of the list, with the runs that it stands for in the order of the page.
const rows = all("#runs tbody tr").map((element) => ({
  element,
  choices: JSON.parse(element.dataset.choices),
  order: JSON.parse(element.dataset.order),
  runs: [],
}));
const rowByRunId = new Map(rows.flatMap((row) => Object.keys(row.choices).map((id) => [`run-${id}`, row])));
const listRowOf = (run) => rowByRunId.get(run.id).element;
for (const run of all(".run")) rowByRunId.get(run.id).runs.push(run);

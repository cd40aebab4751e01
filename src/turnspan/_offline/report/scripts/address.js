// The address holds the whole view: `#run-ID-turn-3?text=refund&user=ann&tag.plan=pro&sort=-cost`.
// All of it follows the `#`, which a browser never sends to a server.

const MOST_CHARACTERS_ECHOED = 60;

function addressOf(element) {
  const typed = Object.entries({ text: text.value, flag: flag.value, sort: sortedBy }).filter(([, value]) => value);
  const parts = [...ticked().flat().map((box) => box.value), String(new URLSearchParams(typed))].filter(Boolean);
  return `#${element.id}${parts.length ? "?" : ""}${parts.join("&")}`;
}

function sayAbsent(sentences) {
  Object.assign(byId("absent"), { hidden: !sentences.length, textContent: sentences.join(" ") });
}

// Sets the filter and the order, and returns the parts of the query that this report has no use for.
function takeView(query) {
  const boxByPair = new Map(boxes.map((box) => [String(new URLSearchParams(box.value)), box]));
  const unknown = [];
  let order = "";
  text.value = flag.value = "";
  for (const box of boxes) box.checked = false;
  for (const [name, value] of new URLSearchParams(query)) {
    const box = boxByPair.get(String(new URLSearchParams([[name, value]])));
    if (box) box.checked = true;
    else if (name === "text") text.value = value;
    else if (name === "flag" && [...flag.options].some((option) => option.value === value)) flag.value = value;
    else if (name === "sort" && sorters.some(({ dataset }) => dataset.key === value.replace(/^-/, ""))) order = value;
    else unknown.push(`${name}=${value}`);
  }
  sortList(order);
  applyFilter();
  return unknown;
}

// Returns the place that an id names. If there is none, returns the nearest, and a sentence that says so.
function placeNamed(id) {
  const [, kind, runId, turn] = id.match(/^(run|list)-(\w+)(?:-turn-(\d+))?$/) ?? [];
  const run = kind && byId(`run-${runId}`);
  const named = run && kind === "list" ? listRowOf(run) : byId(id || "top");
  if (named && !named.closest("#filter, #steps")) return [named];
  if (run) return [run, `This report has no turn ${turn} of ${runName(run.id)}.`];
  const asked = kind ? `run ${runId.slice(0, MOST_CHARACTERS_ECHOED)}` : quoted(id);
  return [byId("runs"), `The link leads to ${asked}, which is not in this report.`];
}

function quoted(words) {
  return `“${words.slice(0, MOST_CHARACTERS_ECHOED)}${words.length > MOST_CHARACTERS_ECHOED ? "…" : ""}”`;
}

function goToAddress() {
  const [id, ...query] = location.hash.slice(1).split("?");
  const unknown = takeView(query.join("?"));
  const [named, absent] = placeNamed(id);
  if (!location.hash) place = named;
  else if (isShown(named)) goTo(named);
  else {
    setPlace(named);
    hold(byId("runs"));
  }
  const ignored = unknown.length && `The link's ${quoted(unknown.join("&"))} fits nothing in this report, and is left out.`;
  sayAbsent([absent, ignored].filter(Boolean));
}

addEventListener("hashchange", () => {
  goToAddress();
  if (!location.hash) hold(place);
});

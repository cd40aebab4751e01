// Stepping from turn to turn and back to the list, by the bar's buttons or by keys.

// The turn after or before the place. Stepping on from the list or from a hidden place starts at the top.
function step(by) {
  followScroll();
  const turns = shownTurns();
  const from = isShown(place) ? place : byId("runs");
  const isAfter = (turn) => from.compareDocumentPosition(turn) & Node.DOCUMENT_POSITION_FOLLOWING;
  const turn = by > 0 ? turns.find(isAfter) : turns.findLast((each) => each !== from && !isAfter(each));
  if (turn) goTo(turn);
}

function returnToList() {
  followScroll();
  const run = isShown(place) && place.closest(".run");
  visit(run ? listRowOf(run) : byId("runs"));
}

function sayWhere() {
  const run = isShown(place) && place.closest(".run");
  const turns = shownTurns();
  const position = turns.indexOf(place) + 1;
  const matches = position ? `match ${position} of ${turns.length}` : counted(turns.length, "matching turn");
  const parts = [
    run && `Run ${run.id.slice(4, 12)}`,
    run && place.dataset.turn && `turn ${place.dataset.turn}`,
    form.classList.contains("active") && matches,
  ];
  byId("where").textContent = parts.filter(Boolean).join(", ");
}

// A timeline is one stop for Tab, however many turns it has. The arrows move inside it.
function moveInTimeline(event) {
  const bars = all(".row:not([hidden])", event.target.closest(".rows"));
  const here = bars.indexOf(event.target);
  const next = bars[{ ArrowUp: here - 1, ArrowDown: here + 1, Home: 0, End: bars.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const bar of bars) bar.tabIndex = bar === next ? 0 : -1;
  next.focus();
}

document.addEventListener("place", sayWhere);
byId("next").addEventListener("click", () => step(1));
byId("previous").addEventListener("click", () => step(-1));
byId("to-list").addEventListener("click", returnToList);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  step(1);
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.key === "Escape" && byId("choices").open) {
    byId("choices").open = false;
    byId("choices").firstElementChild.focus();
  } else if (event.key === "Escape") form.reset();
  else if (event.target.matches("input, select")) return;
  else if (event.key === "j" || event.key === "k") step(event.key === "j" ? 1 : -1);
  else if (event.key === "l") returnToList();
  else if (event.key === "/") {
    event.preventDefault();
    text.focus();
  } else if (event.target.matches(".rows .row")) moveInTimeline(event);
});

// The filter: by text, by a fact of the run, and by flag.

const MOST_HIGHLIGHTS = 2000;
const form = byId("filter");
const { text, choice, flag, status } = form.elements;
const squeezed = (words) => words.replace(/\s+/g, " ").toLowerCase();

// Labels are left out, or "action" would match every turn.
function searchable(selector, element) {
  let said;
  return () => (said ??= all(selector, element).map((part) => squeezed(part.textContent)).join("\n"));
}

const runs = all(".run").map((element) => {
  const rows = new Map(all(".rows .row", element).map((row) => [row.hash.slice(1), row]));
  const listRow = listRowOf(element);
  return {
    element,
    listRow,
    choices: JSON.parse(listRow.dataset.choices).map(String),
    groups: all(".stretch, .turns", element),
    said: searchable("h2, .facts dd, .ending dd, details dd > .hash", element),
    turns: all(".turn", element).map((turn) => ({
      element: turn,
      row: rows.get(turn.id),
      flags: turn.dataset.flags.split(" ").filter(Boolean),
      said: searchable("header .badge, dd", turn),
    })),
  };
});

function* rangesOf(phrase, turn) {
  const pattern = new RegExp(phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", "\\s+"), "giu");
  const walker = document.createTreeWalker(turn, NodeFilter.SHOW_TEXT);
  for (let node = walker.nextNode(); node; node = walker.nextNode()) {
    for (const { index, 0: match } of node.data.matchAll(pattern)) {
      const ends = { startOffset: index, endOffset: index + match.length };
      yield new StaticRange({ startContainer: node, endContainer: node, ...ends });
    }
  }
}

function highlight(phrase, turns) {
  const found = new Highlight();
  CSS.highlights.set("found", found);
  for (const turn of phrase ? turns : []) {
    for (const range of rangesOf(phrase, turn)) {
      found.add(range);
      if (found.size >= MOST_HIGHLIGHTS) return;
    }
  }
}

// Unfolds what hides the phrase in a turn, and scrolls on if its first match is still out of view.
function revealMatches(turn) {
  const phrase = squeezed(text.value).trim();
  const matches = phrase ? [...rangesOf(phrase, turn)] : [];
  if (!matches.length) return;
  for (const match of matches) unfold(match.startContainer.parentElement);
  const first = new Range();
  first.setStart(matches[0].startContainer, matches[0].startOffset);
  first.setEnd(matches[0].endContainer, matches[0].endOffset);
  const depth = first.getBoundingClientRect().top - turn.getBoundingClientRect().top;
  if (depth > innerHeight * 0.6) hold(turn, innerHeight / 2 - depth);
}

function hideWhatFails(phrase) {
  const chosen = choice.value && String(JSON.parse(choice.value));
  const hasFlag = (turn) => !flag.value || turn.flags.some((name) => ["*", name].includes(flag.value));
  for (const run of runs) {
    const isChosen = !chosen || run.choices.includes(chosen);
    const runMatches = !phrase || run.said().includes(phrase);
    let shown = 0;
    for (const turn of run.turns) {
      const matches = isChosen && hasFlag(turn) && (runMatches || turn.said().includes(phrase));
      turn.element.hidden = !matches;
      if (turn.row) Object.assign(turn.row, { hidden: !matches, tabIndex: matches && !shown ? 0 : -1 });
      if (matches && turn.row) shown++;
    }
    for (const group of run.groups) group.hidden = !group.querySelector(":is(.row, .turn):not([hidden])");
    const hasTurn = run.turns.some((turn) => !turn.element.hidden);
    run.element.hidden = run.listRow.hidden = !hasTurn && !(isChosen && runMatches && !flag.value);
  }
}

function applyFilter() {
  const phrase = squeezed(text.value).trim();
  hideWhatFails(phrase);
  const picked = [choice, flag].map((select) => select.selectedOptions[0]?.dataset.told);
  const asked = [phrase && `text “${text.value.trim()}”`, ...picked].filter(Boolean);
  const turns = shownTurns();
  const shown = turns.filter((turn) => turn.dataset.turn).length.toLocaleString("en");
  const total = counted(all(".turn[data-turn]").length, "turn");
  const shownRuns = counted(all(".run:not([hidden])").length, "run");
  form.classList.toggle("active", asked.length > 0);
  byId("clear").hidden = !asked.length;
  status.value = asked.length ? `Filtered by ${asked.join(" and ")}: ${shown} of ${total}, in ${shownRuns}.` : "";
  if (CSS.highlights) highlight(phrase, turns);
  remember({ filter: [text.value, choice.value, flag.value] });
  document.dispatchEvent(new Event("place"));
}

// A place that the filter hides is still the place, and is returned to when it shows again.
function changeFilter() {
  followScroll();
  const isInRuns = place.closest(".run, tr");
  const top = isInView(place) ? place.getBoundingClientRect().top : undefined;
  // On a phone the filter scrolls with the page, and must stay under the reader's fingers.
  const isPinned = getComputedStyle(form).position === "sticky";
  const formTop = isInView(form) && !isPinned ? form.getBoundingClientRect().top : undefined;
  applyFilter();
  if (formTop !== undefined) hold(form, formTop);
  else if (isInRuns && isShown(place)) hold(place, top);
  else if (isInRuns) hold(byId("runs"));
}

form.addEventListener("input", changeFilter);
form.addEventListener("reset", () => {
  text.value = choice.value = flag.value = "";
  changeFilter();
});

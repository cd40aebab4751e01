// The filter: by text, by facts of the run, and by flag.

const MOST_HIGHLIGHTS = 2000;
const form = byId("filter");
const { text, flag, status } = form.elements;
const boxes = all("#choices input");
const squeezed = (words) => words.replace(/\s+/g, " ").toLowerCase();

// Labels are left out, or "action" would match every turn.
function searchable(selector, element) {
  let said;
  return () => (said ??= all(selector, element).map((part) => squeezed(part.textContent)).join("\n"));
}

const runs = all(".run").map((element) => {
  const bars = new Map(all(".rows .row", element).map((bar) => [bar.getAttribute("href")?.slice(1), bar]));
  return {
    element,
    choices: rowByRunId.get(element.id).choices[element.id.slice(4)],
    groups: all(".stretch, .turns", element),
    said: searchable("h2, .facts dd, .ending dd, details dd > .hash, .said:not(.turn *)", element),
    turns: all(".turn", element).map((turn) => ({
      element: turn,
      row: bars.get(turn.id),
      flags: turn.dataset.flags.split(" ").filter(Boolean),
      said: searchable("header .badge, dd, .said", turn),
    })),
  };
});

// A Markdown answer is there twice. Its exact text counts if that is shown, or if it alone has the phrase.
function isOtherForm(node, phrase, within) {
  const copy = node.parentElement.closest(".markdown, .exact");
  if (!copy || copy === within) return false;
  const answer = copy.parentElement;
  const needsExact = exactTextBox(answer).checked || rangesOf(phrase, answer.querySelector(".markdown")).next().done;
  return copy.matches(".exact") !== needsExact;
}

function* rangesOf(phrase, within) {
  const pattern = new RegExp(phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", "\\s+"), "giu");
  const walker = document.createTreeWalker(within, NodeFilter.SHOW_TEXT);
  for (let node = walker.nextNode(); node; node = walker.nextNode()) {
    for (const { index, 0: match } of node.data.matchAll(pattern)) {
      if (isOtherForm(node, phrase, within)) break;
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

// The ticked boxes, by field. A run must have one value of each field, such as either of two users.
function ticked() {
  const fieldOf = (box) => box.value.split("=")[0];
  return [...Map.groupBy(boxes.filter((box) => box.checked), fieldOf).values()];
}

function hideWhatFails(phrase) {
  const fields = ticked();
  const hasFlag = (turn) => !flag.value || turn.flags.some((name) => ["*", name].includes(flag.value));
  for (const run of runs) {
    const isChosen = fields.every((field) => field.some((box) => run.choices.includes(box.value)));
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
    run.element.hidden = !hasTurn && !(isChosen && runMatches && !flag.value);
  }
}

// A row stays while any of its runs does, and its links lead to the first match.
function leadToMatch(row, isFiltered) {
  const run = row.runs.find(isShown);
  row.element.hidden = !run;
  if (!run) return;
  const [name, match] = all(".name a, .match", row.element);
  const turn = flag.value || text.value.trim() ? run.querySelector(".turn:not([hidden])") : null;
  const own = row.element.id.replace("list-", "run-");
  name.href = match.href = `#${isFiltered ? (turn ?? run).id : own}`;
  match.hidden = !isFiltered || (!turn && run.id === own);
  match.textContent = `First match: ${runName(run.id)}${turn?.dataset.turn ? `, turn ${turn.dataset.turn}` : ""}`;
}

function applyFilter() {
  const phrase = squeezed(text.value).trim();
  hideWhatFails(phrase);
  const picked = ticked().map((field) => `${field[0].dataset.group} ${field.map((box) => box.dataset.told).join(" or ")}`);
  const asked = [phrase && `text “${text.value.trim()}”`, ...picked, flag.selectedOptions[0].dataset.told].filter(Boolean);
  for (const row of rows) leadToMatch(row, asked.length > 0);
  const turns = shownTurns();
  const shown = turns.filter((turn) => turn.dataset.turn).length.toLocaleString("en");
  const total = counted(all(".turn[data-turn]").length, "turn");
  const shownRuns = counted(all(".run:not([hidden])").length, "run");
  form.classList.toggle("active", asked.length > 0);
  byId("clear").hidden = !asked.length;
  status.value = asked.length ? `Filtered by ${asked.join(" and ")}: ${shown} of ${total}, in ${shownRuns}.` : "";
  if (CSS.highlights) highlight(phrase, turns);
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
  setPlace(place);
  sayAbsent([]);
  if (formTop !== undefined) hold(form, formTop);
  else if (isInRuns && isShown(place)) hold(place, top);
  else if (isInRuns) hold(byId("runs"));
}

form.addEventListener("input", changeFilter);
form.addEventListener("reset", () => {
  text.value = flag.value = "";
  for (const box of boxes) box.checked = false;
  changeFilter();
});
for (const type of ["click", "focusin"]) {
  document.addEventListener(type, ({ target }) => {
    if (!target.closest("#choices")) byId("choices").open = false;
  });
}

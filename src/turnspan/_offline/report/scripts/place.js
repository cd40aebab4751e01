// The place being read: a section, a row of the list, a run or a turn. The address always names it.
// The browser's own scroll positions are of no use, because heights off screen are guesses.

const MOST_FRAMES_TO_SETTLE = 20;
const SCROLL_PAUSE_MS = 120;
let place = byId("top");
let settling = null; // the frame that `hold` has asked for
let heldAt = null; // where `hold` left the window; any other position is the reader's own doing
let scrollPause;

const topMargin = () => parseFloat(getComputedStyle(byId("runs")).scrollMarginTop);
const isAbove = (element) => element.getBoundingClientRect().bottom <= topMargin() + 1;
const isBelow = (element) => element.getBoundingClientRect().top >= byId("steps").getBoundingClientRect().top;
const isInView = (element) => isShown(element) && !isAbove(element) && !isBelow(element);

function letGo() {
  cancelAnimationFrame(settling);
  settling = null;
}

// Keeps an element at `top` in the window while what is round it is laid out.
function hold(element, top = topMargin()) {
  let frames = 0;
  let still = 0;
  let height; // while the page's height changes, a part above the element may yet be laid out
  letGo();
  const adjust = () => {
    const before = scrollY;
    scrollBy(0, element.getBoundingClientRect().top - top);
    still = Math.abs(scrollY - before) < 1 && height === document.body.scrollHeight ? still + 1 : 0;
    height = document.body.scrollHeight;
    heldAt = scrollY;
    settling = still < 3 && ++frames < MOST_FRAMES_TO_SETTLE ? requestAnimationFrame(adjust) : null;
  };
  adjust();
}

function setPlace(element) {
  place = element;
  history.replaceState(null, "", addressOf(place));
  for (const row of all("#runs .here")) row.classList.remove("here");
  if (place.matches("tr")) place.classList.add("here");
  document.dispatchEvent(new Event("place"));
}

function goTo(element) {
  if (!isShown(element)) byId("filter").reset();
  setPlace(element);
  sayAbsent([]);
  unfold(element);
  element.focus({ preventScroll: true });
  hold(element, element.matches("tr") ? innerHeight / 3 : topMargin());
  if (element.matches(".turn")) revealMatches(element);
}

// Asking the outer boxes first spares laying out what is far off screen.
function placeAtTop() {
  const first = (selector, within) => all(selector, within).find((each) => isShown(each) && !isAbove(each));
  const section = first("#top, #verification, #runs, .run") ?? place;
  const parts = all("tbody tr[id], .turn", section).filter(isShown);
  const part = parts.find((each) => !isAbove(each.parentElement) && !isAbove(each));
  return part && part.getBoundingClientRect().top < innerHeight / 3 ? part : section;
}

// A turn or row that was picked stays the place for as long as it is in view.
function followScroll() {
  clearTimeout(scrollPause);
  if (settling !== null || scrollY === heldAt) return;
  heldAt = null;
  if (!(place.matches(".turn, tr") && isInView(place))) setPlace(placeAtTop());
}

history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  clearTimeout(scrollPause);
  scrollPause = setTimeout(followScroll, SCROLL_PAUSE_MS);
});
for (const type of ["wheel", "touchmove"]) addEventListener(type, letGo, { passive: true });

// Goes somewhere, so that the browser's Back returns to `from`.
function visit(element, from = place) {
  if (element !== from) {
    setPlace(from);
    history.pushState(null, "", addressOf(element));
  }
  goTo(element);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  const target = link && byId(link.getAttribute("href").slice(1)); // a link in an SVG has no `hash`
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  visit(target, link.closest("tr[id], .turn, .run, #verification"));
});

// The page is whole without these scripts, and they never write markup. This one names its parts.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isShown = (element) => !element.closest("[hidden]");
const shownTurns = () => all(".run:not([hidden]) .turn:not([hidden])");
const listRowOf = (run) => byId(run.id.replace("run-", "list-"));

// What a reload needs besides the address. It belongs to the tab, so a copied link is free of it.
const view = { ...history.state };

function remember(changes, address = location.href) {
  history.replaceState(Object.assign(view, changes), "", address);
}

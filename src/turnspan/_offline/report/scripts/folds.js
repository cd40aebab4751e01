// Long texts and folded sections.

document.addEventListener("click", ({ target }) => {
  if (!target.matches(".more")) return;
  const wasOpen = target.getAttribute("aria-expanded") === "true";
  target.setAttribute("aria-expanded", !wasOpen);
  if (wasOpen) target.scrollIntoView({ block: "nearest" });
});

const exactTextBox = (answer) => answer.previousElementSibling.control;

function unfold(element) {
  if (element.matches(".exact")) exactTextBox(element.parentElement).checked = true;
  element.closest(".long")?.nextElementSibling.setAttribute("aria-expanded", true);
  for (let fold = element.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
}

// Paper cannot be unfolded.
let foldedOnScreen = [];
addEventListener("beforeprint", () => {
  foldedOnScreen = all("details:not([open], #choices)");
  for (const details of foldedOnScreen) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of foldedOnScreen) details.open = false;
});

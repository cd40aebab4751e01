// Shows the controls, and returns to the view that the tab had before a reload.

form.hidden = byId("steps").hidden = false;
[text.value, choice.value, flag.value] = view.filter ?? ["", "", ""];
if (view.sort) sortList(...view.sort);
applyFilter();
if (location.hash) goToAddress();

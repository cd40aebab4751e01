// Shows the controls, and takes the view that the address holds.

form.hidden = byId("steps").hidden = false;
goToAddress();
sayWhere();

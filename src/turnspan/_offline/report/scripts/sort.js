// Sorting the list by a column, and the runs with it. A row whose value is unknown comes last either way.

const sorters = all("#runs th button");
let sortedBy = ""; // a column's key, after a minus if it descends

function sortList(order) {
  if (order === sortedBy) return;
  sortedBy = order;
  const key = order.replace(/^-/, "");
  const [sign, direction] = key === order ? [1, "ascending"] : [-1, "descending"];
  const compare = (one, other) => {
    if (one == null || other == null) return (one == null) - (other == null);
    return sign * (typeof one === "string" ? one.localeCompare(other) : one - other);
  };
  for (const row of [...rows].sort((one, other) => compare(one.order[key], other.order[key]))) {
    row.element.parentElement.append(row.element);
    for (const run of row.runs) run.parentElement.append(run);
  }
  for (const heading of all("#runs th")) heading.removeAttribute("aria-sort");
  for (const sorter of sorters) {
    delete sorter.dataset.direction;
    if (sorter.dataset.key !== key) continue;
    sorter.dataset.direction = direction;
    sorter.parentElement.setAttribute("aria-sort", direction);
  }
}

for (const sorter of sorters) {
  sorter.disabled = false;
  sorter.addEventListener("click", () => {
    const { key, first, direction } = sorter.dataset;
    const descends = direction ? direction === "ascending" : first === "descending";
    sortList(descends ? `-${key}` : key);
    setPlace(byId("runs"));
  });
}

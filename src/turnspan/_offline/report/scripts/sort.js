// Sorting the list of runs by a column. A run whose value is unknown comes last either way.

const sorters = all("#runs th button");
const sortable = all("#runs tbody tr").map((row) => ({ row, values: JSON.parse(row.dataset.order) }));

function sortList(key, direction) {
  const sign = direction === "ascending" ? 1 : -1;
  const compare = (one, other) => {
    if (one == null || other == null) return (one == null) - (other == null);
    return sign * (typeof one === "string" ? one.localeCompare(other) : one - other);
  };
  const sorted = [...sortable].sort((one, other) => compare(one.values[key], other.values[key]));
  for (const { row } of sorted) row.parentElement.append(row);
  for (const heading of all("#runs th")) heading.removeAttribute("aria-sort");
  for (const sorter of sorters) {
    delete sorter.dataset.direction;
    if (sorter.dataset.key !== key) continue;
    sorter.dataset.direction = direction;
    sorter.parentElement.setAttribute("aria-sort", direction);
  }
  remember({ sort: [key, direction] });
}

for (const sorter of sorters) {
  sorter.disabled = false;
  sorter.addEventListener("click", () => {
    const { key, first, direction } = sorter.dataset;
    sortList(key, { ascending: "descending", descending: "ascending" }[direction] ?? first);
  });
}

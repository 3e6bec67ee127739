const grid = document.getElementById("grid"), body = grid.tBodies[0], rows = [...body.rows];
const search = document.getElementById("search"), state = document.getElementById("state");
const texts = rows.map(row => [...row.cells].map(cell => `${cell.textContent} ${cell.title}`).join(" ").toLowerCase());
const worstLast = ["n/a", "exact", "preserved", "within_tolerance", "stored", "pinned", "reference", "unknown",
  "untrusted", "not_replayable", "erased", "missing", "lost", "diverged"];

function filter() {
  const wanted = search.value.trim().toLowerCase();
  rows.forEach((row, at) => {
    row.hidden = !texts[at].includes(wanted) || Boolean(state.value && !row.querySelector(`.${state.value}`));
  });
  document.getElementById("shown").textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} shown`;
}

function rank(cell) {
  if (cell.cellIndex === 0) return cell.firstChild.textContent;
  return cell.dataset.sort ? Number(cell.dataset.sort) : worstLast.indexOf(cell.querySelector(".state")?.textContent);
}

const headers = [...grid.tHead.rows[0].cells], names = new Intl.Collator(undefined, { numeric: true });
headers.forEach((header, column) => header.addEventListener("click", () => {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  headers.forEach(each => each.removeAttribute("aria-sort"));
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const ranked = rows.map(row => [rank(row.cells[column]), row]);
  ranked.sort(([a], [b]) => sign * (column ? a - b : names.compare(a, b)));
  body.append(...ranked.map(([, row]) => row));
}));

search.addEventListener("input", filter);
state.addEventListener("change", filter);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach(each => each.open = true));
document.getElementById("filters").hidden = false;
filter();

// A queue of suspects, outliers or duplicates: one key decides a row, and focuses the next.
// Decided rows stay in the list, so that no key acts on a row that was not seen.
import { chooseMove } from "./chooser.js";
import { $, $$, actions, enqueueEdit, reportEdit, sendEdit } from "./page.js";

const ROW = "#queue > article";
const getOpenRows = () => $$(`${ROW}:not(.decided)`);

function focusRow(row) {
  row?.focus({ preventScroll: true });
  row?.scrollIntoView({ block: "center" });
}

/** Return the nearest undecided row after `row`, or before it if `direction` is negative. */
function findOpenRow(row, direction) {
  const rows = $$(ROW);
  const index = rows.indexOf(row);
  const candidates = direction > 0 ? rows.slice(index + 1) : rows.slice(0, index).reverse();
  return candidates.find((candidate) => !candidate.matches(".decided"));
}

/** Send the edit of a button in a row. */
async function decideRow(button) {
  const row = button.closest(ROW);
  if (row.matches(".decided")) return;
  const body = JSON.parse(button.dataset.body);
  const edit = button.dataset.route
    ? { route: button.dataset.route }
    : await chooseMove("Move this image to…", 0, body.images, [$("figure img", row)]);
  if (!edit) return focusRow(row);
  const { route, name } = edit;
  // Marked before the request, so that a quick second key is about the next row.
  row.classList.add("decided");
  button.classList.add("chosen");
  focusRow(findOpenRow(row, 1) ?? findOpenRow(row, -1));
  const isLast = !getOpenRows().length;
  enqueueEdit(async () => {
    try {
      reportEdit(await sendEdit("POST", route, { ...body, name }, row));
    } catch (error) {
      row.classList.remove("decided");
      button.classList.remove("chosen");
      throw error;
    }
    if (route === "junk") $("#sections a[href^=junk]").hidden = false;
    if (isLast) await actions.refresh();
  });
}

addEventListener("click", ({ target }) => {
  const button = target.closest(`${ROW} button`);
  if (button) decideRow(button);
});
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("dialog")) return;
  const row = event.target.closest(ROW);
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const button = row && $$("button", row).find(({ dataset }) => dataset.key === event.key.toLowerCase());
  if (direction) focusRow(row ? findOpenRow(row, direction) : getOpenRows()[0]);
  else if (button && !event.repeat) decideRow(button);
  else return;
  event.preventDefault();
});

document.addEventListener("shown", () => focusRow(getOpenRows()[0]));
if (document.activeElement === document.body) focusRow(getOpenRows()[0]);

// Select classes in the list, to merge them or to give them a parent.
import { getClassId } from "./naming.js";
import { $, $$, actions, enqueue, reportEdit, sendEdit, showDialog } from "./page.js";

const getCheckboxes = (root) => $$(".row:not([hidden]) .select", root).filter((box) => box.checkVisibility());
const getSelected = () => $$(".row:not([hidden]) .select:checked");
let anchor;

export function updateSelection(checkboxes = [], isSelected = false) {
  for (const checkbox of checkboxes) checkbox.checked = isSelected;
  const count = getSelected().length;
  $("#selected").textContent = count ? `${count} selected` : "";
  $("[data-action=merge-selected]").disabled = count < 2;
  $("[data-action=choose-parent]").disabled = !count;
}

/** Send an edit of the `selected` classes, with the oldest revision at which any was shown. */
async function editSelected(route, body, selected) {
  const getRevision = (checkbox) => checkbox.closest(".row").dataset.revision;
  const [oldest] = selected.toSorted((first, second) => getRevision(first) - getRevision(second));
  reportEdit(await sendEdit("POST", route, body, oldest));
  updateSelection(selected, false);
  await actions.refresh();
}

/** Ask for the parent of the `selected` classes. Resolves to its name, or to null if cancelled. */
async function askParentName(selected) {
  const dialog = $("#parent");
  const names = new Set(selected.map((box) => $(".parent", box.closest(".row"))?.textContent ?? ""));
  $("h2", dialog).textContent = `Group ${selected.length > 1 ? `${selected.length} classes` : "this class"} under…`;
  $("input", dialog).value = names.size === 1 ? [...names][0] : "";
  const returnValue = showDialog(dialog);
  $("input", dialog).select();
  return (await returnValue) ? $("input", dialog).value : null;
}

Object.assign(actions, {
  async "merge-selected"() {
    const selected = getSelected();
    const [first, ...other] = selected.map(getClassId);
    if (other.length) await editSelected(`classes/${first}/merge`, { other }, selected);
  },
  async "choose-parent"() {
    const selected = getSelected();
    const name = selected.length ? await askParentName(selected) : null;
    if (name !== null) await editSelected("parents", { classes: selected.map(getClassId), name }, selected);
  },
});

/** Return the checkbox that the arrow `key` leads to from `checkbox`, if there is one. */
function findNeighbour(checkbox, key) {
  const list = checkbox.closest(".class-list");
  const columnCount = getComputedStyle(list).gridTemplateColumns.split(" ").length;
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
  const checkboxes = getCheckboxes(list);
  return checkboxes[checkboxes.indexOf(checkbox) + offset];
}

function focusCheckbox(checkbox) {
  checkbox?.focus({ preventScroll: true });
  checkbox?.closest(".row").scrollIntoView({ block: "nearest" });
}

/** Select every class of `list`, including those that are not loaded yet. */
async function selectAll(list) {
  while (list.dataset.later) await actions.more(list);
  updateSelection(getCheckboxes(list), true);
}

export function initSelection() {
  addEventListener("click", ({ target, shiftKey }) => {
    if (!target.matches(".select")) return;
    const checkboxes = getCheckboxes();
    const ends = [checkboxes.indexOf(shiftKey && checkboxes.includes(anchor) ? anchor : target), checkboxes.indexOf(target)];
    updateSelection(checkboxes.slice(Math.min(...ends), Math.max(...ends) + 1), target.checked);
    anchor = target;
  });
  // In the capture phase, before Escape has restored the field's text.
  addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("dialog[open]")) return;
    const row = target.closest(".row");
    const button = $$("#list-bar [data-key]").find(({ dataset }) => dataset.key === key.toLowerCase());
    if (target.matches(".name") && key === "Escape" && target.value === target.defaultValue) focusCheckbox($(".select", row));
    else if (target.matches("input:not(.select), select")) return;
    else if (key === "Escape") updateSelection(getSelected(), false);
    // Only within a list: after the last name field, a typed "a" and "g" would merge every class.
    else if (key === "a" && row && !event.repeat) enqueue(() => selectAll(row.parentElement));
    else if (button && !event.repeat) button.click();
    else if (!target.matches(".select")) return;
    else if (key === "Enter" && !event.repeat) $(".name", row).focus();
    else if (key.startsWith("Arrow") && !event.shiftKey) focusCheckbox(findNeighbour(target, key));
    else return;
    event.preventDefault();
  }, true);
  updateSelection();
}

// The list of classes: naming by keyboard, with more entries loaded ahead of the cursor.
// The tiny classes are a second list, so that naming never leads into them.
import { initSelection, updateSelection } from "./class_selection.js";
import { getClassId, initNameFields, isNameSubmit, updateName } from "./naming.js";
import { $, $$, actions, enqueue, reportEdit, showError } from "./page.js";
import { callApi, fetchPage, whereQuery } from "./server.js";

const BATCH_SIZE = 30;
const PREFETCH_DELAY_MS = 300;
const MAX_ROWS_PER_REQUEST = 200;
const view = $("[name=view]")?.value;
const getRows = (root) => $$(".class-list > .row:not([hidden])", root);
const getImageIds = (element) => $$("img", element).map((image) => image.dataset.image).join();
let lastNamedId;

/** Fetch the entries of `ids`. With `inline`, the thumbnails come along and need no requests. */
async function loadRows(ids, inline = false) {
  const query = ids.map((id) => `&id=${id}`).join("");
  const page = await fetchPage(`class-rows?view=${view}&inline=${inline}${query}${whereQuery}`);
  return { page, rows: new Map($$(".row", page).map((row) => [getClassId(row), row])) };
}

let batchQueue = Promise.resolve();
/** Append the next batch to `list` if `isNeeded()`. It does not wait for edits, which typing can outpace. */
function loadBatch(list, isNeeded = () => true) {
  const result = batchQueue.then(async () => {
    const ids = list.dataset.later.split(" ").filter(Boolean);
    if (!ids.length || !isNeeded()) return;
    list.append(...(await loadRows(ids.slice(0, BATCH_SIZE), true)).rows.values());
    list.dataset.later = ids.slice(BATCH_SIZE).join(" ");
    const end = list.nextElementSibling;
    end.hidden = !list.dataset.later;
    // Observing anew reports the end again if it is still near the screen.
    endObserver.unobserve(end);
    endObserver.observe(end);
  });
  batchQueue = result.catch(showError);
  return result;
}

function updateCounts(page) {
  const { content } = $("#new-counts", page);
  $("#tally").textContent = $("#tally", content).textContent;
  $("#accept span").textContent = $("#accept", content).textContent;
  $("#accept").hidden = !$("#accept", content).textContent;
  if (!$("#sections").isEqualNode($("#sections", content))) $("#sections").replaceWith($("#sections", content));
}

/** Update entries in place. Their name fields are kept, since one may have the focus. */
async function updateRows(stale) {
  for (let start = 0; !start || start < stale.length; start += MAX_ROWS_PER_REQUEST) {
    const batch = stale.slice(start, start + MAX_ROWS_PER_REQUEST);
    const { page, rows } = await loadRows(batch.map(getClassId));
    for (const selector of ["#names", "#parent-names"]) $(selector).replaceWith($(selector, page));
    updateCounts(page);
    for (const row of batch) updateRow(row, rows.get(getClassId(row)));
  }
  updateSelection();
  // The focused row comes last, so that it stays visible if both do not fit.
  $(`[data-class="${lastNamedId}"]:has(.offer)`)?.scrollIntoView({ block: "nearest" });
  $(".name:focus")?.closest(".row").scrollIntoView({ block: "nearest" });
}

function updateRow(row, fresh) {
  if (!fresh && row.contains(document.activeElement)) {
    const control = document.activeElement.matches(".select") ? ".select" : ".name";
    focusAdjacentRow(row, 1, control) || focusAdjacentRow(row, -1, control);
  }
  // Hidden, not removed: an undo brings a merged class back.
  row.hidden = !fresh;
  if (!fresh) return;
  if (updateName($(".name", row), $(".name", fresh))) row.dataset.revision = fresh.dataset.revision;
  for (const selector of [".about p", ".suggestions"]) {
    if (!$(selector, row).isEqualNode($(selector, fresh))) $(selector, row).replaceWith($(selector, fresh));
  }
  for (const selector of [".typical", ".doubtful"]) {
    if (getImageIds($(selector, row)) !== getImageIds($(selector, fresh))) $(selector, row).replaceWith($(selector, fresh));
  }
  $(".offer", row)?.remove();
  row.append(...$$(".offer", fresh));
}

function focusAdjacentRow(row, offset, control = ".name") {
  const rows = getRows(row.parentElement);
  const next = rows[rows.indexOf(row) + offset];
  if (next) focusRow(next, control);
  return Boolean(next);
}

function focusRow(row, control) {
  $(control, row).focus({ preventScroll: true });
  $(control, row).select();
  row.scrollIntoView({ block: view === "grid" ? "nearest" : "center" });
}

function isInViewport(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

Object.assign(actions, {
  refresh: () => updateRows($$(".class-list > .row")),
  /** Load the next batch of a list, which is `element` or precedes it. */
  more: (element) => loadBatch(element.closest(".more")?.previousElementSibling ?? element),
  async "accept-names"() {
    if ($("#accept").hidden) return;
    reportEdit(await callApi("POST", "catalogue/accept"));
    await actions.refresh();
    const unnamed = getRows($("#rows")).find((row) => !$(".name", row).value);
    const field = $(".name:focus");
    if (unnamed && field?.value === field?.defaultValue) focusRow(unnamed, ".name");
  },
  // Only a visible offer: that of the class just named, of the focused row, or the first.
  findMergeButton() {
    const offers = $$(".row:not([hidden]) .offer button").filter(isInViewport);
    const own = $(".row:focus-within .offer button");
    return offers.find((button) => getClassId(button) === lastNamedId) ?? own ?? offers[0];
  },
});

const endObserver = new IntersectionObserver(
  (ends) => ends.forEach(({ isIntersecting, target }) => isIntersecting && enqueue(() => actions.more(target))),
  { rootMargin: "300px" },
);

function handleKey(event) {
  const { target, key } = event;
  const isTyping = target.matches("input:not(.select)") && (target.value || !target.matches(".name"));
  if (key === "ArrowRight" && event.shiftKey && !event.repeat && !isTyping && !$("dialog[open]")) $("#accept").click();
  if (!isNameSubmit(event)) return;
  const row = target.closest(".row");
  if (focusAdjacentRow(row, event.shiftKey ? -1 : 1)) return;
  target.blur();
  if (!event.shiftKey) loadBatch(row.parentElement).then(() => focusAdjacentRow(row, 1), showError);
}

function loadAheadOfFocus({ target }) {
  const list = target.closest(".class-list");
  const isNearEnd = () => getRows(list).slice(-BATCH_SIZE / 3).includes(target.closest(".row"));
  if (list?.dataset.later && isNearEnd()) loadBatch(list, isNearEnd);
}

if ($("#rows")) {
  updateCounts(document);
  initSelection();
  initNameFields((named) => {
    lastNamedId = named.id;
    for (const row of getRows()) row.classList.toggle("last-named", getClassId(row) === named.id);
    const affectedIds = [named.id, ...named.namesakes];
    return updateRows(getRows().filter((row) => affectedIds.includes(getClassId(row)) || $(".offer", row)));
  });
  addEventListener("keydown", handleKey);
  addEventListener("focusin", loadAheadOfFocus);
  // After the first batch is drawn, which a second one would delay.
  setTimeout(() => $$(".more").forEach((end) => endObserver.observe(end)), PREFETCH_DELAY_MS);
  $("#choose").addEventListener("change", ({ currentTarget: form }) => enqueue(() => form.submit()));
  // Some browsers show the page before this runs, and somebody may be typing already.
  const unnamed = $$(".name").find((field) => !field.value);
  const isIdle = document.activeElement === document.body;
  if (isIdle && unnamed && isInViewport(unnamed)) unnamed.focus({ preventScroll: true });
}

// One class: select images, then move, split, junk or confirm them.
import { chooseClass } from "./chooser.js";
import { getClassId, initNameFields, isNameSubmit, updateName } from "./naming.js";
import { $, $$, actions, getTabState, navigateWithToast, showToast, updateTabState } from "./page.js";
import { callApi, fetchPage, whereQuery } from "./server.js";
import { editTiles, getSelectedTiles, initGrid, toExample } from "./tiles.js";

const MERGE_PROMPT = "Merge this class with… (if both have a name, the larger one's stays)";
const id = getClassId($(".name"));
const getTilesToConfirm = () =>
  (getSelectedTiles().length ? getSelectedTiles() : $$(".tile:not(.gone)")).filter(
    (tile) => !tile.matches(".confirmed"),
  );

function updateConfirmButton() {
  const count = getSelectedTiles().length;
  const confirmCount = getTilesToConfirm().length;
  const button = $("[data-action=confirm]");
  const scope = count ? `the ${confirmCount} selected` : `${confirmCount > 1 ? "all" : "the"} ${confirmCount} on this page`;
  $("span", button).textContent = confirmCount ? `Confirm ${scope}` : "Confirm";
  button.disabled = !confirmCount;
}

async function refreshHead() {
  const page = await fetchPage(location.href).catch(leaveIfMissing);
  if (!page) return;
  for (const selector of [".about p", ".suggestions", ".class-head > .strip", ".quality", ".switch", "#names", "#next"]) {
    if ($(selector, page)) $(selector)?.replaceWith($(selector, page));
  }
  const { revision } = $(".class-head", page).dataset;
  if (updateName($(".name"), $(".name", page))) $(".class-head").dataset.revision = revision;
  $(".offer")?.remove();
  $(".class-head").append(...$$(".offer", page));
  updateNextLink();
}

/** Link to the largest class not visited in this tab. Edits reorder classes, so an index would skip some. */
function updateNextLink() {
  const link = $("#next");
  if (!link) return;
  const seen = new Set([...getTabState().seen, id]);
  const others = link.dataset.others.split(" ");
  const unvisited = others.filter((other) => !seen.has(Number(other)));
  updateTabState({ seen: [...seen] });
  link.href = `class?id=${unvisited[0] ?? others[0]}${whereQuery}`;
  link.onclick = () => unvisited.length || updateTabState({ seen: [] });
  $("small", link).textContent = unvisited.length ? `${unvisited.length} to go` : "all seen";
}

function leaveIfMissing(error) {
  if (error.status !== 404) throw error;
  navigateWithToast(whereQuery ? `classes?${whereQuery.slice(1)}` : "classes");
}

const refreshMain = actions.refresh;
Object.assign(actions, {
  refresh: () => refreshMain().catch(leaveIfMissing),
  findMergeButton: () => $(".offer button"),
  onMerged: (mergedId) => (mergedId === id ? actions.refresh() : navigateWithToast(`class?id=${mergedId}${whereQuery}`)),
  async confirm() {
    const wholePage = !getSelectedTiles().length;
    await editTiles(`classes/${id}/images`, getTilesToConfirm(), "confirmed", "✓ confirmed");
    if (wholePage) await actions.refresh();
  },
  async "request-checks"(button) {
    const quality = await callApi("POST", `classes/${id}/checks`, { count: Number(button.value) });
    showToast(`Random images of this class in the queue: ${quality.pending_checks}. Answers narrow its interval.`);
    await refreshHead();
  },
  "open-division"() {
    updateTabState({ division: { classId: id, examples: getSelectedTiles().map((tile) => toExample(tile, 2)) } });
    location.assign(`divide?id=${id}`);
  },
  async "choose-merge"() {
    const second = await chooseClass(MERGE_PROMPT, id, $$(".class-head > .strip img"));
    if (second) await actions.merge($(".class-head"), { first: id, second });
  },
});

addEventListener("keydown", (event) => isNameSubmit(event) && event.target.blur());

initNameFields(refreshHead);
initGrid({ classId: id, onSelectionChange: updateConfirmButton, onEdit: refreshHead });
document.addEventListener("shown", updateNextLink);
updateNextLink();

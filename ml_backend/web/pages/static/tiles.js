// A grid of images: select some, then move, split or junk them.
// Images that leave stay in the grid, greyed, so that nothing unseen slides in before a confirm.
import { chooseMove } from "./chooser.js";
import { $, $$, actions, reportEdit, sendEdit } from "./page.js";
import { getLargeUrl } from "./preview.js";
import { fetchPage } from "./server.js";

export const getSelectedTiles = () => $$(".tile[aria-selected=true]");
export const getImageId = (tile) => Number($("img", tile).dataset.image);
/** Return `tile` as an example of part number `part` of a division. */
export const toExample = (tile, part) => ({ image: getImageId(tile), src: $("img", tile).src, part });
const options = { classId: 0, onSelectionChange() {}, onEdit() {} };
let anchor;

/** Enable selection. `overrides` replace `options`; `classId` is the class that the grid shows. */
export function initGrid(overrides) {
  Object.assign(options, overrides);
  document.addEventListener("shown", () => setSelected([], false));
  setSelected([], false);
}

export function setSelected(tiles, isSelected) {
  for (const tile of tiles) tile.ariaSelected = isSelected && !tile.matches(".gone");
  const count = getSelectedTiles().length;
  $("#selected").textContent = count ? `${count} selected` : "";
  for (const button of $$("[data-needs-selection]")) button.disabled = !count;
  options.onSelectionChange();
}

export async function editTiles(route, tiles, style, badge, name) {
  if (!tiles.length) return;
  reportEdit(await sendEdit("POST", route, { images: tiles.map(getImageId), name }, $(".grid")));
  for (const tile of tiles) markTile(tile, style, badge);
  setSelected($$(".tile"), false);
  await markRelabelledTiles();
  await options.onEdit();
}

function markTile(tile, style, badge) {
  tile.classList.add(style);
  $(".badge", tile).textContent = badge;
}

/** Grey out the inferred images that an edit relabelled, so that Confirm does not move them back. */
async function markRelabelledTiles() {
  const tiles = $$(".tile:not(.gone)");
  const page = await fetchPage(`image-classes?${tiles.map((tile) => `image=${getImageId(tile)}`).join("&")}`);
  for (const tile of tiles) {
    const element = $(`#image-${getImageId(tile)}`, page);
    if (!element) markTile(tile, "gone", "no class");
    else if (!options.classId) $(".badge", tile).textContent = element.textContent;
    else if (Number(element.dataset.class) !== options.classId) markTile(tile, "gone", `now ${element.textContent}`);
    else if (tile.matches(".confirmed") && !("confirmed" in element.dataset)) {
      tile.classList.remove("confirmed");
      $(".badge", tile).textContent = "reopened";
    }
  }
  setSelected($$(".tile.gone"), false);
}

function showEnlarged(tile) {
  $("#zoom img").src = getLargeUrl($("img", tile));
  $("#zoom p").textContent = `${tile.title} · task ${getImageId(tile)}`;
  $("#zoom").showModal();
}

Object.assign(actions, {
  zoom: (button) => showEnlarged(button.closest(".tile")),
  "find-like": () => location.assign(`search?like=${getImageId(getSelectedTiles()[0])}`),
  split: () => editTiles("classes", getSelectedTiles(), "gone", "split off"),
  junk: () => editTiles("junk", getSelectedTiles(), "gone", "junk"),
  async "choose-move"() {
    const tiles = getSelectedTiles();
    const question = `Move ${tiles.length === 1 ? "this image" : `${tiles.length} images`} to…`;
    const thumbnails = tiles.map((tile) => $("img", tile));
    const move = await chooseMove(question, options.classId, tiles.map(getImageId), thumbnails);
    if (move) await editTiles(move.route, tiles, "gone", "moved", move.name);
  },
});

addEventListener("click", ({ target, shiftKey }) => {
  if (target.closest("#zoom")) return $("#zoom").close();
  const tile = target.closest(".tile");
  const tiles = $$(".tile");
  if (!tile || target.matches(".zoom")) return;
  if (shiftKey && tiles.includes(anchor)) {
    const ends = [tiles.indexOf(anchor), tiles.indexOf(tile)];
    setSelected(tiles.slice(Math.min(...ends), Math.max(...ends) + 1), true);
  } else {
    setSelected([(anchor = tile)], tile.ariaSelected !== "true");
  }
});

addEventListener("keydown", (event) => {
  const { target, key } = event;
  if ($("#zoom[open]") && key === "Enter") return $("#zoom").close();
  if (target.matches("input") || $("dialog[open]")) return;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const tile = target.closest(".tile");
  const tiles = $$(".tile");
  const columnCount = tiles.filter((other) => other.offsetTop === tiles[0].offsetTop).length;
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
  const control = $$("[data-key]").find((element) => element.dataset.key === key.toLowerCase());
  if (offset) tiles[tile ? tiles.indexOf(tile) + offset : 0]?.focus();
  else if (key === " " && tile) tile.click();
  else if (key === "Enter" && tile) showEnlarged(tile);
  else if (key === "a" || key === "Escape") setSelected(tiles, key === "a");
  // A key that is held down must not confirm page after page.
  else if (control && !event.repeat) control.click();
  else return;
  event.preventDefault();
});

// The map's page: loads the points, shows the legend, and edits the selected images.
import { chooseMove } from "./chooser.js";
import { canvas, highlightPoints, setSelectHandler, showMap } from "./map_view.js";
import { $, $$, actions, enqueue, reportEdit, sendEdit, showError } from "./page.js";
import { callApi, fetchPage, whereQuery } from "./server.js";
import { getImageId, getSelectedTiles, initGrid } from "./tiles.js";

const grid = $(".grid");
const colorField = $("#color-by");
const BATCH_SIZE = Number(grid.dataset.batchSize);
const MAX_EDIT_SIZE = Number(grid.dataset.maxEditSize);
const formatCount = (count) => count.toLocaleString("en");
const fetchMap = (wait) => callApi("GET", `map?${colorField.value}&wait=${wait}${whereQuery}`);

let map = { images: [] };
let isRefining = false;
// The chosen image ids in the map's random order. The first `listedCount` have been given tiles.
let chosenIds = [];
let listedCount = 0;

/** Return the chosen image ids, without those whose tile was deselected. */
const getSelectedIds = () => [...getSelectedTiles().map(getImageId), ...chosenIds.slice(listedCount)];

/** Load the current labels. With `keepsLayout`, images stay where the user last saw them. */
async function loadMap(keepsLayout) {
  const nextMap = await fetchMap(false);
  if (keepsLayout) copyLayout(map, nextMap);
  map = nextMap;
  showMap(map);
  renderLegend();
  // A selection keeps the revision at which it was made, so that a conflicting edit is detected.
  if (!chosenIds.length) grid.dataset.revision = map.revision;
  updateSelection();
  updateStatus();
}

function updateStatus() {
  const sample = map.images.length < map.total ? ` sampled from ${formatCount(map.total)}` : "";
  const status = `${formatCount(map.images.length)} ${map.images.length === 1 ? "image" : "images"}${sample}`;
  $("#map-status").textContent = isRefining ? `${status} · refining the layout…` : status;
}

/** Give `target` the positions of `source`, if `source` has all of its images. */
function copyLayout(source, target) {
  const indexById = new Map(source.images.map((id, index) => [id, index]));
  const indices = target.images.map((id) => indexById.get(id));
  if (indices.includes(undefined)) return;
  const { x, y } = target;
  target.x = indices.map((index) => source.x[index]);
  target.y = indices.map((index) => source.y[index]);
  // Each label follows the point of its group that was nearest to it.
  const nearest = target.groups.map(() => ({ distance: Infinity }));
  target.group.forEach((groupIndex, index) => {
    const distance = Math.hypot(x[index] - target.groups[groupIndex].x, y[index] - target.groups[groupIndex].y);
    if (distance < nearest[groupIndex].distance) nearest[groupIndex] = { distance, x: target.x[index], y: target.y[index] };
  });
  nearest.forEach(({ x, y }, index) => Object.assign(target.groups[index], { x, y }));
}

async function refineLayout() {
  isRefining = true;
  updateStatus();
  await fetchMap(true).catch(showError);
  isRefining = false;
  await enqueue(() => loadMap(false));
}

async function loadColumns() {
  const options = $$("option", await fetchPage("map-columns"));
  colorField.append(...options.map(({ text, value }) => new Option(text, value)));
}

function renderLegend() {
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const buttons = map.groups.flatMap(({ label, color, size }, index) => {
    if (!size) return [];
    const button = createElement("button", { value: index, title: label, tabIndex: -1 });
    button.style.setProperty("--swatch", color);
    button.append(createElement("span", { textContent: label }), createElement("small", { textContent: formatCount(size) }));
    return button;
  });
  if (buttons.length) buttons[0].tabIndex = 0;
  $("#legend").replaceChildren(...buttons);
}

const findGroupPoints = (button) => [...map.group.keys()].filter((index) => map.group[index] === Number(button.value));

function highlightImages(ids) {
  const idSet = new Set(ids);
  highlightPoints(idSet.size ? Uint8Array.from(map.images, (id) => idSet.has(id)) : null);
}

function updateSelection() {
  const ids = getSelectedIds();
  $("#selected").textContent = ids.length ? `${formatCount(ids.length)} selected` : "";
  for (const button of $$("[data-needs-selection]")) button.disabled = !ids.length;
  $("[data-action=find-like]").disabled = !getSelectedTiles().length;
  $("#legend").hidden = chosenIds.length > 0;
  $("#selection").hidden = !chosenIds.length;
  const unlistedCount = chosenIds.length - listedCount;
  $("#selection .note").textContent = unlistedCount ? `Edits also apply to the ${formatCount(unlistedCount)} not shown` : "";
  $("[data-action=show-more]").hidden = !unlistedCount;
  highlightImages(ids);
}

/** Choose the images `ids`, and show tiles for the first of them. */
async function chooseImages(ids) {
  // The focus would be lost with the legend's button or the tile that has it.
  if (document.activeElement.closest("aside")) canvas.focus();
  chosenIds = ids;
  listedCount = 0;
  grid.replaceChildren();
  grid.dataset.revision = map.revision;
  updateSelection();
  await showMoreTiles();
}

async function showMoreTiles() {
  const ids = chosenIds.slice(listedCount, listedCount + BATCH_SIZE);
  if (!ids.length) return;
  const tiles = $$(".tile", await fetchPage(`map-tiles?${ids.map((id) => `image=${id}`).join("&")}`));
  for (const tile of tiles) tile.ariaSelected = true;
  grid.append(...tiles);
  listedCount += ids.length;
  updateSelection();
}

function selectPoints(indices, isAdditive) {
  const ids = Array.from(indices, (index) => map.images[index]);
  enqueue(() => chooseImages(isAdditive ? [...new Set([...ids, ...getSelectedIds()])] : ids));
}

/** Return the selected ids, or throw if one edit cannot take that many. */
function getEditableIds() {
  const ids = getSelectedIds();
  if (ids.length <= MAX_EDIT_SIZE) return ids;
  throw new Error(`An edit takes up to ${formatCount(MAX_EDIT_SIZE)} images. Select fewer, or merge whole classes on their pages.`);
}

async function editImages(route, ids = getEditableIds(), name) {
  if (!ids.length) return;
  reportEdit(await sendEdit("POST", route, { images: ids, name }, grid));
  await actions.refresh();
}

Object.assign(actions, {
  async refresh() {
    await chooseImages([]);
    await loadMap(true);
  },
  "show-more": showMoreTiles,
  split: () => editImages("classes"),
  junk: () => editImages("junk"),
  async "choose-move"() {
    const ids = getEditableIds();
    const question = `Move ${ids.length === 1 ? "this image" : `${formatCount(ids.length)} images`} to…`;
    const move = await chooseMove(question, 0, ids, getSelectedTiles().map((tile) => $("img", tile)));
    if (move) await editImages(move.route, ids, move.name);
  },
});

const legend = $("#legend");
legend.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button) selectPoints(findGroupPoints(button), false);
});
for (const type of ["pointerover", "focusin"]) {
  legend.addEventListener(type, ({ target }) => {
    const button = target.closest("button");
    if (button) highlightImages(findGroupPoints(button).map((index) => map.images[index]));
  });
}
for (const type of ["pointerleave", "focusout"]) legend.addEventListener(type, () => highlightImages(getSelectedIds()));
legend.addEventListener("keydown", (event) => {
  const sibling = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[event.key];
  if (sibling) event.target[sibling]?.focus();
});

const clearSelection = () => enqueue(() => chooseImages([]));
$("#clear").addEventListener("click", clearSelection);
addEventListener("keydown", ({ key }) => key === "Escape" && !$("dialog[open]") && clearSelection());
colorField.addEventListener("keydown", (event) => event.stopPropagation());
colorField.addEventListener("change", () => enqueue(() => loadMap(true)));

setSelectHandler(selectPoints);
initGrid({ onSelectionChange: updateSelection });
canvas.focus({ focusVisible: false });
enqueue(async () => {
  await loadMap(false);
  if (!map.final) refineLayout();
  loadColumns().catch(showError);
});

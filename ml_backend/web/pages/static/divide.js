// Divide a class: put example images in parts. The tab keeps them while the admin changes views.
import { $, $$, actions, getTabState, navigateWithToast, reportEdit, sendEdit, updateTabState } from "./page.js";
import { getImageId, getSelectedTiles, initGrid, setSelected, toExample } from "./tiles.js";

const classId = Number($("#division").dataset.class);
const getExamples = () => (getTabState().division?.classId === classId ? getTabState().division.examples : []);
const getPartImages = (part) => getExamples().filter((example) => example.part === part).map(({ image }) => image);
const getNewParts = () => $$(".part").map((_, index) => getPartImages(index + 1)).slice(1).filter((part) => part.length);

/** Replace the examples with the image ids `images` by `added`. */
function replaceExamples(images, added) {
  const kept = getExamples().filter(({ image }) => !images.includes(image));
  updateTabState({ division: { classId, examples: [...kept, ...added] } });
  renderExamples();
}

/** Make `tiles` examples of part number `part`, or of none if that is 0. */
function assignTiles(tiles, part) {
  replaceExamples(tiles.map(getImageId), part ? tiles.map((tile) => toExample(tile, part)) : []);
  setSelected(tiles, false);
}

function createExampleButton({ image, src }) {
  const button = Object.assign(document.createElement("button"), { className: "link", value: image });
  button.dataset.action = "remove-example";
  button.title = button.ariaLabel = `Remove image ${image}`;
  button.append(Object.assign(new Image(), { src, alt: "" }));
  return button;
}

function renderExamples() {
  const examples = getExamples();
  const lastPart = Math.max(1, ...examples.map(({ part }) => part));
  for (const section of $$(".part")) {
    const number = Number(section.dataset.part);
    section.hidden = number > lastPart + 1;
    $(".strip", section).replaceChildren(...examples.filter(({ part }) => part === number).map(createExampleButton));
  }
  for (const tile of $$(".tile")) {
    const example = examples.find(({ image }) => image === getImageId(tile));
    tile.classList.toggle("confirmed", Boolean(example));
    $(".badge", tile).textContent = example ? `part ${example.part}` : "";
  }
  $("[data-action=divide]").disabled = !getNewParts().length;
}

Object.assign(actions, {
  assign: (button) => assignTiles(getSelectedTiles(), Number(button.value)),
  "remove-example": (button) => replaceExamples([Number(button.value)], []),
  "select-subgroup"(button) {
    const subgroup = button.closest(".subgroup") ?? document.activeElement.closest(".subgroup") ?? $(".subgroup");
    setSelected($$(".tile", subgroup), true);
  },
  "take-subgroups"() {
    updateTabState({ division: null });
    $$(".subgroup").forEach((subgroup, index) => assignTiles($$(".tile", subgroup), index + 1));
  },
  async divide(button) {
    if (!getNewParts().length) return;
    const body = { parts: getNewParts(), remaining: getPartImages(1) };
    const edit = await sendEdit("POST", `classes/${classId}/divide`, body, button);
    updateTabState({ division: null });
    reportEdit(edit);
    navigateWithToast(`class?id=${edit.class_ids[0]}&order=typical`);
  },
});

initGrid({ classId });
document.addEventListener("shown", renderExamples);
renderExamples();

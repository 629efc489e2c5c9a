// The dialog for choosing a class.
import { $, $$, showDialog, showError } from "./page.js";
import { fetchPage } from "./server.js";

const dialog = $("#chooser");
const field = $("input", dialog);
const MAX_COMPARED_IMAGES = 60;
let query;
let pendingLoad;

function loadChoices() {
  const text = field.value;
  pendingLoad = fetchPage(`class-choices?${query}&q=${encodeURIComponent(text)}`).then(
    (page) => text === field.value && $("#choices").replaceChildren(...page.body.children),
    (error) => {
      dialog.close();
      showError(error);
    },
  );
}

/** Open the dialog, ranked by similarity to `images`. Resolves to a class id, "new" or "". */
function showChoices(question, excludedId, images, thumbnails) {
  const compared = images.slice(0, MAX_COMPARED_IMAGES).map((image) => `&image=${image}`);
  query = `besides=${excludedId}${compared.join("")}`;
  $("#question").textContent = question;
  $("#subjects").replaceChildren(...thumbnails.slice(0, 6).map((thumbnail) => thumbnail.cloneNode()));
  $("#choices").replaceChildren();
  field.value = "";
  loadChoices();
  return showDialog(dialog);
}

/** Ask for a class other than `excludedId`. Resolves to its id, or to 0. */
export async function chooseClass(question, excludedId, thumbnails) {
  return Number(await showChoices(question, excludedId, [], thumbnails));
}

/** Ask where to move `images`. Resolves to the edit's `route` and a new class's `name`, or to null. */
export async function chooseMove(question, excludedId, images, thumbnails) {
  const choice = await showChoices(question, excludedId, images, thumbnails);
  if (choice === "new") return { route: "classes", name: field.value };
  return choice ? { route: `classes/${choice}/images` } : null;
}

field.addEventListener("input", loadChoices);
field.addEventListener("keydown", async (event) => {
  if (event.key === "Escape") return dialog.close();
  const offset = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
  if (offset === undefined || event.isComposing) return;
  event.preventDefault();
  // Enter may arrive before the results for the typed text.
  await pendingLoad;
  const current = $(".choice.current");
  const next = $$(".choice")[$$(".choice").indexOf(current) + offset];
  if (!next) return;
  if (!offset) return dialog.close(next.value);
  current.classList.remove("current");
  next.classList.add("current");
  next.scrollIntoView({ block: "nearest" });
});
dialog.addEventListener("click", ({ target }) => {
  if (target.closest(".choice")) dialog.close(target.closest(".choice").value);
});

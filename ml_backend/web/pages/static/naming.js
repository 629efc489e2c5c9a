// Name fields. A name is saved on leaving its field; Escape restores the old one.
import { $, actions, enqueueEdit, reportEdit, sendEdit } from "./page.js";

export const getClassId = (element) => Number(element.closest("[data-class]").dataset.class);

/** Show the field's text in its label, which may wrap after an underscore. */
function updateNameLabel(field) {
  const nodes = field.value.split(/(?<=_)/).flatMap((part) => [part, document.createElement("wbr")]);
  field.previousElementSibling.replaceChildren(...nodes);
}

/** Copy the name from `fresh` into `field`, unless it has unsaved text. Returns whether it did. */
export function updateName(field, fresh) {
  if (field.value !== field.defaultValue) return false;
  if (field.value !== fresh.defaultValue) field.value = field.defaultValue = fresh.defaultValue;
  updateNameLabel(field);
  return true;
}

/** Save names when their fields lose the focus, and call `onNamed` with the updated class. */
export function initNameFields(onNamed) {
  addEventListener("focusout", ({ target: field }) => {
    // Switching to another window is not leaving the field.
    if (!field.matches?.(".name") || !document.hasFocus()) return;
    const name = field.value;
    const before = field.defaultValue;
    updateNameLabel(field);
    if (name === before) return;
    field.defaultValue = name;
    enqueueEdit(async () => {
      const route = `classes/${getClassId(field)}`;
      const named = await sendEdit("PATCH", route, { name }, field).catch((error) => {
        // The page now has the name that somebody else gave.
        if (error.changed_by) throw error;
        // The text stays in the field, marked, and is sent again when the field is next left.
        field.defaultValue = before;
        field.value = name;
        field.ariaInvalid = true;
        throw error;
      });
      field.ariaInvalid = null;
      const summary = named.name ? `Named “${named.name}”` : "Took the name away";
      if (named.edit) reportEdit({ id: named.edit, summary });
      await onNamed(named);
    });
  });
  addEventListener("keydown", (event) => {
    const field = event.target.matches(".name") ? event.target : null;
    if (field && event.key === "Escape") field.value = field.defaultValue;
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) {
      // After a save that is under way, which may be what brings the offer.
      if (field && field.value !== field.defaultValue) field.blur();
      enqueueEdit(() => {
        const button = actions.findMergeButton();
        return button && actions.merge(button);
      });
    }
  });
  addEventListener("beforeunload", (event) => {
    const field = $(".name:focus");
    if ($(".name[aria-invalid]") || (field && field.value !== field.defaultValue)) {
      event.preventDefault();
    }
  });
}

/** Whether this is a plain Enter in a name field, and not one that ends an input method's word. */
export const isNameSubmit = (event) =>
  event.key === "Enter" &&
  event.target.matches(".name") &&
  !(event.ctrlKey || event.metaKey || event.isComposing);

/** Enter a suggested name into its field and press Enter, so that it is saved like a typed one. */
function acceptSuggestion(button) {
  const field = button.closest(".about").querySelector(".name");
  field.focus();
  field.value = button.value;
  field.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
}

addEventListener("click", ({ target }) => {
  const button = target.closest(".suggestions button");
  if (button) acceptSuggestion(button);
});
addEventListener("keydown", (event) => {
  const { target: field, key } = event;
  // A key that is held down must not name class after class.
  if (key !== "ArrowRight" || event.repeat || !field.matches(".name") || field.value) return;
  if (event.ctrlKey || event.metaKey || event.altKey || event.shiftKey) return;
  const first = field.closest(".about").querySelector(".suggestions button");
  if (!first) return;
  event.preventDefault();
  acceptSuggestion(first);
});

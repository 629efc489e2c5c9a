// The overview's controls for the options `pages` and `target`. A change is saved at once.
import { actions, showToast } from "./page.js";
import { callApi } from "./server.js";

async function changeOptions(changes, message) {
  try {
    await callApi("PATCH", "options", changes);
    showToast(message);
  } finally {
    await actions.refresh();
  }
}

Object.assign(actions, {
  "set-pages"({ elements: { pages } }) {
    const formats = pages.value === "mixed" ? "pairs, lineups and sheets" : "pairs";
    return changeOptions({ pages: pages.value }, `New questions come as ${formats}`);
  },
  "set-target"({ elements: { percent } }) {
    if (!percent.value) return changeOptions({ target: null }, "Removed the target");
    const target = Number((percent.valueAsNumber / 100).toFixed(6));
    return changeOptions({ target }, `Set the target to ${percent.valueAsNumber}%`);
  },
});

addEventListener("change", ({ target }) => target.name === "pages" && target.form.requestSubmit());

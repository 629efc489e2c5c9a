// Shared by every page: the action queue, toasts, undo and polling.
import "./preview.js";
import { callApi, fetchPage, sendJson } from "./server.js";

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

const TOAST_TIMEOUT_MS = 8000;
const POLL_INTERVAL_MS = 3000;
const MAX_OWN_EDITS = 1000;
const STORAGE_KEY = `bfal ${location.pathname.replace(/[^/]*$/, "")}`;

/** Return what this tab has stored about the project: its edit ids and the visited class ids. */
export const getTabState = () => ({ edits: [], seen: [], ...JSON.parse(sessionStorage.getItem(STORAGE_KEY)) });
export const updateTabState = (changes) =>
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ ...getTabState(), ...changes }));

let toastTimer;
let lastToast;
/** Show a message. With `edit`, it has an Undo button, and stays if the edit changed other labels. */
export function showToast(text, { isError = false, edit = null } = {}) {
  lastToast = [text, { edit }];
  const toast = $("#toast");
  $("span", toast).textContent = text.replace(/^(?!bfal)./, (first) => first.toUpperCase());
  $("[data-action=undo]", toast).hidden = !edit;
  Object.assign($("[data-action=keep-labels]", toast), { hidden: !edit?.relabelled, value: edit?.id });
  toast.classList.toggle("failed", isError);
  toast.hidden = false;
  clearTimeout(toastTimer);
  if (edit?.relabelled) return;
  toastTimer = setTimeout(() => (toast.hidden = true), (isError ? 2 : 1) * TOAST_TIMEOUT_MS);
}

export const showError = (error) => showToast(error.message, { isError: true });

/** Show an edit's summary, and record it for Ctrl+Z, which undoes only this tab's edits. */
export function reportEdit(edit) {
  updateTabState({ edits: [...getTabState().edits, edit.id] });
  showToast(edit.summary, { edit });
  $(".top a[href=history]").hidden = false;
}

/** Send an edit with the revision of `element`. The server refuses it after a conflicting edit. */
export async function sendEdit(method, route, body, element) {
  const revision = Number(element.closest("[data-revision]").dataset.revision);
  const ownEdits = getTabState().edits.slice(-MAX_OWN_EDITS);
  try {
    return await callApi(method, route, { ...body, revision, own_edits: ownEdits });
  } catch (error) {
    if (error.changed_by) await actions.refresh();
    throw error;
  }
}

/** Open `url`, and show the current toast again there. */
export function navigateWithToast(url) {
  updateTabState({ toast: lastToast });
  location.assign(url);
}

let queue = Promise.resolve();
let pendingCount = 0;
document.body.ariaBusy = false;
/** Run `task` after all earlier ones, so that edits from quick key presses stay in order. */
export function enqueue(task) {
  pendingCount += 1;
  document.body.ariaBusy = true;
  queue = queue
    .then(task)
    .catch(showError)
    .finally(() => {
      pendingCount -= 1;
      document.body.ariaBusy = pendingCount > 0;
    });
  return queue;
}

let unsentEditCount = 0;
/** Enqueue a `task` that sends an edit. Until it starts, leaving the page would lose that edit. */
export function enqueueEdit(task) {
  unsentEditCount += 1;
  return enqueue(() => {
    unsentEditCount -= 1;
    return task();
  });
}

// Links wait for unsent edits. For any other way to leave, the browser asks.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([target], [download])");
  if (!link || !unsentEditCount || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  showToast("Saving your edits…");
  enqueue(() => location.assign(link.href));
});
addEventListener("beforeunload", (event) => unsentEditCount && event.preventDefault());

function replaceMain(page) {
  $("main").replaceWith($("main", page));
  $$(".top nav a", page).forEach(({ hidden }, index) => ($$(".top nav a")[index].hidden = hidden));
  localizeTimes();
  document.dispatchEvent(new Event("shown"));
}

function localizeTimes() {
  for (const time of $$("time")) {
    const style = { dateStyle: "medium", timeStyle: "short" };
    time.textContent = new Date(time.dateTime).toLocaleString([], style);
  }
}

/** Open the modal `dialog`. Resolves to the value that it closes with, which is "" if cancelled. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** Ask whether to undo the dependent edits too, and resolve to the answer. */
async function confirmDependents(dependents) {
  const dialog = $("#dependents");
  const createItem = ({ summary }) => Object.assign(document.createElement("li"), { textContent: summary });
  $("ul", dialog).replaceChildren(...dependents.map(createItem));
  $("[value=all]", dialog).textContent = dependents.length > 1 ? "Undo all of them" : "Undo both";
  return (await showDialog(dialog)) === "all";
}

/** Undo an edit and, if the user agrees, its dependents. Resolves to the edits that were undone. */
async function undoEdit(id) {
  try {
    return [await callApi("POST", `edits/${id}/undo`)];
  } catch (error) {
    if (!error.dependents) throw error;
    if (!(await confirmDependents(error.dependents))) return [];
    return [await callApi("POST", `edits/${id}/undo?with_dependents=true`), ...error.dependents];
  }
}

/** The handlers that `data-action` attributes name. A page adds its own, and may replace `refresh`. */
export const actions = {
  async refresh() {
    replaceMain(await fetchPage(location.href));
  },
  async undo(button) {
    const id = Number(button?.value) || getTabState().edits.at(-1);
    if (!id) return showToast("Nothing to undo from this tab. Earlier edits are under History.");
    const undone = await undoEdit(id);
    if (!undone.length) return;
    const undoneIds = undone.map((edit) => edit.id);
    updateTabState({ edits: getTabState().edits.filter((own) => !undoneIds.includes(own)) });
    const count = undone[0].relabelled;
    const effect = count ? `. The undo relabelled ${count.toLocaleString("en")} image${count > 1 ? "s" : ""}.` : "";
    showToast(`Undone: ${undone.map(({ summary }) => summary).join("; ")}${effect}`);
    await actions.refresh();
  },
  async "keep-labels"(button) {
    reportEdit(await callApi("POST", `edits/${button.value}/keep-labels`));
    await actions.refresh();
  },
  async merge(control, { first, second } = control.dataset) {
    const edit = await sendEdit("POST", `classes/${first}/merge`, { other: Number(second) }, control);
    reportEdit(edit);
    await actions.onMerged(edit.class_id);
  },
  onMerged: () => actions.refresh(),
  async "set-aside"(button) {
    reportEdit(await callApi("POST", `annotators/${button.value}/set-aside`));
    await actions.refresh();
  },
  async audit(form) {
    if (form.dataset.ask && !confirm(form.dataset.ask)) return;
    await callApi("POST", "audit", { size: form.elements.size.valueAsNumber });
    await actions.refresh();
  },
  async "sign-out"() {
    await sendJson("DELETE", `${document.body.dataset.root}session`);
    location.reload();
  },
};

/** Enqueue the action of `element`, unless it is pending already. */
async function dispatchAction(element) {
  if (element.dataset.pending) return;
  element.dataset.pending = true;
  await enqueueEdit(() => actions[element.dataset.action](element));
  delete element.dataset.pending;
}

// After a click on a button, the page may scroll or change. The rest of a double click is dropped,
// because it would reach whichever control is under the pointer by then.
let isButtonClick = false;
// Its `mousedown` would also move the focus, and with it the target of the next key.
addEventListener("mousedown", (event) => event.detail > 1 && isButtonClick && event.preventDefault(), true);
addEventListener("click", (event) => {
  if (event.detail === 1) isButtonClick = Boolean(event.target.closest("button"));
  if (event.detail > 1 && isButtonClick) {
    event.preventDefault();
    event.stopImmediatePropagation();
  }
}, true);
addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-action]");
  if (button) dispatchAction(button);
});
addEventListener("submit", (event) => {
  if (!event.target.dataset.action) return;
  event.preventDefault();
  dispatchAction(event.target);
});
addEventListener("keydown", (event) => {
  const { target, key } = event;
  const isTyping = target.matches("input:not([type=checkbox])") && target.value !== target.defaultValue;
  const isUndo = (event.ctrlKey || event.metaKey) && !event.shiftKey && key === "z";
  if (isUndo && !isTyping && !$("dialog[open]") && document.body.dataset.project) {
    event.preventDefault();
    if (!event.repeat) enqueueEdit(() => actions.undo());
  }
});
// The back button can restore a cached page that predates an edit.
addEventListener("pageshow", ({ persisted }) => persisted && enqueue(() => actions.refresh()));

/** Reload `main[data-live]` periodically while the user is idle. */
async function pollPage(hasFailed = false) {
  const startTime = Date.now();
  const isIdle = () => !pendingCount && getSelection().isCollapsed && !$("input:focus, main :active");
  if ($("main[data-live]") && !document.hidden && isIdle()) {
    try {
      const page = await fetchPage(location.href);
      if (isIdle()) replaceMain(page);
      if (hasFailed) $("#toast").hidden = true;
      hasFailed = false;
    } catch (error) {
      hasFailed = true;
      showToast(`This page is out of date. ${error.message}`, { isError: true });
    }
  }
  // Slow pages are polled less often, so that they take at most a tenth of the server's time.
  setTimeout(pollPage, Math.max(POLL_INTERVAL_MS, 10 * (Date.now() - startTime)), hasFailed);
}

if (location.hash.startsWith("#token=")) {
  history.replaceState(null, "", location.pathname + location.search);
}
if (getTabState().toast) showToast(...getTabState().toast);
updateTabState({ toast: null });
localizeTimes();
setTimeout(pollPage, POLL_INTERVAL_MS);

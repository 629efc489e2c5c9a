// These scripts are concatenated and injected into the local Label Studio's pages. `DM` and `Htx`
// are the global stores of its data manager and its editor.
const POLL_INTERVAL_MS = 1500;
const NOTICE_TIMEOUT_MS = 10_000;
const NOTICE_STORAGE_KEY = "bfal:note";
const query = (selector) => document.querySelector(selector);
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const getPage = () => query(".bfal");
const isAnswered = () => Boolean(getPage() && Htx.annotationStore.selected?.pk);
const isPairProject = () =>
  /^\/projects\/\d+\/data/.test(location.pathname) &&
  window.DM?.project?.label_config?.includes('className="bfal"');
const supportsTiles = (template) => Boolean(template?.includes("bfal-tile"));
const getTaskNoun = () => (supportsTiles(DM.project.label_config) ? "question" : "pair");
let backendState = {}; // what `bfal up` last published about this project

/** Resolve to true once `predicate` holds, or to false after `timeout` milliseconds. */
async function waitUntil(predicate, timeout) {
  const deadline = Date.now() + timeout;
  while (!predicate()) {
    if (Date.now() > deadline) return false;
    await sleep(20);
  }
  return true;
}

function cancelEvent(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Show the banner of `topic`, with `buttons` as {label: handler}. A falsy `text` removes it. */
function showBanner(topic, text, buttons = {}) {
  const current = query(`.bfal-line[data-topic=${topic}]`);
  if (current?.firstChild.textContent === text) return;
  current?.remove();
  if (!text) return;
  const controls = Object.entries(buttons).map(([label, onclick]) =>
    createElement("button", { onclick }, label),
  );
  const banner = createElement("p", { className: "bfal-line", role: "status" }, text, ...controls);
  banner.dataset.topic = topic;
  if (!query("#bfal-lines")) document.body.append(createElement("div", { id: "bfal-lines" }));
  query("#bfal-lines").append(banner);
}

let noticeTimer;
/** Show a banner that disappears after NOTICE_TIMEOUT_MS. */
function showNotice(text, buttons) {
  showBanner("note", text, buttons);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => showBanner("note", null), NOTICE_TIMEOUT_MS);
}

/** Reload at the next task and show `notice` there. The promise never settles. */
function reloadWithNextTask(notice = "") {
  sessionStorage.setItem(NOTICE_STORAGE_KEY, notice);
  location.assign(`/projects/${DM.project.id}/data/?labeling=1`);
  return new Promise(() => {});
}

addEventListener("DOMContentLoaded", () => {
  showNotice(sessionStorage.getItem(NOTICE_STORAGE_KEY));
  sessionStorage.removeItem(NOTICE_STORAGE_KEY);
});

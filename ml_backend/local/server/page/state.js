// Polls bfal's state, shows it, and leaves a task that was withdrawn or a queue that has refilled.
const EMPTY_QUEUE = ".lsf-sub__result";
const WITHDRAWAL_CHECK_MS = 10_000;
let lastCheck = { page: null, time: 0 };
const loadNextTask = () => DM.LSF.loadTask();

/** Return the link that signs in to the review pages. Only the owner's state has the token. */
function getReviewUrl() {
  const { review_port: port, review_token: token } = backendState;
  if (!token) return null;
  const fragment = `#token=${encodeURIComponent(token)}`;
  return `${location.protocol}//${location.hostname}:${port}/projects/${DM.project.id}/${fragment}`;
}

/** Replace Label Studio's "No More Tasks Left in Queue" by the reason and the next step. */
function showEmptyQueue() {
  const serializedState = JSON.stringify(backendState);
  if (!query(EMPTY_QUEUE) || query("#bfal-end")?.dataset.state === serializedState) return;
  query("#bfal-end")?.remove();
  const noun = getTaskNoun();
  const isLockedByOthers = backendState.state === "answering";
  const prefix = isLockedByOthers ? `The waiting ${noun}s are open on other screens. ` : "";
  const link = { href: getReviewUrl(), target: "_blank", rel: "noopener" };
  const section = createElement(
    "section",
    { id: "bfal-end", role: "status" },
    createElement("h1", {}, (!isLockedByOthers && backendState.headline) || `No ${noun} for you just now`),
    createElement("p", {}, prefix + (backendState.next_step ?? "")),
    createElement("p", {}, `This page goes on by itself when there is a ${noun} for you.`),
    link.href ? createElement("a", link, "Open the review page") : "",
  );
  section.dataset.state = serializedState;
  query(EMPTY_QUEUE).before(section);
}

async function isTaskAvailable() {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: "{}" };
  const response = await fetch(`/api/dm/actions?id=next_task&project=${DM.project.id}`, request);
  return response.ok;
}

/** Check the open task if an image failed to load, and otherwise every WITHDRAWAL_CHECK_MS. */
async function isTaskClosed() {
  const page = getPage();
  if (page !== lastCheck.page) lastCheck = { page, time: Date.now() };
  const isDue = hasImageError() || Date.now() - lastCheck.time > WITHDRAWAL_CHECK_MS;
  if (!page || isAnswered() || !isDue) return false;
  lastCheck.time = Date.now();
  const response = await fetch(`/api/tasks/${Htx.task.id}/`);
  const isClosed = response.status === 404 || (await response.json()).is_labeled;
  return isClosed && page === getPage() && !isAnswered() && !Htx.isSubmitting;
}

async function pollState() {
  const state = await (await fetch("/api/bfal/state")).json();
  backendState = state.pair_project === DM.project.id ? state : {};
  const noun = getTaskNoun();
  const isStream = DM.SDK.mode === "labelstream";
  if (query(EMPTY_QUEUE)) {
    showEmptyQueue();
    if ((await isTaskAvailable()) && query(EMPTY_QUEUE)) await loadNextTask();
  }
  if (isStream && (await isTaskClosed())) {
    await reloadWithNextTask(`The ${noun} that was here was withdrawn, or answered in another tab.`);
  }
  showBanner("image", hasImageError() && `An image did not load, so this ${noun} cannot be answered.`, {
    "Try again": () => location.reload(),
    "Skip it": () => (isAnswered() ? loadNextTask() : Htx.skipTask()),
  });
  // On the last answered task, Label Studio disables its Next button.
  const isLastAnswer = isStream && isAnswered() && !Htx.canGoNextTask && !Htx.isLoading && !isSubmitting();
  showBanner("last", isLastAnswer && "This is your last answer.", {
    [`Go on to new ${noun}s`]: () => saveAndNavigate(loadNextTask),
  });
  const reviewButton = { "Open the review page": () => open(getReviewUrl(), "_blank", "noopener") };
  const advice = getPage() && backendState.state === "enough" && `${backendState.headline}.`;
  showBanner("advice", advice, getReviewUrl() ? reviewButton : {});
}

new MutationObserver(() => {
  if (!query(EMPTY_QUEUE)) return query("#bfal-end")?.remove();
  if (isPairProject()) showEmptyQueue();
}).observe(document, { childList: true, subtree: true });

(async () => {
  while (true) {
    if (isPairProject() && !document.hidden) await pollState().catch(console.warn);
    else for (const topic of ["image", "last", "advice"]) showBanner(topic, null);
    await sleep(POLL_INTERVAL_MS);
  }
})();

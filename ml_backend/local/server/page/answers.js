// Submits an answer on one key or click, and never before the page's large images have loaded.
const OPTION_BY_KEY = { Y: "Yes", N: "No", U: "Not sure" };
const SUBMIT_TIMEOUT_MS = 5000; // equal to the editor's own timeout
const SAVE_TIMEOUT_MS = 60_000;
const SUBMIT_BUTTON = ".lsf-bottombar button[name=submit]";
const BACK_BUTTON = "[data-testid=prev-task]";
const NEXT_BUTTON = "[data-testid=next-task]";
const LARGE_IMAGE = ".bfal .lsf-image:not(.bfal-examples *)";
let submittingPage = null;

const isSubmitting = () => submittingPage === getPage();
const hasImageError = () => Boolean(query(`${LARGE_IMAGE} > [class^=error--]`));
const isSheet = () => Boolean(query(".bfal-invert"));
const hasMarks = () => Boolean(query('.bfal-marks :checked:not([name$="?"])'));
const hasUnsavedChanges = () => {
  const annotation = Htx.annotationStore.selected;
  return Boolean(annotation?.history.canUndo || annotation?.draftId);
};

/** A lineup or a sheet has one large image. Its tiles are embedded in the task. */
function areImagesLoaded() {
  const images = [...document.querySelectorAll(`${LARGE_IMAGE} > img`)];
  const loadedCount = images.filter((image) => image.naturalWidth).length;
  return !hasImageError() && loadedCount === (query(".bfal-tile") ? 1 : 2);
}

/** Return the name of the option for a key event. A lineup has "3", and "3?" with Shift. */
function getOptionName(event) {
  const digit = /^(?:Digit|Numpad)([1-6])$/.exec(event.code)?.[1];
  if (digit) return digit + (event.shiftKey ? "?" : "");
  return OPTION_BY_KEY[String.fromCharCode(event.keyCode)];
}

/** Select the radio `input`, if one is given, and press Submit or Update once it is enabled. */
async function submitAnswer(input) {
  if (isAnswered() && !hasUnsavedChanges() && (!input || input.checked)) {
    return showNotice("That answer is already saved.");
  }
  const page = (submittingPage = getPage());
  // After the editor's pending timers: the one that follows an image's load discards a change.
  await sleep(0);
  if (page === getPage() && input && !input.checked) input.click();
  await sleep(0);
  const isReady = () => query(`${SUBMIT_BUTTON}:enabled`) && (!input || query(".bfal-answers :checked"));
  if (await waitUntil(() => page !== getPage() || isReady(), SUBMIT_TIMEOUT_MS)) {
    if (page === getPage()) query(SUBMIT_BUTTON).click();
    await waitUntil(() => page !== getPage(), SUBMIT_TIMEOUT_MS);
  }
  if (submittingPage === page) submittingPage = null;
}

/** Save the changes to a reopened answer, which the editor would keep as a draft, then `navigate`. */
async function saveAndNavigate(navigate) {
  if (isAnswered() && hasUnsavedChanges()) {
    const page = getPage();
    await submitAnswer();
    // The editor renders the task again once the update is stored.
    const isSaved = () =>
      getPage() && getPage() !== page && !Htx.isSubmitting && !Htx.isLoading && !hasUnsavedChanges();
    if (!(await waitUntil(isSaved, SAVE_TIMEOUT_MS))) return;
  }
  navigate();
}

/** Cancel a submit that would store nothing, and report a sheet that fails an attention check. */
function checkSubmit(event) {
  if (!areImagesLoaded()) return cancelEvent(event);
  if (!isSheet() && hasMarks() && !query(".bfal-answers :checked")) {
    showNotice("Choose one of the answers under the images to say what your marks mean.");
    return cancelEvent(event);
  }
  // The template's style evaluates the attention checks.
  const failure = getComputedStyle(getPage()).getPropertyValue("--bfal-failure").slice(1, -1);
  if (!failure) return showNotice(null);
  const advice = isAnswered() ? "" : " Press Back to correct it.";
  showNotice(`That sheet failed an attention check and does not count: ${failure}.${advice}`);
}

addEventListener("click", (event) => {
  const { target } = event;
  if (!getPage()) return;
  const isAnswerControl = target.closest(`.bfal-answers, ${SUBMIT_BUTTON}`);
  // The second click of a double click would answer the next page.
  if (isAnswerControl && (event.detail > 1 || !areImagesLoaded())) return cancelEvent(event);
  if (target.closest(SUBMIT_BUTTON)) return checkSubmit(event);
  if (isSubmitting()) return;
  if (target.matches(".bfal-answers input")) {
    // The event has not reached the editor yet, so wait to see whether it changes the choice.
    submittingPage = getPage();
    setTimeout(() => {
      submittingPage = null;
      submitAnswer();
    });
  } else if (target.closest(NEXT_BUTTON) && !isAnswered() && isSheet() && hasMarks()) {
    cancelEvent(event);
    submitAnswer();
  } else if (isAnswered() && hasUnsavedChanges()) {
    const selector = [BACK_BUTTON, NEXT_BUTTON].find((button) => target.closest(button));
    if (!selector) return;
    cancelEvent(event);
    saveAndNavigate(() => query(selector).click());
  }
}, true);

addEventListener("keydown", (event) => {
  if (!getPage()) return;
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (event.key === "Enter") checkSubmit(event);
    if (event.code === "Space" && isAnswered()) cancelEvent(event); // Skip's hotkey
    return;
  }
  if (event.target.matches("textarea, input:not([type=radio], [type=checkbox])")) return;
  const option = getOptionName(event);
  const input = query(`.bfal-answers input[name="${option}"]`);
  const isEnter = event.key === "Enter" && !event.target.matches("a, button");
  if (!input && !(isEnter && isSheet())) return;
  cancelEvent(event);
  if (event.repeat || !areImagesLoaded() || isSubmitting()) return;
  if (query(".bfal-lineup") && option === "Yes") return;
  if (isSheet() && option === "No" && hasMarks()) {
    return showNotice("N means that no image matches. Unmark the images, or press Enter to submit them.");
  }
  submitAnswer(isEnter ? null : input);
}, true);

// A radio button stays selected, so changing a mark has to clear an earlier "Not sure".
addEventListener("change", ({ target }) => {
  if (isSheet() && target.closest(".bfal-marks") && query(".bfal-answers :checked")) {
    Htx.annotationStore.selected.names.get("same").selectedLabels[0]?.toggleSelected();
  }
}, true);

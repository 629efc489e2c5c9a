// Keeps the class picker's list current, and releases its keyboard focus so that the next key answers.
const PICKER = ".bfal-naming, .htx-taxonomy-dropdown";
const typedNames = new Set(); // submitted in this tab, and possibly not in `backendState` yet

function recordTypedNames(result) {
  const typed = result?.find((item) => item.from_name === "typed_class");
  for (const name of typed?.value.text ?? []) typedNames.add(name.trim().replace(/\s+/g, " "));
}

/** Add to `options`, from a task's data, the class names that are newer than the task. */
function addNewClassNames(options) {
  const listed = new Set(options.map((option) => (option.alias ?? option.value).toLowerCase()));
  for (const name of [...(backendState.class_names ?? []), ...typedNames]) {
    if (!name || listed.has(name.toLowerCase())) continue;
    listed.add(name.toLowerCase());
    // The word joiner keeps the editor from replacing "$word" by task data.
    const value = name.replaceAll("$", "$\u2060");
    options.unshift(value === name ? { value } : { value, alias: name });
  }
}

function closePicker() {
  // The list closes on a mouse press outside it.
  document.body.dispatchEvent(new MouseEvent("mousedown", { bubbles: true }));
  document.activeElement.blur();
}

// The search field takes the focus shortly after the list opens, even if it has closed again.
addEventListener("focusin", ({ target }) => {
  if (target.closest?.(".htx-taxonomy-dropdown") && !query(".bfal .ant-select-open")) target.blur();
});

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || !event.target.closest(PICKER)) return;
  cancelEvent(event);
  closePicker();
}, true);

addEventListener("click", ({ target }) => {
  const option = ".ant-select-tree-node-content-wrapper, .ant-select-tree-checkbox";
  if (target.closest(`.htx-taxonomy-dropdown :is(${option})`)) setTimeout(closePicker);
}, true);

// The export page: validates the filter, and polls the progress of writing predictions.
import { $, $$, actions, showError } from "./page.js";
import { callApi, fetchPage } from "./server.js";

const POLL_INTERVAL_MS = 700;
const form = $("#export");
const getSources = () => $$("[name=source]:checked").map((box) => box.value);

async function pollWriteBack() {
  try {
    $("#writing").replaceWith($("#writing", await fetchPage(location.href)));
    if ($("#writing").dataset.state === "running") setTimeout(pollWriteBack, POLL_INTERVAL_MS);
  } catch (error) {
    showError(error);
  }
}

actions.refresh = () => location.reload();
actions.write = async () => {
  if (!form.reportValidity()) return;
  if ($("[name=split]:checked, [name=changed]:checked")) {
    throw new Error("Predictions cannot be split or kept to the changed ones. Untick that first.");
  }
  await callApi("POST", "predictions", {
    source: getSources(),
    min_confidence: form.elements.min_confidence.valueAsNumber,
    where: new FormData(form).getAll("where"),
    extend_template: $("#extend").checked,
  });
  await pollWriteBack();
};

// To the API, no source means all of them.
form.addEventListener("change", () => {
  $("[name=source]").setCustomValidity(getSources().length ? "" : "Choose at least one.");
});
if ($("#writing").dataset.state === "running") pollWriteBack();

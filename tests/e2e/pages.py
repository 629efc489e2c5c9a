"""A simulated annotator's answers to pairs, lineups and sheets, as keys or as an API result."""

from ml_backend.studio.formats import lineup, sheet
from tests.e2e.helpers import make_choice_result


def wait_for_page(page):
    """Wait until a new page is on the screen, with all its images drawn."""
    page.wait_for_function(
        """() => {
            const root = document.querySelector(".bfal:not([data-seen])");
            const frames = [...(root?.querySelectorAll(".lsf-object") ?? [])];
            const hasTiles = root?.querySelector(".bfal-tile");
            const isDrawn = (frame) => frame.querySelector(".konvajs-content")
                && frame.querySelector("img")?.naturalWidth > 0;
            return frames.length >= (hasTiles ? 1 : 2) && frames.every(isDrawn)
                && (root.dataset.seen = "yes");
        }"""
    )
    # Tiles are embedded in the task, so they only need to be decoded and painted.
    page.evaluate(
        """async () => {
            await Promise.all([...document.querySelectorAll(".bfal-tile")].map((tile) => {
                const image = new Image();
                image.src = tile.style.backgroundImage.slice(5, -2);
                return image.decode();
            }));
            await new Promise(requestAnimationFrame);
        }"""
    )


def get_true_choices(data, truth):
    """Return the values to mark, and the choice. `truth` maps source task ids to classes."""
    if "tiles" not in data:
        return [], "yes" if truth[data["query_task"]] == truth[data["sample_task"]] else "no"
    matches = []
    others = []
    for value, tile in enumerate(data["tiles"], 1):
        is_match = truth[tile["query"]] == truth[tile["sample"]]
        (matches if is_match else others).append(str(value))
    if data["format"] == "lineup":
        return [], matches[0] if matches else "no"
    return min(matches, [*others, sheet.INVERT], key=len), "yes"


def get_true_keys(data, truth):
    """Return the keys that answer the task `data` correctly."""
    marks, choice = get_true_choices(data, truth)
    index = {"lineup": lineup.OPTIONS_INDEX, "sheet": sheet.OPTIONS_INDEX}.get(data.get("format"))
    options = data["examples"][index] if index else []
    hotkeys = {option["value"]: option["hotkey"] for option in options}
    return [hotkeys.get(value, value[0]) for value in (*marks, choice)]


def build_result(marks, choice):
    """Return an annotation's result as the editor sends it."""
    [marked] = make_choice_result(None, sheet.MARK_TAG, "sample")
    marked["value"] = {"choices": list(marks)}
    return ([marked] if marks else []) + (make_choice_result(choice) if choice else [])

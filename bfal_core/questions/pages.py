"""Convert the response to a page of any format into answers."""

from collections.abc import Iterable

from bfal_core.log import Answer
from bfal_core.questions import lineup, sheet
from bfal_core.questions.question import Page
from bfal_core.validation import check_choice, check_integer

READERS = {"pair": sheet.read_sheet, "lineup": lineup.read_lineup, "sheet": sheet.read_sheet}


def read_page_answers(
    page: Page, yes: Iterable[int], unsure: Iterable[int] = (), by: str | None = None
) -> list[Answer]:
    """Return the answers to `page`. `yes` and `unsure` index its questions; the rest are no."""
    if not isinstance(page, Page):
        raise ValueError(f"page must be a Page, got {page!r}")
    read_answers = check_choice("kind", page.kind, READERS)
    count = len(page.questions)
    yes_indices = {check_integer("an index in yes", index, count) for index in yes}
    unsure_indices = {check_integer("an index in unsure", index, count) for index in unsure}
    if page.kind == "lineup" and len(yes_indices) > 1:
        raise ValueError(f"a lineup takes one yes at most, got {len(yes_indices)}")
    return read_answers(page, yes_indices, unsure_indices - yes_indices, by)

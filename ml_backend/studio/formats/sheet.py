"""The sheet: one class beside several queries. The annotator marks the matches and submits.

On a sheet of version 1, the marks have no meaning until Yes ("only the marked match") or No ("all
but the marked match") is chosen. Such tasks stay in Label Studio, and keep that meaning.
"""

import math
from collections.abc import Sequence
from typing import Any

from ml_backend.json_objects import Json
from ml_backend.studio.formats.tiles import (
    TileImage,
    TileSelection,
    build_grid_options,
    embed_options,
    parse_tile_indices,
    select_all_unsure,
)
from ml_backend.studio.pairs import ANSWER_TAG, Tile, get_result_values

OPTIONS_INDEX = 4
MARK_TAG = "marked"
# Rows of the keyboard, without the keys that a team's server may have bound to Submit.
HOTKEY_ROWS = ("qwerti", "asdfgh", "zxcvbm")
# While this option is selected, the template draws every tile's mark inverted.
INVERT = "invert"
INVERT_OPTION = {
    "value": INVERT,
    "html": '<span class="bfal-invert">Invert the marks</span>',
    "hotkey": "o",
}


def build_task_data(pair: Json, images: Sequence[TileImage]) -> Json:
    """Return the fields that turn the task data `pair` into a sheet of `images`."""
    row_count = 2 if len(images) <= 8 else 3
    column_count = max(math.ceil(len(images) / row_count), 3)
    hotkeys = "".join(row[:column_count] for row in HOTKEY_ROWS)
    options = [*build_grid_options("sheet", images, hotkeys, column_count), INVERT_OPTION]
    examples = embed_options(pair["examples"], OPTIONS_INDEX, options)
    return {"query": "", "examples": examples, "notice": ""}


def parse_result(result: list[Any], tiles: Sequence[Tile]) -> TileSelection:
    """Return the tiles that an annotation's `result` shows as matching.

    All tiles are "not sure" if that was chosen, or if an attention check has the wrong answer.
    """
    choices = get_result_values(result, ANSWER_TAG)
    values = get_result_values(result, MARK_TAG)
    is_version_1 = tiles[0].version == 1
    if choices == ["unsure"] or (is_version_1 and not choices):
        return select_all_unsure(len(tiles))
    if is_version_1:
        is_inverted = choices == ["no"]
    else:
        is_inverted = INVERT in values
        values = [value for value in values if value != INVERT]
    indices = parse_tile_indices(values, len(tiles))
    if indices is None or choices not in ([], ["yes"], ["no"]):
        return select_all_unsure(len(tiles), "invalid")
    marked, unsure = indices
    if is_inverted:
        marked = frozenset(range(len(tiles))) - marked
    for index, tile in enumerate(tiles):
        if tile.expected is not None and index not in unsure and (index in marked) != tile.expected:
            return select_all_unsure(len(tiles), "careless")
    return TileSelection(marked - unsure, unsure)

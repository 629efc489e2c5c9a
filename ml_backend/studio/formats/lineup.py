"""The lineup: one query beside several classes. The tiles extend the choices No and Not sure."""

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

OPTIONS_INDEX = 3
HOTKEYS = "123456"
MERGE_NOTICE = "Look closely: a choice merges two groups of images"


def build_task_data(pair: Json, images: Sequence[TileImage]) -> Json:
    """Return the fields that turn the task data `pair` into a lineup of `images`."""
    column_count = 2 if len(images) in (2, 4) else 3
    options = build_grid_options("lineup", images, HOTKEYS, column_count)
    notice = MERGE_NOTICE if pair["kind"] == "classes" else ""
    return {"sample": "", "examples": embed_options([], OPTIONS_INDEX, options), "notice": notice}


def parse_result(result: list[Any], tiles: Sequence[Tile]) -> TileSelection:
    """Return the tile that an annotation's `result` selects, if any."""
    choices = get_result_values(result, ANSWER_TAG)
    # Yes is hidden, but its hotkey still selects it.
    if choices in ([], ["unsure"], ["yes"]):
        return select_all_unsure(len(tiles))
    if choices == ["no"]:
        return TileSelection()
    indices = parse_tile_indices(choices, len(tiles)) if len(choices) == 1 else None
    return TileSelection(*indices) if indices else select_all_unsure(len(tiles), "invalid")

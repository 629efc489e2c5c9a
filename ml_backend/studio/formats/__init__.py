"""Pages with several questions: how each format is written into a task and parsed from a result.

Each format has a module here, and a template part of the same name in label_config/.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ml_backend.json_objects import Json
from ml_backend.studio.formats import lineup, sheet
from ml_backend.studio.formats.tiles import TileImage, TileSelection
from ml_backend.studio.pairs import Tile


class PageFormat(NamedTuple):
    """The encoding of one format.

    Attributes:
        tile_side: Which image of each question is shown as a tile.
        build_task_data: Returns the fields that override the pair data of the first question.
        parse_result: Converts an annotation's result into an answer for each tile.
        min_relevant_fraction: A queued page is withdrawn when a smaller fraction of its
            questions is still worth asking.
    """

    tile_side: Literal["query", "sample"]
    build_task_data: Callable[[Json, Sequence[TileImage]], Json]
    parse_result: Callable[[list[Any], Sequence[Tile]], TileSelection]
    min_relevant_fraction: float


FORMATS = {
    # One settled question of a lineup may already determine the query's class.
    "lineup": PageFormat("sample", lineup.build_task_data, lineup.parse_result, 1.0),
    "sheet": PageFormat("query", sheet.build_task_data, sheet.parse_result, 0.5),
}

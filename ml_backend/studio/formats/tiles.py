"""Tiles: the options of a Choices tag, built as HTML in a task's data."""

from collections.abc import Sequence
from html import escape
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from ml_backend.json_objects import Json
from ml_backend.studio.pairs import MAX_EXAMPLES

SelectionError = Literal["invalid", "careless"]  # "careless": an attention check failed
_ATTENTION_CHECK_CLASSES = {True: " bfal-expect-yes", False: " bfal-expect-no", None: ""}


class TileImage(NamedTuple):
    """What one tile displays."""

    thumbnail: str  # a data URL, so that the tile loads together with its task
    url: str  # fetched only when the tile is enlarged
    caption: str = ""
    expected: bool | None = None  # the correct answer, if the tile is an attention check


class TileSelection(NamedTuple):
    """The indices of the tiles answered with yes and with "not sure". All others are a no."""

    yes: frozenset[int] = frozenset()
    unsure: frozenset[int] = frozenset()
    error: SelectionError | None = None


def select_all_unsure(tile_count: int, error: SelectionError | None = None) -> TileSelection:
    """Return the selection that answers every tile with "not sure"."""
    return TileSelection(unsure=frozenset(range(tile_count)), error=error)


def build_grid_options(
    format: str, images: Sequence[TileImage], hotkeys: str, column_count: int
) -> list[Json]:
    """Build two options for each tile, in row-major order.

    The third tile has the value "3" and the key `hotkeys[2]`. Its "not sure" button has the value
    "3?" and that key with Shift.
    """
    options: list[Json] = []
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        style = f"grid-row: {row + 1}; grid-column: {column + 1}"
        key = hotkeys[index]
        tile, unsure = _render_tile(format, image, key.upper())
        options += [
            {"value": f"{index + 1}", "html": tile, "hotkey": key, "style": style},
            {"value": f"{index + 1}?", "html": unsure, "hotkey": f"shift+{key}", "style": style},
        ]
    return options


def _render_tile(format: str, image: TileImage, key: str) -> tuple[str, str]:
    """Return the HTML of a tile and of its "not sure" button."""
    # The editor strips data URLs from <img> tags, so images are CSS backgrounds.
    background = _format_background_style(image.thumbnail)
    is_inline = image.url.startswith("data:")
    enlarged = "background-image: inherit" if is_inline else _format_background_style(image.url)
    check_class = _ATTENTION_CHECK_CLASSES[image.expected]
    tile = (
        f'<span class="bfal-tile bfal-{format}{check_class}" style="{background}">'
        # A click on a button does not select the enclosing label.
        '<button type="button" aria-label="Enlarge"></button>'
        f'<span class="bfal-enlarged" style="{enlarged}"></span>'
        f"<kbd>{key}</kbd><cite>{escape(image.caption)}</cite></span>"
    )
    return tile, f'<span class="bfal-doubt{check_class}" title="Not sure: Shift+{key}">?</span>'


def _format_background_style(url: str) -> str:
    """Return an HTML-escaped CSS declaration, with quotes and brackets in `url` percent-encoded."""
    return escape(f"background-image: url('{quote(url, safe=':/?#[]@!$&*+,;=%')}')")


def embed_options(examples: Sequence[str], index: int, options: list[Json]) -> list[Any]:
    """Return the task field `examples`, padded so that `$examples[index]` is `options`.

    Label Studio refuses to import or close a task that lacks a field of the template. Reusing
    `examples` keeps plain pairs valid, so a project can switch formats at any time.
    """
    assert index >= MAX_EXAMPLES
    return [*examples, *[""] * (index - len(examples)), options]


def parse_tile_indices(
    values: list[Any], tile_count: int
) -> tuple[frozenset[int], frozenset[int]] | None:
    """Return the selected and the "not sure" indices, or None if `values` has any other value."""
    selected = frozenset(index for index in range(tile_count) if f"{index + 1}" in values)
    unsure = frozenset(index for index in range(tile_count) if f"{index + 1}?" in values)
    return (selected, unsure) if len(selected) + len(unsure) == len(values) else None

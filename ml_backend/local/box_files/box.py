"""The types and conversions that the readers of box files share."""

import math
import posixpath
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from ml_backend.images.shapes import Shape
from ml_backend.json_objects import Json
from ml_backend.pool.table_reader import parse_class_parents

MAX_FILE_BYTES = 1_000_000_000
DEFAULT_LABEL = "Object"


class Box(NamedTuple):
    id: str
    label: str
    kind: str  # "rectangle" or "polygon"
    value: Json  # the geometry as in a Label Studio result, in percent
    track_id: str | None = None
    # The upright photo's width and height, which only a rotated rectangle needs.
    photo_size: tuple[int, int] | None = None
    parent: str | None = None  # the parent class of `label`

    @property
    def shape(self) -> Shape:
        width, height = self.photo_size or (1, 1)
        return Shape.from_result_value(self.kind, self.value, width / height)


class Precedence(IntEnum):
    """The kinds of file. Where several have boxes for one photo, the lowest value is used."""

    COCO_INSTANCES = 1
    COCO_KEYPOINTS = 2
    YOLO = 3
    MEGADETECTOR = 4
    BFAL_EXPORT = 5


class BoxFile(NamedTuple):
    path: Path
    precedence: Precedence
    boxes: dict[str, list[Box]]  # by the photo's relative path; no list is empty


def build_rectangle(x: float, y: float, width: float, height: float, rotation: float = 0) -> Json:
    """Return a rectangle's result value, from fractions of the photo and degrees about (x, y)."""
    fractions = {"x": x, "y": y, "width": width, "height": height}
    percents = {name: round(100 * fraction, 4) for name, fraction in fractions.items()}
    return percents | {"rotation": rotation}


def parse_number(value: str | float) -> float:
    """Return `value` as a finite float, or raise ValueError."""
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not finite")
    return number


def normalize_label(name: str) -> str:
    """Collapse whitespace and control characters. An empty name becomes DEFAULT_LABEL."""
    printable = "".join(character if character.isprintable() else " " for character in name)
    return " ".join(printable.split()) or DEFAULT_LABEL


def parse_label_parents(document: Json) -> dict[str, str]:
    """Return the parent class of each normalized label of a COCO or `data.yaml` document."""
    parents = parse_class_parents(document).items()
    return {normalize_label(name): normalize_label(parent) for name, parent in parents}


def iter_parent_directories(path: str) -> Iterator[str]:
    """Yield "a/b", "a" and "" for the relative path "a/b/c"."""
    while path:
        path = posixpath.dirname(path)
        yield path

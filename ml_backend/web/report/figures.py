"""The report's embedded figures: thumbnails, and the map as the parts of an SVG."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ml_backend.errors import BfalError
from ml_backend.images.decode import decode_image, encode_jpeg
from ml_backend.pool import Pool
from ml_backend.project import Project
from ml_backend.review.classes import ClassOverview
from ml_backend.review.map_groups import group_by_class
from ml_backend.review.pool_map import MapGroup, compute_map_points, describe_groups

logger = logging.getLogger(__name__)

THUMBNAIL_SIDE = 112
THUMBNAIL_THREAD_COUNT = 4
THUMBNAILS_TIMEOUT_SECONDS = 120  # for all of them, since their server may be slow or down

MAX_MAP_POINTS = 20_000
MAP_WIDTH = 1000
MAP_HEIGHT = 620
MAX_LABELS = 30
MAX_LABEL_LENGTH = 28
LABEL_HEIGHT = 20
CHARACTER_WIDTH = 8


class MapLabel(NamedTuple):
    text: str
    x: int
    y: int


@dataclass(frozen=True)
class MapFigure:
    paths: list[tuple[str, str]]  # each class's colour, and its points as subpaths of length 0
    labels: list[MapLabel]
    point_count: int
    total: int
    diameter: float
    width: int = MAP_WIDTH
    height: int = MAP_HEIGHT


def encode_thumbnails(pool: Pool, rows: Sequence[int]) -> dict[int, bytes]:
    """Return a small JPEG for each of `rows` whose image could be read before the timeout."""
    deadline = time.monotonic() + THUMBNAILS_TIMEOUT_SECONDS

    def encode_thumbnail(row: int) -> bytes | None:
        if time.monotonic() > deadline:
            return None
        try:
            image = decode_image(pool.get_thumbnail(row), THUMBNAIL_SIDE).image
        except (BfalError, OSError) as error:
            logger.debug("the report has no thumbnail of row %d: %s", row, error)
            return None
        return encode_jpeg(image, THUMBNAIL_SIDE)

    with ThreadPoolExecutor(THUMBNAIL_THREAD_COUNT) as executor:
        jpegs = executor.map(encode_thumbnail, rows)
        return {row: jpeg for row, jpeg in zip(rows, jpegs, strict=True) if jpeg}


def build_map_figure(project: Project, classes: ClassOverview) -> MapFigure:
    """Return the map of `classes`, coloured by class. This waits for its final layout."""
    points = compute_map_points(project, classes, wait=True, max_points=MAX_MAP_POINTS)
    grouping = group_by_class(classes, points.rows)
    pixels = (points.positions * (MAP_WIDTH, MAP_HEIGHT)).round().astype(int).tolist()
    subpaths: list[list[str]] = [[] for _ in grouping.colors]
    for index, (x, y) in zip(grouping.indices.tolist(), pixels, strict=True):
        subpaths[index].append(f"M{x} {y}h0")
    return MapFigure(
        paths=list(zip(grouping.colors, map("".join, subpaths), strict=True)),
        labels=_select_labels(describe_groups(grouping, points.positions)),
        point_count=len(pixels),
        total=points.total,
        diameter=round(float(np.clip(240 / np.sqrt(len(pixels) + 1), 2.5, 12)), 1),
    )


def _select_labels(groups: Sequence[MapGroup]) -> list[MapLabel]:
    """Return up to MAX_LABELS labels of `groups`, skipping each that overlaps an earlier one."""
    labels: list[MapLabel] = []
    for group in groups:
        is_long = len(group.label) > MAX_LABEL_LENGTH
        text = f"{group.label[:MAX_LABEL_LENGTH]}…" if is_long else group.label
        margin = CHARACTER_WIDTH * len(text) // 2
        x = min(max(round(group.x * MAP_WIDTH), margin), MAP_WIDTH - margin)
        y = round(group.y * MAP_HEIGHT)
        has_overlap = any(
            abs(other.x - x) < margin + CHARACTER_WIDTH * len(other.text) / 2
            and abs(other.y - y) < LABEL_HEIGHT
            for other in labels
        )
        if group.size and not has_overlap and len(labels) < MAX_LABELS:
            labels.append(MapLabel(text, x, y))
    return labels

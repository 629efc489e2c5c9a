"""The map of the pool: a position and a coloured group for each labelled image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray
from ml_backend.project import Project
from ml_backend.review import map_groups
from ml_backend.review.classes import ClassOverview
from ml_backend.review.map_groups import Grouping
from ml_backend.review.map_layout import LayoutCache, interpolate_positions

ColorBy = Literal["class", "confidence"]

MAX_POINTS = 100_000
LABEL_GRID_SIDE = 16  # A group's label goes in the cell of this grid that has most of its points.

_layouts: WeakKeyDictionary[Project, LayoutCache] = WeakKeyDictionary()


@dataclass(frozen=True)
class MapPoints:
    """A uniform sample of m of the `total` labelled rows, in random order."""

    rows: IndexArray  # (m,)
    positions: Float32Array  # (m, 2) in the unit square
    total: int
    is_final: bool  # False while t-SNE is running for the current metric


@dataclass(frozen=True)
class MapGroup:
    label: str
    color: str
    size: int  # its number of points
    x: float  # where its points are densest
    y: float
    class_id: int | None


def compute_map_points(
    project: Project, classes: ClassOverview, wait: bool, max_points: int = MAX_POINTS
) -> MapPoints:
    """Position up to `max_points` of the rows in `classes`. `wait` waits for the final layout."""
    labels = classes.snapshot.labels
    # Rows are sampled before junk is removed, so that an edit brings no other rows onto the map.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(classes.task_counts))
    is_labelled = labels[rows] >= 0
    total = int(is_labelled.sum())
    rows = rows[:max_points][is_labelled[:max_points]]
    if not len(rows):
        return MapPoints(rows, np.zeros((0, 2), np.float32), total, True)
    landmarks = project.call_learner(lambda learner: learner.get_landmarks(rows))
    layout = _layouts.setdefault(project, LayoutCache())
    positions, is_final = layout.get_positions(landmarks, wait)
    return MapPoints(rows, interpolate_positions(landmarks, positions, rows), total, is_final)


def group_points(
    project: Project,
    classes: ClassOverview,
    rows: IndexArray,
    color_by: ColorBy,
    column: str | None,
    where: Sequence[str],
) -> Grouping:
    """Group `rows` by the metadata `column` if it is given, and otherwise by `color_by`.

    A row that several tasks show has the value of the first task that passes `where`.
    """
    if column is None and color_by == "class":
        return map_groups.group_by_class(classes, rows)
    if column is None:
        return map_groups.group_by_confidence(classes.snapshot, rows)
    table = project.metadata.get_table(recent=True)
    cells = table.get_column(column)
    row_count = len(classes.snapshot.labels)
    is_mapped = table.match_conditions(where) & (table.rows >= 0) & (table.rows < row_count)
    task_indices = np.flatnonzero(is_mapped)[::-1]  # The last assignment to a row wins.
    index_by_row = np.full(row_count, len(cells))
    index_by_row[table.rows[task_indices]] = task_indices
    cell_indices: IndexArray = index_by_row[rows]
    return map_groups.group_by_value(np.append(cells, np.zeros(1, cells.dtype))[cell_indices])


def describe_groups(grouping: Grouping, positions: Float32Array) -> list[MapGroup]:
    """Return each group of `grouping` with its size, and its mode among the (m, 2) `positions`."""
    group_count = len(grouping.labels)
    cells = (positions * LABEL_GRID_SIDE).astype(np.int64).clip(0, LABEL_GRID_SIDE - 1)
    cell_count = LABEL_GRID_SIDE**2
    bins = grouping.indices * cell_count + cells @ (LABEL_GRID_SIDE, 1)
    counts, x_sums, y_sums = (
        np.bincount(bins, weights, group_count * cell_count).reshape(group_count, cell_count)
        for weights in (None, *positions.T)
    )
    groups = []
    for index, cell in enumerate(counts.argmax(axis=1).tolist()):
        divisor = max(counts.item(index, cell), 1)
        group = MapGroup(
            label=grouping.labels[index],
            color=grouping.colors[index],
            size=int(counts[index].sum()),
            x=round(x_sums.item(index, cell) / divisor, 4),
            y=round(y_sums.item(index, cell) / divisor, 4),
            class_id=grouping.class_ids[index] if grouping.class_ids else None,
        )
        groups.append(group)
    return groups

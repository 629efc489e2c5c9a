"""Divide the map's points into the coloured groups of its legend."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bfal_core.arrays import IndexArray
from ml_backend.pool.metadata_file import StringArray
from ml_backend.project import Snapshot
from ml_backend.review.classes import ClassOverview

# Both are legible on a light and on a dark background. The ramp is ordered by lightness.
PALETTE = (
    *("#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#6cc5b0"),
    *("#ff8ab7", "#9c6b4e", "#97bbf5", "#b5cf3a", "#c2308f", "#0e8a9a"),
)
RAMP = ("#7b2fb0", "#4f5bc9", "#2f84b8", "#21a493", "#52c15f", "#b0d232", "#f2c318")
NEUTRAL_COLOR = "#9498a0"
GOLDEN_RATIO = 0.618034

CONFIDENCE_THRESHOLDS = (0.5, 0.7, 0.9, 0.97)
CONFIDENCE_COLORS = ("#d7263d", "#f4803c", "#ecc04a", "#9cc7dd", "#5b9bd0", "#3451d1")
MAX_LISTED_VALUES = 50


class Grouping(NamedTuple):
    """The (m,) index of each point's group, and the label and colour of each group."""

    indices: IndexArray
    labels: Sequence[str]
    colors: Sequence[str]
    class_ids: Sequence[int] = ()  # of the groups, if they are classes


def get_category_color(index: int) -> str:
    """Return a colour that differs from those of nearby indices, as "#rrggbb"."""
    if index < len(PALETTE):
        return PALETTE[index]
    channels = colorsys.hls_to_rgb(index * GOLDEN_RATIO % 1, (0.46, 0.58, 0.7)[index % 3], 0.58)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def get_class_colors(snapshot: Snapshot) -> dict[int, str]:
    """Return the colour of each class id. It does not depend on sizes or on a filter."""
    class_ids = sorted(class_.id for class_ in snapshot.classes)
    return {class_id: get_category_color(index) for index, class_id in enumerate(class_ids)}


def group_by_class(classes: ClassOverview, rows: IndexArray) -> Grouping:
    """Group the (m,) labelled `rows` by class, the largest class first."""
    summaries = sorted(classes.summaries.values(), key=lambda summary: -summary.size)
    class_ids = [summary.id for summary in summaries]
    index_by_id = np.zeros(max(class_ids, default=0) + 1, np.int64)
    index_by_id[class_ids] = np.arange(len(class_ids))
    row_class_ids: IndexArray = classes.snapshot.labels[rows]
    colors = get_class_colors(classes.snapshot)
    return Grouping(
        index_by_id[row_class_ids],
        [summary.label for summary in summaries],
        [colors[class_id] for class_id in class_ids],
        class_ids,
    )


def group_by_confidence(snapshot: Snapshot, rows: IndexArray) -> Grouping:
    """Group `rows` into ranges of confidence, the lowest first. Checked rows are the last group."""
    labels = [f"Below {CONFIDENCE_THRESHOLDS[0]:.0%}"]
    labels += [f"From {threshold:.0%}" for threshold in CONFIDENCE_THRESHOLDS]
    indices = np.digitize(snapshot.confidence[rows], CONFIDENCE_THRESHOLDS)
    indices[snapshot.checked[rows]] = len(labels)
    return Grouping(indices, [*labels, "Confirmed by a person"], CONFIDENCE_COLORS)


def group_by_value(cells: StringArray) -> Grouping:
    """Group (m,) metadata `cells`: many numbers into quantiles, and anything else by value."""
    is_present = cells != ""
    grouping = _group_numbers(cells[is_present]) or _group_categories(cells[is_present])
    indices = np.full(len(cells), len(grouping.labels))
    indices[is_present] = grouping.indices
    return Grouping(indices, [*grouping.labels, "No value"], [*grouping.colors, NEUTRAL_COLOR])


def _group_numbers(cells: StringArray) -> Grouping | None:
    """Return None unless `cells` are finite numbers, with more values than PALETTE has colours."""
    try:
        numbers = cells.astype(np.float64)
    except ValueError:
        return None
    if not np.isfinite(numbers).all() or len(np.unique(numbers)) <= len(PALETTE):
        return None
    starts = np.unique(np.quantile(numbers, np.arange(len(RAMP)) / len(RAMP), method="lower"))
    ramp_indices = np.linspace(0, len(RAMP) - 1, len(starts)).round().astype(int).tolist()
    return Grouping(
        np.digitize(numbers, starts) - 1,
        [f"From {start:.10g}" for start in starts.tolist()],
        [RAMP[index] for index in ramp_indices],
    )


def _group_categories(cells: StringArray) -> Grouping:
    """Give each of the MAX_LISTED_VALUES commonest values a group, and the others one together."""
    values, value_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    listed = np.sort(np.argsort(-counts, kind="stable")[:MAX_LISTED_VALUES])
    group_indices = np.full(len(values), len(listed))
    group_indices[listed] = np.arange(len(listed))
    return Grouping(
        group_indices[value_indices],
        [*values[listed].tolist(), f"{len(values) - len(listed):,} other values"],
        [*map(get_category_color, range(len(listed))), "#6b7080"],
    )

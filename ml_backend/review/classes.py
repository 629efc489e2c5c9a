"""An index of one snapshot by class, so that reading a class costs time linear in its size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ml_backend.formatting import format_class_label
from ml_backend.pool import Pool
from ml_backend.pool.metadata_table import MetadataTable
from ml_backend.project import Project, Snapshot
from ml_backend.review.errors import UnknownClassError

RowArray = NDArray[np.int64]
MemberOrder = Literal["doubtful", "typical", "confirmed"]

EXEMPLARS_PER_CLASS = 5
MAX_QUERY_ROWS = 60
MAX_TINY_CLASS_SIZE = 2
MIN_TYPICAL_CONFIDENCE = 0.5


@dataclass(frozen=True)
class ClassSummary:
    id: int
    name: str | None
    size: int
    confirmed: int
    imported: int  # included in `confirmed`: by an imported label that nobody has checked
    confidence: float  # the mean over its images
    namesakes: list[int]  # the ids of other classes with the same name, ignoring case

    @property
    def label(self) -> str:
        return format_class_label(self.id, self.name)


class ClassOverview:
    """The non-empty classes of `snapshot`. Counts are of tasks, as in an export.

    Args:
        duplicate_counts: maps each row that several tasks show to the number of those tasks.
        selected_rows: instead, the row of each task that passes a filter. Only these are included.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        duplicate_counts: Mapping[int, int] | None = None,
        selected_rows: RowArray | None = None,
    ) -> None:
        self.snapshot = snapshot
        row_count = len(snapshot.labels)
        self.task_counts = np.ones(row_count, np.int32)
        if selected_rows is not None:
            self.task_counts[:] = np.bincount(selected_rows, minlength=row_count)[:row_count]
        for row, count in (duplicate_counts or {}).items():
            self.task_counts[row : row + 1] = count  # `row` may be newer than the snapshot
        self._classes_by_id = {class_.id: class_ for class_ in snapshot.classes}
        self._bins = snapshot.labels + 1  # Bin 0 holds the rows without a class.
        bin_count = max(self._classes_by_id, default=0) + 2
        sizes, confirmed, imported, confidence_sums = (
            np.bincount(self._bins, self.task_counts * weights, minlength=bin_count)[1:]
            for weights in (1, snapshot.confirmed, snapshot.imported, snapshot.confidence)
        )
        self._bin_ends = np.cumsum(np.bincount(self._bins, minlength=bin_count))
        ids_by_name = defaultdict[str, list[int]](list)
        for class_ in snapshot.classes:
            if class_.name:
                ids_by_name[class_.name.casefold()].append(class_.id)
        self.summaries: dict[int, ClassSummary] = {}
        for class_id, class_ in self._classes_by_id.items():
            if size := int(sizes[class_id]):  # 0 if every image is junk or deleted
                namesakes = ids_by_name[(class_.name or "").casefold()]
                self.summaries[class_id] = ClassSummary(
                    id=class_id,
                    name=class_.name,
                    size=size,
                    confirmed=int(confirmed[class_id]),
                    imported=int(imported[class_id]),
                    confidence=round(float(confidence_sums[class_id]) / size, 4),
                    namesakes=[other for other in namesakes if other != class_id],
                )

    def get_summary(self, class_id: int) -> ClassSummary:
        """Return the summary of a class, or raise UnknownClassError."""
        if class_id not in self.summaries:
            raise UnknownClassError(class_id)
        return self.summaries[class_id]

    def get_rows(self, class_id: int, order: MemberOrder) -> RowArray:
        """Return the rows of a class that `order` selects.

        "confirmed" gives the confirmed rows, "doubtful" the unchecked rows by ascending confidence,
        and "typical" all rows by descending confidence.
        """
        self.get_summary(class_id)
        members = np.array(self._classes_by_id[class_id].members, np.int64)
        members = members[members < len(self.snapshot.labels)]
        members = members[self.task_counts[members] > 0]
        if order == "confirmed":
            return members
        rows = self._rows_by_class[self._bin_ends[class_id] : self._bin_ends[class_id + 1]]
        is_listed = ~self.snapshot.checked[rows] & (self.task_counts[rows] > 0)
        rows = rows[is_listed]
        rows = rows[np.argsort(self.snapshot.confidence[rows], kind="stable")]
        if order == "doubtful":
            return rows
        # Active learning mostly asks about atypical images, so checked rows precede only those
        # that are probably in the wrong class.
        is_typical = self.snapshot.confidence[rows] >= MIN_TYPICAL_CONFIDENCE
        checked_rows = members[self.snapshot.checked[members]]
        return np.concatenate([rows[is_typical][::-1], checked_rows, rows[~is_typical][::-1]])

    def get_preview_rows(
        self, class_id: int, typical_count: int, uncertain_count: int
    ) -> tuple[list[int], list[int]]:
        """Return two disjoint lists: a class's most typical rows, and its least confident ones."""
        rows = self.get_rows(class_id, "typical")
        remaining = rows[typical_count:]
        unchecked = remaining[~self.snapshot.checked[remaining]]
        return rows[:typical_count].tolist(), unchecked[::-1][:uncertain_count].tolist()

    def get_exemplar_rows(self, class_id: int) -> list[int]:
        """Return a class's checked rows, then its imported rows by confidence, or its founder."""
        snapshot = self.snapshot
        members = self.get_rows(class_id, "confirmed")
        sort_keys = np.where(snapshot.imported[members], 2 - snapshot.confidence[members], 0)
        rows = members[np.argsort(sort_keys, kind="stable")].tolist()
        rows = rows or [self._classes_by_id[class_id].founder]
        return [row for row in rows if snapshot.labels[row] == class_id]

    def get_example_rows(self, class_id: int, count: int) -> list[int]:
        """Return up to `count` rows of a class: its exemplars, and then its most typical rows."""
        rows = self.get_exemplar_rows(class_id)
        if len(rows) < count:
            rows += self.get_rows(class_id, "typical")[:count].tolist()
        return list(dict.fromkeys(rows))[:count]

    def get_summary_for_row(self, row: int | None) -> ClassSummary | None:
        """Return the summary of the class of `row`, or None if the row has no class."""
        if row is None or row >= len(self.snapshot.labels):
            return None
        return self.summaries.get(self.snapshot.labels.item(row))

    def get_labelled_mask(self) -> NDArray[np.bool_]:
        """Return the (n,) mask of the included rows that have a class."""
        return (self.snapshot.labels >= 0) & (self.task_counts > 0)

    def count_by_source(self, image_count: int) -> dict[str, int]:
        """Count the confirmed, imported, inferred and unlabelled among `image_count` images."""
        summaries = self.summaries.values()
        labelled = sum(summary.size for summary in summaries)
        confirmed = sum(summary.confirmed for summary in summaries)
        return {
            "confirmed": confirmed,
            "imported": sum(summary.imported for summary in summaries),
            "inferred": labelled - confirmed,
            "none": max(image_count - labelled, 0),
        }

    @cached_property
    def _rows_by_class(self) -> RowArray:
        # numpy uses radix sort for 16-bit keys, which is ten times as fast.
        keys = self._bins.astype(np.min_scalar_type(len(self._bin_ends)))
        return np.argsort(keys, kind="stable")


def get_class_overview(project: Project, recent: bool = False) -> ClassOverview:
    """Return the cached overview of `project.get_snapshot(recent)`."""
    return _build_overview(project.get_snapshot(recent), project.pool, project.pool.revision)


@lru_cache(maxsize=2)
def _build_overview(snapshot: Snapshot, pool: Pool, pool_revision: int) -> ClassOverview:
    return ClassOverview(snapshot, pool.get_duplicate_counts())


def filter_class_overview(
    project: Project, overview: ClassOverview, where: Sequence[str], recent: bool = False
) -> ClassOverview:
    """Return `overview` restricted to the images whose metadata passes the conditions `where`."""
    if not where:
        return overview
    table = project.metadata.get_table(recent)
    return _build_filtered_overview(overview.snapshot, table, tuple(where))


@lru_cache(maxsize=2)
def _build_filtered_overview(
    snapshot: Snapshot, table: MetadataTable, where: tuple[str, ...]
) -> ClassOverview:
    is_selected = table.match_conditions(where) & (table.rows >= 0)
    return ClassOverview(snapshot, selected_rows=table.rows[is_selected])


def rank_classes_by_distance(
    project: Project, classes: ClassOverview, rows: Sequence[int]
) -> list[int]:
    """Return all class ids, ordered by their nearest exemplar to the centroid of `rows`."""
    class_by_exemplar = {
        row: class_id
        for class_id in classes.summaries
        for row in classes.get_exemplar_rows(class_id)[:EXEMPLARS_PER_CLASS]
    }
    if not rows or not class_by_exemplar:
        return list(classes.summaries)
    features = project.pool.get_features()
    centroid = np.mean(features[list(rows[:MAX_QUERY_ROWS])], axis=0, dtype=np.float32)
    distances = np.linalg.norm(features[list(class_by_exemplar)] - centroid, axis=1)
    nearest = np.array(list(class_by_exemplar.values()))[np.argsort(distances)].tolist()
    return list(dict.fromkeys([*nearest, *classes.summaries]))


@dataclass(frozen=True)
class Suspect:
    row: int
    error_probability: float
    imported_as: str
    class_id: int | None  # the class that `imported_as` names now, or None if that is empty
    better_id: int | None


def find_suspects(
    classes: ClassOverview, offset: int, limit: int, selection: ClassOverview
) -> tuple[list[Suspect], int]:
    """Return a page of the unchecked suspects in `selection`, likeliest first, and their count."""
    snapshot = classes.snapshot
    selected = [suspect for suspect in snapshot.suspects if selection.task_counts[suspect.row]]
    suspects = []
    for row, probability, alternative in selected[offset : offset + limit]:
        label = snapshot.imported_labels[row]
        current_id = int(snapshot.labels[row])
        # Answers may already have moved the image out of its imported class.
        ids = (label.class_id, alternative if current_id == label.class_id else current_id)
        class_id, better_id = (id_ if id_ in classes.summaries else None for id_ in ids)
        suspects.append(Suspect(row, round(probability, 4), label.name, class_id, better_id))
    return suspects, len(selected)

"""The label of each image or region, all from one snapshot, and the filters on those labels."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from ml_backend.export.splits import NO_SPLIT, SPLIT_NAMES, VALIDATION, SplitArray
from ml_backend.formatting import format_class_label
from ml_backend.pool.image_table import ListedImage
from ml_backend.pool.metadata_table import TRACK_COLUMN, MetadataTable
from ml_backend.pool.regions import Region
from ml_backend.project import Project, Snapshot

Source = Literal["confirmed", "inferred", "none"]
UnlabelledReason = Literal["junk", "unreadable", "pending"]

# An export waits for at most this many regions that were just drawn or resized.
MAX_PENDING_REGIONS = 500
PENDING_TIMEOUT_SECONDS = 15.0


class ImageLabel(NamedTuple):
    task_id: int
    image: str
    class_id: int | None
    class_name: str | None
    confidence: float
    source: Source
    split: str | None = None
    checked: bool = False  # by an answer or a decision, not by an import alone
    imported_as: str | None = None
    changed: bool = False  # whether it has left the class that it was imported as
    metadata: Mapping[str, str | None] = {}
    is_excluded: bool = False  # by a condition on its metadata, or from every split
    parent_name: str | None = None
    unlabelled_reason: UnlabelledReason | None = None

    @property
    def display_name(self) -> str:
        """The class's name, or a placeholder such as "class 12" if it has none."""
        return format_class_label(self.class_id or 0, self.class_name)


# The regions of one source task, each with its label.
Photo = list[tuple[Region, ImageLabel]]


@dataclass(frozen=True)
class LabelFilter:
    """Selects the labels of an export.

    Attributes:
        min_confidence: applies to unchecked labels, and to images without a class unless
            `sources` names them.
        sources: the sources to keep, or empty for all.
        checked: keep only checked labels in validation and test.
        changed: keep only images that have left the class that they were imported as.
    """

    min_confidence: float = 0.0
    sources: Collection[Source] = ()
    checked: bool = False
    changed: bool = False

    def is_unchecked_holdout(self, label: ImageLabel) -> bool:
        """Return whether `checked` excludes `label`."""
        return self.checked and label.split in SPLIT_NAMES[VALIDATION:] and not label.checked

    def accepts_label(self, label: ImageLabel) -> bool:
        """Return whether `label` passes every condition."""
        if (self.sources and label.source not in self.sources) or self.is_unchecked_holdout(label):
            return False
        if label.is_excluded or (self.changed and not label.changed):
            return False
        is_exempt = label.checked or (label.source == "none" and bool(self.sources))
        return is_exempt or label.confidence >= self.min_confidence


class LabelLookup:
    """Joins source tasks to their labels in `snapshot`, and to any `splits` and `metadata`.

    The labels of images that fail the conditions `where` on `metadata` are marked as excluded.
    `parents` has parent names by class id, and `unreadable_ids` the ids of unreadable images.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        splits: SplitArray | None = None,
        metadata: MetadataTable | None = None,
        where: Sequence[str] = (),
        *,
        parents: Mapping[int, str] | None = None,
        unreadable_ids: Collection[int] = (),
    ) -> None:
        self.parents = parents or {}
        self.unreadable_ids = unreadable_ids
        self.snapshot = snapshot
        self.splits = splits
        self.metadata = metadata
        self._where_mask = metadata.match_conditions(where) if metadata and where else None
        self._names = {class_.id: class_.name for class_ in snapshot.classes}

    def get_label(
        self, task_id: int, image: str, row: int | None, image_id: int | None = None
    ) -> ImageLabel:
        """Return the label of the pool's `row`, which is None for an image without features.

        With `image_id`, it includes that image's metadata and whether it is unreadable.
        """
        snapshot = self.snapshot
        metadata, is_excluded = self._get_metadata(image_id)
        imported = None if row is None else snapshot.imported_labels.get(row)
        imported_as = imported.name if imported else None
        if row is None or row >= len(snapshot.labels) or snapshot.labels.item(row) < 0:
            reason: UnlabelledReason = (
                "unreadable" if image_id in self.unreadable_ids else "pending"
            )
            return ImageLabel(
                task_id,
                image,
                class_id=None,
                class_name=None,
                confidence=0.0,
                source="none",
                imported_as=imported_as,
                changed=imported is not None and imported.class_id is not None,
                metadata=metadata,
                is_excluded=is_excluded,
                unlabelled_reason="junk" if row in snapshot.junk else reason,
            )
        class_id = snapshot.labels.item(row)
        split = None if self.splits is None else self.splits.item(row)
        return ImageLabel(
            task_id,
            image,
            class_id,
            class_name=self._names[class_id],
            confidence=round(snapshot.confidence.item(row), 4),
            source="confirmed" if snapshot.confirmed.item(row) else "inferred",
            split=None if split is None or split == NO_SPLIT else SPLIT_NAMES[split],
            checked=snapshot.checked.item(row),
            imported_as=imported_as,
            changed=imported is not None and imported.class_id != class_id,
            metadata=metadata,
            is_excluded=is_excluded or split == NO_SPLIT,
            parent_name=self.parents.get(class_id),
        )

    def iter_labels(
        self, images: Iterable[ListedImage], label_filter: LabelFilter
    ) -> Iterator[ImageLabel]:
        """Yield the labels of `images` that pass `label_filter`."""
        labels = (self.get_label(image_id, url, row, image_id) for image_id, url, row in images)
        return filter(label_filter.accepts_label, labels)

    def iter_photos(self, regions: Iterable[Region]) -> Iterator[Photo]:
        """Group `regions`, which are ordered by task, into photos with all their labels."""
        for task_id, task_regions in groupby(regions, attrgetter("task_id")):
            photo = [
                (region, self.get_label(task_id, region.url, region.row, region.image))
                for region in task_regions
            ]
            if not all(label.is_excluded for _, label in photo):
                yield photo

    def iter_filtered_photos(
        self, regions: Iterable[Region], label_filter: LabelFilter
    ) -> Iterator[Photo]:
        """Yield `iter_photos` with only the regions that pass `label_filter`."""
        for photo in self.iter_photos(regions):
            matching = [
                (region, label) for region, label in photo if label_filter.accepts_label(label)
            ]
            # A test photo that lacked some of its boxes would count correct detections as wrong.
            if matching and not any(label_filter.is_unchecked_holdout(label) for _, label in photo):
                yield matching

    def _get_metadata(self, image_id: int | None) -> tuple[dict[str, str | None], bool]:
        """Return an image's metadata, and whether that fails the conditions `where`."""
        if self.metadata is None or image_id is None:
            return {}, False
        index = self.metadata.get_index(image_id)
        mask = self._where_mask
        is_match = mask is None or (index is not None and mask.item(index))
        return self.metadata.get_values(index), not is_match


def get_photo_split(photo: Photo) -> str | None:
    """Return the most held-out split of the photo's regions, or None if they have no split."""
    splits = {label.split for _, label in photo}
    return next((name for name in reversed(SPLIT_NAMES) if name in splits), None)


def get_photo_metadata(photo: Photo) -> dict[str, str | None]:
    """Return the non-empty metadata of a photo, without the track id of its first region."""
    region, label = photo[0]
    return {
        column: value
        for column, value in label.metadata.items()
        if value and (column, value) != (TRACK_COLUMN, region.track_id)
    }


def wait_for_pending_regions(project: Project) -> None:
    """Wait, with a timeout, until a few new or resized regions have features and labels."""
    deadline = time.monotonic() + PENDING_TIMEOUT_SECONDS
    pool = project.pool
    # An edit that was submitted a moment ago has not been polled yet.
    if pool.regions and not pool.problem and pool.get_counts().waiting <= MAX_PENDING_REGIONS:
        project.sync_source(PENDING_TIMEOUT_SECONDS)
    while pool.regions and not pool.problem and time.monotonic() < deadline:
        pending_count = pool.get_counts().waiting + pool.row_count
        pending_count -= len(project.get_snapshot().labels)
        if not 0 < pending_count <= MAX_PENDING_REGIONS:
            return
        time.sleep(0.1)

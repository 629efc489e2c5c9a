"""A pool of regions. To the rest of bfal each is an image, with an image id of its own."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

from ml_backend.errors import BfalError
from ml_backend.images.shapes import Shape
from ml_backend.json_objects import Json
from ml_backend.pool import region_merging
from ml_backend.pool.image_table import ImageTable, SourceTask, UnreadableImage
from ml_backend.pool.listing import (
    MAX_IMAGES,
    TaskListing,
    TaskSource,
    encode_task_fields,
    get_image_url,
)
from ml_backend.pool.region_merging import MergedRegion
from ml_backend.studio.templates import ImageTags

# A task can hold a hundred regions for each annotator.
TASK_PAGE_SIZE = 100
MAX_REGIONS_PER_TASK = 10_000

_SELECT_REGIONS = """SELECT image, task_id, region_id, images.url, images.shape, result, items.row,
        width, height
    FROM regions JOIN images ON image = images.image_id
    LEFT JOIN items ON items.row = images.row AND state = 'embedded'
    WHERE state != 'deleted'"""


class Region(NamedTuple):
    image: int
    task_id: int
    id: str
    url: str  # of the photo
    shape: Shape
    result: Json  # its geometry, as Label Studio has it
    row: int | None
    size: tuple[int, int] | None  # of the upright photo, once that is read

    @property
    def track_id(self) -> str | None:
        """The id that a tracker or a box file gave this object in all of its frames."""
        track_id: str | None = self.result.get("meta", {}).get("track_id")
        return track_id


class _SourceTaskTable(ImageTable):
    """The source tasks as last listed. Deleting a task also deletes its regions."""

    def __init__(self, regions: ImageTable) -> None:
        (regions.directory / "tasks").mkdir(exist_ok=True)
        super().__init__(regions.directory / "tasks")
        self._regions = regions

    def delete_images(self, task_ids: Iterable[int]) -> None:
        task_ids = list(task_ids)
        image_ids = (_get_image_ids(self._regions, task_id) for task_id in task_ids)
        self._regions.delete_images(chain.from_iterable(image_ids))
        with self._regions.database.transaction() as connection:
            connection.executemany("DELETE FROM predicted WHERE task_id = ?", zip(task_ids))
        super().delete_images(task_ids)


class RegionListing(TaskListing):
    """Synchronizes `table` with the regions of the source project's tasks."""

    def __init__(self, table: ImageTable, source: TaskSource) -> None:
        super().__init__(_SourceTaskTable(table), source)
        self._images = table
        self._database = table.database
        self._image_tags: ImageTags | None = None
        self._prediction_count: int | None = None

    def get_source_ids(self, image_id: int) -> tuple[int, str | None]:
        """Return the id of a region's task, and the region's id within that task."""
        query = (
            "SELECT task_id, region_id FROM regions JOIN images ON image = image_id WHERE image = ?"
        )
        return next(iter(self._database.execute(query, image_id)), (image_id, None))

    def describe_unreadable(self, image: UnreadableImage) -> UnreadableImage:
        """Return `image` with its source task's id, and the region's id in the reason."""
        task_id, region_id = self.get_source_ids(image.task_id)
        return UnreadableImage(task_id, image.url, f"region {region_id}: {image.reason}")

    def get_task_regions(self, task_id: int) -> list[Region]:
        """Return the current regions of a source task."""
        query = f"{_SELECT_REGIONS} AND task_id = ? AND images.shape != '' ORDER BY image"
        return list(map(_parse_region, self._database.execute(query, task_id)))

    def iter_regions(self) -> Iterator[Region]:
        """Yield all regions in order of task, from one consistent state."""
        return map(_parse_region, self._database.iter_rows(f"{_SELECT_REGIONS} ORDER BY image"))

    @property
    def task_count(self) -> int:
        return self._table.get_counts().images

    @property
    def revision(self) -> int:
        """A counter that increases whenever a region or its labels may have changed."""
        return int(self._database.get_metadata("regions listed") or 0)

    def iter_human_labels(self) -> Iterator[tuple[int, str, list[Json]]]:
        """Yield each region's image id, drawing control and `MergedRegion.human_labels`."""
        query = """SELECT image, json_extract(result, '$.from_name'), human_labels
            FROM regions JOIN images ON image = image_id WHERE state != 'deleted'"""
        for image_id, control, human_labels in self._database.iter_rows(query):
            yield image_id, control, json.loads(human_labels)

    def _sync_tasks(self) -> bool:
        has_changed = super()._sync_tasks()
        # A bulk import or deletion of predictions does not update the tasks' times.
        prediction_count = self._studio.count_predictions(self._project)
        if prediction_count != self._prediction_count:
            query = "SELECT total(predictions) FROM predicted"
            if prediction_count != self._database.fetch_value(query):
                self._table.database.set_metadata("updated_at", "")
                has_changed |= super()._sync_tasks()
            self._prediction_count = prediction_count
        if has_changed:
            self._database.set_metadata("regions listed", self.revision + 1)
        return has_changed

    def _iter_tasks(self, **filters: Any) -> Iterator[SourceTask]:
        """Yield the matching tasks, and store their regions on the way."""
        if self._image_tags is None:
            template = self._studio.get_label_config(self._project)
            self._image_tags = ImageTags.from_template(template, self._field)
        include = ("data", "created_at", *region_merging.TASK_FIELDS)
        filters["page_size"] = min(filters["page_size"], TASK_PAGE_SIZE)
        tasks = self._studio.iter_tasks(self._project, include=include, **filters)
        for page in batched(tasks, TASK_PAGE_SIZE):
            self._raise_if_stopped()
            regions_by_photo = {}
            for task in page:
                url = get_image_url(task["data"], self._field)
                fields = encode_task_fields(task["data"], self._field)
                photo = SourceTask(task["id"], url, task["created_at"], fields=fields)
                regions_by_photo[photo] = region_merging.merge_task_regions(task, self._image_tags)
            self._store_regions(regions_by_photo)
            counts = [(task["id"], len(task.get("predictions", ()))) for task in page]
            self._database.execute_many("REPLACE INTO predicted VALUES (?, ?)", counts)
            if self._images.get_counts().images > MAX_IMAGES:
                raise BfalError(f"project {self._project} has more than {MAX_IMAGES:,} regions")
            yield from regions_by_photo

    def _store_regions(self, regions_by_photo: dict[SourceTask, list[MergedRegion]]) -> None:
        """Replace the stored regions of each photo."""
        images = []
        deleted_ids: set[int] = set()
        with self._database.transaction():
            for photo, regions in regions_by_photo.items():
                image_ids = self._assign_image_ids(photo.id, regions)
                deleted_ids |= set(_get_image_ids(self._images, photo.id)) - set(image_ids)
                for image_id, region in zip(image_ids, regions, strict=True):
                    fields = (region.result, region.human_labels, region.predicted_labels)
                    statement = "REPLACE INTO regions VALUES (?, ?, ?, ?, ?)"
                    self._database.execute(statement, image_id, region.id, *map(json.dumps, fields))
                    shape = str(region.shape)
                    images.append(photo._replace(id=image_id, shape=shape, region_task_id=photo.id))
        self._images.delete_images(deleted_ids)
        self._images.upsert_tasks(images)

    def _assign_image_ids(self, task_id: int, regions: list[MergedRegion]) -> list[int]:
        """Return an image id for each of a task's regions. Known regions keep theirs.

        Each task has its own range of ids, so that they seldom change when the cache is rebuilt.
        The id of a deleted region is reused only when that range is exhausted.
        """
        if len(regions) > MAX_REGIONS_PER_TASK:
            raise BfalError(f"task {task_id} has more than {MAX_REGIONS_PER_TASK:,} regions")
        start = task_id * MAX_REGIONS_PER_TASK
        stop = start + MAX_REGIONS_PER_TASK
        query = "SELECT region_id, image FROM regions WHERE image >= ? AND image < ?"
        known_ids = dict(self._database.execute(query, start, stop))
        used_ids = {known_ids.get(region.id) for region in regions}
        next_id = max(known_ids.values(), default=start - 1) + 1
        candidates = chain(range(next_id, stop), range(start, next_id))
        free_ids = (image_id for image_id in candidates if image_id not in used_ids)
        return [known_ids.get(region.id) or next(free_ids) for region in regions]


def _parse_region(record: Sequence[Any]) -> Region:
    """Convert a result row of `_SELECT_REGIONS`."""
    image_id, task_id, region_id, url, shape, result, row, width, height = record
    size = (width, height) if width else None
    return Region(
        image_id, task_id, region_id, url, Shape.parse(shape), json.loads(result), row, size
    )


def _get_image_ids(table: ImageTable, task_id: int) -> list[int]:
    query = "SELECT image_id FROM images WHERE task_id = ? AND shape != '' AND state != 'deleted'"
    return table.database.fetch_column(query, task_id)

"""Read access to a pool: its images, their items, and pictures of those."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from ml_backend.errors import BfalError, ImageReplacedError
from ml_backend.images import urls
from ml_backend.images.fetch import ImageFetcher, ImageFile
from ml_backend.images.shapes import Shape, encode_region_crop
from ml_backend.pool.display import ImageRenderer, is_copy
from ml_backend.pool.file_watcher import FileWatcher
from ml_backend.pool.image_table import (
    ImageCounts,
    ImageDetails,
    ImageTable,
    ListedImage,
    UnreadableImage,
)
from ml_backend.pool.item_table import ItemTable, StoredItem
from ml_backend.pool.name_index import get_photo_directory
from ml_backend.pool.regions import RegionListing
from ml_backend.studio.client import StudioClient


class PoolContents(ABC):
    """Look up a pool's images and items, and render them.

    In a pool of regions, a `task_id` here is a region's image id: see `get_origin`.
    """

    regions: RegionListing | None

    def __init__(self, cache_directory: Path, studio: StudioClient, fetcher: ImageFetcher) -> None:
        self._studio = studio
        self._fetcher = fetcher
        self._table = ImageTable(cache_directory)
        self.items = ItemTable(self._table)
        self._renderer = ImageRenderer(cache_directory.parent, fetcher, self._fetch_item_file)
        self._watcher = FileWatcher(self._table, fetcher, self._fetch_file)

    @property
    def cache_id(self) -> str:
        """A random string that changes when the cache is lost and created again."""
        return str(self._table.database.get_metadata("cache_id"))

    @property
    def task_count(self) -> int:
        return self.regions.task_count if self.regions else self.get_counts().images

    @property
    def photo_directory(self) -> Path | None:
        """The directory given to `bfal up`, or None for a team's project."""
        return get_photo_directory(self._fetcher.document_root)

    @property
    def revision(self) -> int:
        """A counter that increases whenever an image changes its row or its state."""
        return int(self._table.database.get_metadata("revision"))

    @property
    def listing_revision(self) -> int:
        """A counter that increases whenever tasks have been added or edited."""
        return int(self._table.database.get_metadata("listing_revision"))

    def get_origin(self, image_id: int) -> tuple[int, str | None]:
        """Return an image's task in the source project, and its region's id there or None."""
        return self.regions.get_source_ids(image_id) if self.regions else (image_id, None)

    def get_counts(self) -> ImageCounts:
        """Count the source project's current images. Identical files count separately."""
        return self._table.get_counts()

    def get_item(self, row: int) -> str:
        """Return the name by which the log refers to the item in `row`."""
        return self.items.get_name(row)

    def get_items(self, rows: Iterable[int]) -> list[str]:
        return self.items.get_names(rows)

    def get_row_for_item(self, item: str) -> int | None:
        """Return the row of the item named `item`, or None. Several names can have one row."""
        return self.items.get_row(item)

    def get_row_for_task(self, task_id: int) -> int | None:
        """Return the row of a task's image, or None if it is not embedded yet.

        A deleted task keeps its row until its id is reused.
        """
        return self._table.get_row(task_id)

    def get_item_for_task(self, task_id: int) -> str | None:
        row = self.get_row_for_task(task_id)
        return None if row is None else self.get_item(row)

    def get_stored_item(self, row: int) -> StoredItem:
        return self.items.get_stored_item(row)

    def get_task_id(self, row: int) -> int:
        """Return a live task that shows `row`, or else the last one that did."""
        return self.get_stored_item(row).task_id

    def get_task_ids_for_row(self, row: int) -> list[int]:
        """Return the live tasks that show `row`."""
        return [task_id for task_id, _ in self.items.get_live_tasks(row)]

    def get_duplicate_counts(self) -> dict[int, int]:
        """Return the number of live tasks for each row that has more than one."""
        return self.items.get_duplicate_counts()

    def get_removed_rows(self) -> list[int]:
        """Return the rows that no live, readable task shows."""
        return self.items.get_removed_rows()

    def get_url(self, row: int) -> str:
        return self.get_stored_item(row).url

    def get_display_url(self, row: int, small: bool = False) -> str:
        """Return the URL that a pair task displays. `small` is for the examples beside the sample.

        Raises ImageReplacedError if no task shows the item any more.
        """
        while (item := self.get_stored_item(row)).is_live:
            # There are too many examples to ask a server about each.
            is_remote_example = small and not self._fetcher.get_local_file(item.url)
            is_trusted = is_remote_example or urls.is_immutable(item.url)
            if is_trusted or self._watcher.check_file(item.task_id, item.url, item.etag):
                other_rows = self.items.get_cached_digests(item.url).keys() - {row}
                return self._renderer.get_display_url(item, small, bool(other_rows))
            self._handle_file_change()
        raise ImageReplacedError

    def is_display_url_current(self, row: int, url: str) -> bool:
        """Return whether `row` is in the pool, and an earlier `get_display_url` still shows it."""
        browser_urls = [browser_url for _, browser_url in self.items.get_live_tasks(row)]
        return bool(browser_urls) and (is_copy(url) or url in browser_urls or None in browser_urls)

    def get_thumbnail(self, row: int) -> bytes:
        """Return an upright JPEG. Raises BfalError if it is not cached and the file is missing."""
        return self._renderer.get_thumbnail(self.get_stored_item(row))

    def get_cached_thumbnail(self, row: int) -> bytes | None:
        """Return `get_thumbnail(row)` if that needs no rendering, or None."""
        return self._renderer.get_cached_thumbnail(self.get_stored_item(row))

    def render_view(self, row: int, side: int) -> bytes:
        """Return an upright JPEG that fits in a square of `side` pixels."""
        return self._renderer.render_view(self.get_stored_item(row), side)

    def iter_images(self) -> Iterator[ListedImage]:
        """Yield (task id, URL, row or None) of every image, by id, from one consistent state."""
        return self._table.iter_images()

    def list_image_details(self) -> list[ImageDetails]:
        """Return the values from which each image's metadata is derived, by image id."""
        return self._table.list_details()

    def get_digests(self) -> dict[str, str]:
        """Return the item's digest for the URL of each file that has been read."""
        return self._table.get_digests()

    def get_unreadable_images(self, limit: int | None = None) -> list[UnreadableImage]:
        images = self._table.get_unreadable_images(limit)
        return list(map(self.regions.describe_unreadable, images)) if self.regions else images

    def get_unreadable_ids(self) -> set[int]:
        """Return the ids of the images or regions that cannot be read."""
        return {image.task_id for image in self._table.get_unreadable_images(None)}

    def fetch_image(self, task_id: int) -> bytes:
        """Return a task's original file, or for a region its crop as a JPEG."""
        if (image := self._table.get_image(task_id)) is None:
            raise BfalError(f"the pool has no task {task_id}")
        data = self.fetch_photo(image.url)
        return encode_region_crop(data, Shape.parse(image.shape)) if image.shape else data

    def fetch_photo(self, url: str) -> bytes:
        """Return the whole original file at `url`."""
        return self._fetch_file(url).data

    def _fetch_file(self, url: str, known_etag: str = "") -> ImageFile:
        return self._fetcher.fetch_file(url, self._get_auth_headers([url]), known_etag)

    def _fetch_item_file(self, item: StoredItem) -> ImageFile:
        """Fetch the file of `item`. Raises ImageReplacedError if that has changed."""
        file = self._fetch_file(item.url)
        if file.digest in (item.digest, item.file_digest) or (item.digest is None and item.is_live):
            return file
        if item.is_live:
            self._watcher.record_change(item.task_id)
            self._handle_file_change()
        raise ImageReplacedError

    def _get_auth_headers(self, image_urls: Iterable[str]) -> dict[str, str]:
        requires_token = any(map(self._fetcher.requires_token, image_urls))
        return self._studio.get_auth_headers() if requires_token else {}

    @abstractmethod
    def _handle_file_change(self) -> None:
        """Have the file that was just marked as changed read again soon."""

"""Create a Label Studio task for each page in the outbox, and close or delete withdrawn tasks.

A task is never edited, since it may be on a screen. A browser that holds a deleted task is stuck on
a 404, so a withdrawn task that may be on a screen is only closed: Label Studio no longer serves it,
but still accepts its answer.
"""

import base64
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ml_backend.errors import BfalError, ImageError, ImageReplacedError
from ml_backend.images.urls import is_inline
from ml_backend.json_objects import Json
from ml_backend.periodic_thread import PeriodicThread
from ml_backend.pool import Pool
from ml_backend.project.metadata_reader import MetadataReader
from ml_backend.project.queue import LatencyWindow, PageQueue, PendingPage
from ml_backend.project.recording import unlink_tasks
from ml_backend.settings import Options
from ml_backend.store import Store
from ml_backend.studio.client import StudioClient, StudioError
from ml_backend.studio.formats import FORMATS
from ml_backend.studio.formats.tiles import TileImage
from ml_backend.studio.pairs import (
    MAX_EXAMPLES,
    WITHDRAWN,
    PairTask,
    build_page_data,
    build_pair_data,
    build_region_data,
    truncate_data_urls,
)

IDLE_INTERVAL_SECONDS = 60.0
# Label Studio releases a task's lock after a day.
TASK_LOCK_SECONDS = 24 * 3600
_ANNOTATION_COUNT_FIELDS = ("total_annotations", "cancelled_annotations")


class Sender:
    """The sender thread, which keeps a slow Label Studio from delaying the learner.

    It calls `on_failure` after a request that may or may not have created tasks.
    """

    def __init__(
        self,
        studio: StudioClient,
        project_id: int,
        store: Store,
        pool: Pool,
        queue: PageQueue,
        metadata: MetadataReader,
        get_options: Callable[[], Options],
        on_failure: Callable[[], None],
    ) -> None:
        self._studio = studio
        self._project_id = project_id
        self._store = store
        self._pool = pool
        self._queue = queue
        self._metadata = metadata
        self._get_options = get_options
        self._on_failure = on_failure
        self.latency = LatencyWindow()
        self.thread = PeriodicThread(f"project {project_id}, sender")
        self.thread.add_step(f"project {project_id}, sending pages", self._run_step)

    def _run_step(self) -> float:
        """Send pages, then sync withdrawals. Return the seconds until the next step."""
        policy = self._queue.get_policy()
        if policy is None:
            return IDLE_INTERVAL_SECONDS
        # A request now would slow down the page that the annotator is loading.
        delay = policy.get_send_delay()
        if delay > 0 and policy.can_delay_send(self._store.pairs.list_open_tasks()):
            return delay
        count = self._queue.count_sendable_pages()
        if count == 0:
            delay = IDLE_INTERVAL_SECONDS
        elif count > 1 or delay <= 0:  # A single missing page can wait out the delay.
            self._send_pages(count)
            delay = 0.0
        # After sending, so that a withdrawal never leaves the queue empty.
        self._sync_withdrawals(policy.member_count)
        return delay

    def _send_pages(self, count: int) -> None:
        """Create tasks for up to `count` pages of the outbox."""
        started_at = time.monotonic()
        try:
            pages = []
            task_data = []
            for pending in self._queue.begin_send(count):
                with suppress(ImageError):  # The file has just changed, and the pool now knows.
                    page, data = self._render_page(pending)
                    pages.append(page)
                    task_data.append(data)
            task_ids = self._studio.import_tasks(self._project_id, task_data) if pages else []
            self._queue.commit_send(dict(zip(task_ids, pages, strict=True)))
        except Exception:
            self._queue.abort_send()
            self._on_failure()
            raise
        self.latency.record_duration(started_at)

    def _render_page(self, pending: PendingPage) -> tuple[PairTask, Json]:
        """Return the page with its displayed URLs, and its task data. Raises ImageError."""
        page = pending.page
        query_item, sample_item = page.items
        urls = {
            query_item: self._pool.get_display_url(self._get_row(query_item, page.query)),
            sample_item: self._pool.get_display_url(self._get_row(sample_item, page.sample)),
        }
        example_urls = {
            item: self._pool.get_display_url(row, small=True)
            for item in pending.example_items[:MAX_EXAMPLES]
            if (row := self._pool.get_row_for_item(item)) is not None
        }
        data = build_pair_data(
            page,
            urls[query_item],
            urls[sample_item],
            example_urls=list(example_urls.values()),
            example_items=list(example_urls),
            instruction=self._get_options().instruction,
            sample_name=pending.sample_names.get(sample_item),
            class_names=pending.class_names,
            progress=pending.progress,
        )
        data |= build_region_data("query", page.query, *self._pool.get_origin(page.query))
        data |= build_region_data("sample", page.sample, *self._pool.get_origin(page.sample))

        images = self._render_tiles(pending)
        tile_side = FORMATS[page.format].tile_side if images else None
        for side, image_id in (("query", page.query), ("sample", page.sample)):
            if side != tile_side:
                data[f"{side}_caption"] = self._add_metadata(data[f"{side}_caption"], image_id)
        if not images:
            shown = truncate_data_urls(urls | example_urls)
            return replace(page, shown=shown, format="pair", tiles=()), data
        page_format = FORMATS[page.format]
        has_query_tiles = page_format.tile_side == "query"
        for tile, image in zip(page.tiles, images, strict=True):
            urls[tile.query_item if has_query_tiles else tile.sample_item] = image.url
        if has_query_tiles:
            urls |= example_urls
        data |= page_format.build_task_data(data, images)
        data |= build_page_data(page.format, page.tiles, urls)
        return replace(page, shown=truncate_data_urls(urls)), data

    def _render_tiles(self, pending: PendingPage) -> list[TileImage]:
        """Return an image for each tile. The list is empty if the page must be sent as a pair."""
        pool = self._pool
        images = []
        for tile in pending.page.tiles:
            if FORMATS[pending.page.format].tile_side == "query":
                row = self._get_row(tile.query_item, tile.query)
                caption = self._add_metadata("", tile.query)
            else:
                row = self._get_row(tile.sample_item, tile.sample)
                name = pending.sample_names.get(tile.sample_item, "")
                caption = self._add_metadata(name, tile.sample)
            url = pool.get_display_url(row, small=True)
            if pool.regions and not is_inline(url):
                url = pool.get_display_url(row)  # An enlarged region is shown beside its photo.
            try:
                jpeg = pool.get_thumbnail(row)
            except ImageReplacedError:
                raise
            except BfalError, OSError:
                return []  # The browser may still be able to load the pair's images.
            thumbnail = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            images.append(TileImage(thumbnail, url, caption, tile.expected))
        return images

    def _add_metadata(self, caption: str, image_id: int) -> str:
        return " · ".join(filter(None, [caption, self._metadata.describe_image(image_id)]))

    def _get_row(self, item: str, image_id: int) -> int:
        """Return the row of `item`. Raises ImageReplacedError if `image_id` no longer shows it."""
        row = self._pool.get_row_for_item(item)
        if row is None or self._pool.get_task_id(row) != image_id:
            raise ImageReplacedError
        return row

    def _sync_withdrawals(self, member_count: int) -> None:
        """Close or delete the withdrawn tasks that Label Studio still serves."""
        pairs = self._store.pairs
        if not pairs.get_unsynced_withdrawals():
            return
        self._delete_withdrawn_tasks(member_count)
        for task_id, reason in pairs.get_unsynced_withdrawals().items():
            fields = {"is_labeled": True, "meta": {WITHDRAWN: reason}}
            try:
                self._studio.patch(f"/api/tasks/{task_id}/", json=fields)
            except StudioError as error:
                if error.status != 404:
                    raise
            pairs.mark_closed(task_id)

    def _delete_withdrawn_tasks(self, member_count: int) -> None:
        """Delete the unshowable, surplus and long-closed tasks that cannot be on a screen."""
        pairs = self._store.pairs
        unsynced = pairs.get_unsynced_withdrawals()
        expired = pairs.list_withdrawn_tasks(closed_before=time.time() - TASK_LOCK_SECONDS)
        candidates = {task_id for task_id, reason in unsynced.items() if reason != "settled"}
        candidates.update(task.id for task in expired)
        if not candidates:
            return
        # Fetched again, since a task may have an annotation that has not been recorded yet.
        task_ids = [*candidates, *unsynced, *(task.id for task in pairs.list_open_tasks())]
        tasks = self._studio.iter_tasks(
            self._project_id, include=_ANNOTATION_COUNT_FIELDS, ids=task_ids
        )
        unanswered = [
            task["id"] for task in tasks if not any(map(task.get, _ANNOTATION_COUNT_FIELDS))
        ]
        served = [
            task_id for task_id in unanswered if task_id in unsynced or task_id not in candidates
        ]
        on_screen = self._find_possibly_displayed(served, member_count)
        task_ids_to_delete = sorted(candidates.intersection(unanswered) - on_screen)
        self._studio.delete_tasks(self._project_id, task_ids_to_delete)
        unlink_tasks(self._store, task_ids_to_delete)

    def _find_possibly_displayed(self, served: Sequence[int], member_count: int) -> set[int]:
        """Return those of the ordered task ids `served` that an annotator may have on screen.

        Each member holds one task, and may move on to the next while this step runs.
        """
        pairs = self._store.pairs
        window = 2 * member_count + 1
        tasks = filter(None, map(pairs.get_task, served))
        never_answered = [task.id for task in tasks if not task.is_reopened]
        last_answered_id = pairs.get_last_answered_task_id()
        held_count = sum(task_id < last_answered_id for task_id in never_answered)
        return {*served[:window], *never_answered[: held_count + window]}

"""The pool: a source project's images and their features, kept up to date in the background."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ml_backend.embedding import PIXELS, EmbeddingModel, find_model
from ml_backend.embedding.batch import Batch, ImageRequest
from ml_backend.embedding.encoder import Features, encode
from ml_backend.embedding.workers import Workers
from ml_backend.errors import BfalError
from ml_backend.images.fetch import ImageFetcher
from ml_backend.periodic_thread import PeriodicThread
from ml_backend.pool import own_features
from ml_backend.pool.contents import PoolContents
from ml_backend.pool.format1 import is_upgrade_pending, upgrade_format1_cache
from ml_backend.pool.image_table import ImageCounts
from ml_backend.pool.intake import Intake
from ml_backend.pool.listing import TaskListing, TaskSource
from ml_backend.pool.pipeline import EmbeddingPipeline, PipelineHooks
from ml_backend.pool.regions import RegionListing
from ml_backend.pool.stages import EmbeddingProgress, StageList, find_model_by_identity
from ml_backend.studio.client import StudioClient, StudioError

# The step may be reading a large features file.
EMBEDDING_JOIN_TIMEOUT_SECONDS = 60
# Each retry starts the worker processes again.
MAX_EMBEDDING_RETRY_SECONDS = 30
# `start` scans the files of a pool up to this size itself, and leaves a larger one to its thread.
MAX_IMAGES_FOR_INITIAL_SCAN = 50_000
# The rounding of 8-bit weights differs between processors, and moves a vector by less than this.
ENCODER_TOLERANCE = 0.15
SYNC_POLL_SECONDS = 0.05
_REGIONS_SUFFIX = "-regions"


class Pool(PoolContents):
    """The images and their features. An item's row is the same under every model. Thread-safe.

    Two threads keep the pool up to date, and a project may add steps to them before `start`:
    `source_sync` lists tasks and watches files, and `embedding` runs the embedding pipeline.
    """

    def __init__(
        self,
        directory: Path,
        studio: StudioClient,
        source_project: int,
        *,
        image_field: str | None = None,
        model: str | EmbeddingModel | None = None,
        resolution: int | None = None,
        features: Path | None = None,
        document_root: Path | None = None,
        regions: bool = False,
    ) -> None:
        """Open or create the cache below `directory`. The keywords are a project's options."""
        self.directory = directory
        self.image_field = image_field
        # The images stay in the pool then, so that exports remain complete.
        self.is_source_deleted = False
        self._features_path = features
        self._own_feature_blocks = own_features.read_feature_blocks(features) if features else None
        # The model that the pool uses once embedding has finished. None for a user's own features.
        self.final_model: EmbeddingModel | None = None
        if features:
            cache_directory = directory / own_features.get_file_identity(features)
        else:
            model = model if isinstance(model, EmbeddingModel) else find_model(model, resolution)
            self.final_model = model
            cache_directory = _find_cache_directory(directory, model, regions)
        fetcher = ImageFetcher(studio.url, source_project, document_root)
        if is_upgrade_pending(cache_directory):
            old_model = _find_cache_model(cache_directory, self.final_model)
            encode_file = partial(encode, old_model) if old_model else None
            tolerance = _get_tolerance(old_model)
            upgrade_format1_cache(
                cache_directory, studio, fetcher, image_field, encode_file, tolerance
            )
        super().__init__(cache_directory, studio, fetcher)

        self._stage_list = StageList(self._table, self.final_model)
        first_features = self._stage_list.first_features
        self._intake = Intake(
            self._table, fetcher, first_features, _get_tolerance(self.final_model)
        )
        hooks = PipelineHooks(
            self._make_batch, self._renderer.save_renderings, self._import_features
        )
        self._pipeline = EmbeddingPipeline(self._intake, self._stage_list, hooks)

        name = f"source project {source_project}"
        self.source_sync = PeriodicThread(f"{name}, sync")
        self._listing_step = self.source_sync.add_step(f"{name}, listing", self._sync_listing)
        self._watcher_step = self.source_sync.add_step(f"{name}, watching files", self._watch_files)
        self.embedding = PeriodicThread(f"{name}, embedding")
        self._embedding_step = self.embedding.add_step(
            "embedding", self._run_pipeline, MAX_EMBEDDING_RETRY_SECONDS
        )
        source = TaskSource(studio, source_project, image_field, self.source_sync.raise_if_stopped)
        self.regions = RegionListing(self._table, source) if regions else None
        self._listing = self.regions or TaskListing(self._table, source)
        self._listed_event = threading.Event()
        self._on_change: Callable[[], None] = lambda: None
        self._notified_state = self._get_state()

    def start(self, on_change: Callable[[], None] = lambda: None) -> None:
        """Start both threads. They call `on_change` when tasks, rows or features have changed."""
        self._on_change = on_change
        if self.get_counts().images <= MAX_IMAGES_FOR_INITIAL_SCAN:
            self._watcher.scan_disk()
        self.source_sync.start()
        self.embedding.start()

    def stop(self) -> None:
        self.embedding.stop(EMBEDDING_JOIN_TIMEOUT_SECONDS)
        self.source_sync.stop()
        self.embedding.join()
        self._pipeline.close()
        self.source_sync.join()

    def request_sync(self) -> None:
        """Check soon for added, edited and deleted tasks."""
        self._listing_step.wake_up()

    def sync_tasks(self) -> None:
        """Check for added, edited and deleted tasks now, in the caller's thread."""
        if self._listing.sync_tasks():
            self._notify_change()
            self._embedding_step.wake_up()

    def wait_until_synced(self, timeout: float) -> bool:
        """Check for changed tasks, and wait until all images have rows.

        Returns False after `timeout` seconds, if the check fails, or if the pool is not started.
        """
        deadline = time.monotonic() + timeout
        if not (self.source_sync.is_running and self._listing_step.wait_for_run(timeout)):
            return False
        while self.get_counts().waiting or self.row_count < self.items.get_count():
            if time.monotonic() > deadline:
                return False
            time.sleep(SYNC_POLL_SECONDS)
        return True

    def prioritize_tasks(self, task_ids: Iterable[int]) -> None:
        """Embed these images before the others."""
        self._pipeline.prioritize_images(task_ids)

    def embed_all(self, workers: Workers) -> Iterator[ImageCounts]:
        """List the tasks and run the first stage in this thread, instead of calling `start`.

        Yields the counts often. A server on the same cache meanwhile leaves the work to this call.
        """
        with self._pipeline.claim_work():
            self._sync_listing()
            self._watcher.scan_disk()
            for _ in self._pipeline.iter_stage(0, workers):
                yield self.get_counts()

    def improve_all(self, workers: Workers) -> Iterator[None]:
        """Run the later stages in this thread, yielding often. Call it after `embed_all`."""
        with self._pipeline.claim_work():
            for index in range(1, len(self._stage_list.stages)):
                yield from self._pipeline.iter_stage(index, workers)

    @property
    def identity(self) -> str:
        """A string that changes when rows that `get_features` has returned are out of date."""
        return self._stage_list.get_active().features.identity

    @property
    def model(self) -> EmbeddingModel | None:
        """The model that gives the rows of `get_features`, or None for a user's own features."""
        return self._stage_list.get_active().model

    @property
    def problem(self) -> str | None:
        """Why listing or embedding is stuck, or many files are unreachable."""
        path = self._features_path
        problems = (
            own_features.get_change_notice(path, self._table.directory.name) if path else None,
            self._embedding_step.problem,
            self._listing_step.problem,
            self._watcher.problem,
            self._table.database.get_metadata("notice"),
            *(stage.problem for stage in self._stage_list.stages),
        )
        return next(filter(None, problems), None)

    @property
    def is_listed(self) -> bool:
        """Whether the tasks have been requested since the start. Until then they may be stale."""
        return self._listed_event.is_set()

    @property
    def rollback_count(self) -> int:
        """How often since the start Label Studio's database may have been set back."""
        return self._listing.rollback_count

    @property
    def is_fully_read(self) -> bool:
        """Whether each image is unreadable or has features, if only those of an early stage."""
        counts = self.get_counts()
        features = self._stage_list.get_active().features
        has_rows = features.is_complete or features.row_count == self.items.get_count()
        return counts.is_fully_read and has_rows

    @property
    def is_caught_up(self) -> bool:
        """Whether every task and file that changed while bfal was stopped has been read."""
        return self.is_listed and self._watcher.has_scanned_disk and self.is_fully_read

    @property
    def is_final(self) -> bool:
        """Whether every stage of embedding that can run has finished."""
        return self.is_fully_read and self.get_progress() is None

    @property
    def row_count(self) -> int:
        """The number of rows of `get_features`. Later items do not have these features yet."""
        return self._stage_list.get_active().features.row_count

    def get_final_count(self) -> int:
        """Return the number of images that have their final features."""
        return max(self.get_counts().embedded - self._stage_list.count_unfinished_images(), 0)

    def get_progress(self) -> EmbeddingProgress | None:
        """Describe what embedding is doing. Return None once every image has its final features."""
        return self._stage_list.get_progress()

    def get_features(self, start: int = 0) -> Features:
        """Return the rows from `start` on as a read-only memory map, of shape (n, d).

        Its type is float32 or float16, so convert the rows that you compute with.
        """
        return self._stage_list.get_active().features.read_rows(start)

    def get_features_and_blocks(self) -> tuple[Features, tuple[int, ...] | None]:
        """Return `get_features()` and its block widths, or None for one block, of one model."""
        features, model = self._stage_list.get_active()
        return features.read_rows(), model.feature_blocks if model else self._own_feature_blocks

    def get_task_ids(self) -> NDArray[np.int64]:
        """Return `get_task_id` of each row."""
        return self.items.get_image_ids(0, self.row_count)

    def get_source_task_ids(self) -> NDArray[np.int64]:
        """Return the source task of each row. The regions of one photo share theirs."""
        return self.items.get_source_task_ids(0, self.row_count)

    def encode_image(self, data: bytes) -> Features:
        """Return the (d,) features that the image file `data` would have in the pool."""
        if (model := self.model) is None:
            raise BfalError("this project uses its own features, so bfal cannot embed a new image")
        return encode(model, data)

    def _sync_listing(self) -> float:
        try:
            self.sync_tasks()
            self.is_source_deleted = False
        except StudioError as error:
            self.is_source_deleted |= error.status == 404
            raise
        finally:
            self._listed_event.set()
            self._notify_change()
        return self._listing.poll_interval

    def _watch_files(self) -> float:
        delay = self._watcher.run_step(self.source_sync.raise_if_stopped)
        self._notify_change()
        return delay

    def _run_pipeline(self) -> float:
        delay = self._pipeline.run_step()
        self._notify_change()
        return delay

    def _handle_file_change(self) -> None:
        self._watcher_step.wake_up()
        self._embedding_step.wake_up()

    def _import_features(self) -> Iterator[object]:
        if path := self._features_path:
            yield from own_features.import_own_features(
                path, self._intake, self._fetch_file, self.photo_directory
            )

    def _make_batch(self, model: EmbeddingModel, requests: Sequence[ImageRequest]) -> Batch:
        auth_headers = self._get_auth_headers(request.url for request in requests)
        is_first_read = requests[0].known_hashes is not None
        copy_side = self._renderer.copy_side if is_first_read else None
        return Batch(model, self._fetcher, tuple(requests), copy_side, auth_headers)

    def _get_state(self) -> object:
        return (
            self.get_counts(),
            self.row_count,
            self.revision,
            self.identity,
            self.is_source_deleted,
        )

    def _notify_change(self) -> None:
        if (state := self._get_state()) != self._notified_state:
            self._notified_state = state
            self._on_change()


def _find_cache_directory(parent: Path, model: EmbeddingModel, regions: bool) -> Path:
    """Return the cache below `parent` that has the features of `model`, or else the latest one.

    A cache is named after the model that created it, and holds the features of any number of them.
    """
    own_directory = parent / (model.identity + (_REGIONS_SUFFIX if regions else ""))
    candidates = [
        directory
        for directory in (path.parent for path in parent.glob("*/pool.sqlite"))
        if directory.name.endswith(_REGIONS_SUFFIX) == regions
        and not directory.name.startswith("own-")
        and (not is_upgrade_pending(directory) or _find_cache_model(directory, model))
    ]

    def rank_directory(directory: Path) -> tuple[bool, bool, float]:
        has_features = (directory / f"{model.identity}.features").exists()
        modified_at = (directory / "pool.sqlite").stat().st_mtime
        return directory == own_directory, has_features, modified_at

    return max(candidates, key=rank_directory, default=own_directory)


def _find_cache_model(directory: Path, model: EmbeddingModel | None) -> EmbeddingModel | None:
    """Return the model that created the cache in `directory`, if it is built in or like `model`."""
    return find_model_by_identity(directory.name, [model] if model else [])


def _get_tolerance(model: EmbeddingModel | None) -> float:
    """Return the maximum distance between two vectors of one picture, relative to their norm."""
    return 0 if model is None or model.name == PIXELS else ENCODER_TOLERANCE

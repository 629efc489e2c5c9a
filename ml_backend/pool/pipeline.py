"""The embedding pipeline: sends the images that are due through each stage, in worker processes."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from filelock import FileLock, Timeout

from ml_backend.embedding import EmbeddingModel
from ml_backend.embedding.batch import Batch, EmbeddedImage, FailedImage, ImageOutcome, ImageRequest
from ml_backend.embedding.workers import LocalWorkers, Workers
from ml_backend.errors import BfalError
from ml_backend.pool.intake import Intake, Job
from ml_backend.pool.stages import Stage, StageList

# A photo with more regions than this is decoded again for the rest, so that memory stays bounded.
MAX_REGIONS_PER_BATCH = 400
IDLE_SECONDS = 0.5
RESULT_TIMEOUT_SECONDS = 0.2
# After a batch in which every image failed, since their server is probably down.
FAILED_BATCH_DELAY_SECONDS = 1.0
CLAIM_TIMEOUT_SECONDS = 3

# `Intake` reads new images with the first stage's model. A `Stage` embeds existing items.
JobSource = Intake | Stage


class PipelineHooks(NamedTuple):
    """What the pipeline needs from its pool."""

    make_batch: Callable[[EmbeddingModel, Sequence[ImageRequest]], Batch]
    # Caches the JPEGs for browsers that were made of the image at a URL.
    save_renderings: Callable[[str, EmbeddedImage], None]
    # For a pool without stages: gives the due images their rows, and yields after each batch.
    import_features: Callable[[], Iterator[object]]


class EmbeddingPipeline:
    """Runs in the background through `run_step`, or in the caller's thread through `iter_stage`."""

    def __init__(self, intake: Intake, stage_list: StageList, hooks: PipelineHooks) -> None:
        self._intake = intake
        self._table = intake.table
        self._stage_list = stage_list
        self._stages = stage_list.stages
        self._hooks = hooks
        self._priority_ids: set[int] = set()
        self._priority_lock = threading.Lock()
        self._has_reset_retries = False
        self._background_run: Generator[None] | None = None

    def prioritize_images(self, image_ids: Iterable[int]) -> None:
        """Read these images before the others. Does not wait for the database."""
        with self._priority_lock:
            self._priority_ids.update(image_ids)

    def run_step(self) -> float:
        """Do a fraction of a second of background work. Return the seconds until the next call."""
        if not self._has_reset_retries:
            self._reset_retries()
        self._complete_stages(self._stages, suspend_on_error=True)
        if self._is_claimed():
            self._stop_background_run()
            return IDLE_SECONDS
        run = self._background_run or self._iter_background_work()
        # A generator that raises is finished, so the next call starts a new one.
        self._background_run = None
        for _ in run:
            self._background_run = run
            return 0
        return IDLE_SECONDS

    def close(self) -> None:
        """End the worker processes and downloads, after the last `run_step`."""
        for stage in self._stages:
            stage.download.stop()
        with suppress(ValueError):  # The step is still running, and its thread ends with bfal.
            self._stop_background_run()

    @contextmanager
    def claim_work(self) -> Iterator[None]:
        """Make a server on the same cache leave the embedding to the caller."""
        try:
            claim = self._get_lock("claim").acquire(timeout=CLAIM_TIMEOUT_SECONDS)
        except Timeout:
            raise BfalError("another `bfal embed` is running on this project") from None
        with claim:
            yield

    def iter_stage(self, index: int, workers: Workers) -> Iterator[None]:
        """Finish the stage `index` in this thread, yielding often. Stage 0 reads new images too."""
        stages = self._stages[index : index + 1]
        self._reset_retries()
        if index:
            stages[0].check_disk_space()
        sources: list[JobSource] = [*stages] if index else [self._intake, *stages]
        while True:
            yield from self._iter_batches(workers, lambda: sources, suspend_on_error=False)
            counts = self._table.get_counts()
            is_complete = self._complete_stages(stages, suspend_on_error=False)
            if (index or not counts.waiting) and (is_complete or not counts.embedded):
                return
            time.sleep(IDLE_SECONDS)

    def _reset_retries(self) -> None:
        """Retry all failed images, which may have been repaired while bfal was stopped."""
        self._table.retry_unreadable_images()
        for stage in self._stages:
            stage.reset_retries()
        self._has_reset_retries = True

    def _complete_stages(self, stages: Sequence[Stage], suspend_on_error: bool) -> bool:
        """Publish each of `stages` that has nothing left to try. Return whether all are done."""
        are_complete = True
        for stage in stages:
            # A later stage would hold back new images, so it starts to count only after them.
            is_early = stage.base and self._intake.get_due_jobs(1) and suspend_on_error
            if not stage.features.is_complete and (is_early or stage.is_suspended):
                are_complete = False
                continue
            with self._handle_errors(stage, suspend_on_error):
                are_complete &= stage.complete_features(self._stage_list.get_fallback(stage))
        self._stage_list.record_use()
        return are_complete

    def _iter_background_work(self) -> Generator[None]:
        if not any(source.get_due_jobs(1) for source in self._select_sources()):
            return
        # Of the projects that share this cache and model, one embeds and the others follow.
        with suppress(Timeout), self._get_lock("work"), closing(LocalWorkers()) as workers:
            yield from self._iter_batches(workers, self._select_sources, suspend_on_error=True)

    def _select_sources(self) -> list[JobSource]:
        """Return the sources that may run now. They take turns."""
        sources: list[JobSource] = [self._intake]
        for stage in self._stages:
            is_ready = False
            if not stage.is_suspended:
                with self._handle_errors(stage, suspend_on_error=True):
                    is_ready = stage.prepare_model()
            # The first model has priority for as long as annotators work with its features.
            has_priority = stage.base is None or stage.features.is_complete
            if is_ready and (has_priority or not any(s.get_due_jobs(1) for s in sources)):
                sources.append(stage)
        return sources

    def _iter_batches(
        self, workers: Workers, get_sources: Callable[[], list[JobSource]], suspend_on_error: bool
    ) -> Iterator[None]:
        """Keep `workers` busy until no source has a due job, and store the results."""
        self._apply_priorities()
        if not self._stages:
            for _ in self._hooks.import_features() if self._intake.get_due_jobs(1) else ():
                yield
                self._apply_priorities()
            return
        running: dict[Future[list[ImageOutcome]], tuple[JobSource, list[Job]]] = {}
        resume_at = 0.0
        batch_count = 0
        while True:
            if len(running) < workers.capacity and time.monotonic() >= resume_at:
                sources = get_sources()
                offset = batch_count % len(sources)
                for source in sources[offset:] + sources[:offset]:
                    free_count = workers.capacity - len(running)
                    for jobs in _get_batches(source, free_count, running.values()):
                        running[workers.submit_batch(self._make_batch(source, jobs))] = source, jobs
                        batch_count += 1
                if not running:
                    return
            if not running:
                time.sleep(RESULT_TIMEOUT_SECONDS)
            for future in wait(running, RESULT_TIMEOUT_SECONDS, FIRST_COMPLETED).done:
                source, jobs = running.pop(future)
                with self._handle_errors(source, suspend_on_error):
                    outcomes = future.result()
                    self._record_batch(source, jobs, outcomes)
                    if all(isinstance(o, FailedImage) and o.is_transient for o in outcomes):
                        resume_at = time.monotonic() + FAILED_BATCH_DELAY_SECONDS
            yield
            self._apply_priorities()

    def _make_batch(self, source: JobSource, jobs: Sequence[Job]) -> Batch:
        stage = source if isinstance(source, Stage) else self._stages[0]
        return self._hooks.make_batch(stage.model, [source.make_request(job) for job in jobs])

    def _record_batch(
        self, source: JobSource, jobs: Sequence[Job], outcomes: Sequence[ImageOutcome]
    ) -> None:
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, EmbeddedImage):
                self._hooks.save_renderings(job.url, outcome)
        source.record_outcomes(jobs, outcomes)

    @contextmanager
    def _handle_errors(self, source: JobSource, suspend_on_error: bool) -> Iterator[None]:
        """Suspend a stage that fails, so that the other sources go on."""
        try:
            yield
        except (BfalError, OSError) as error:
            if not (suspend_on_error and isinstance(source, Stage)):
                raise
            source.suspend_after_error(error)

    def _apply_priorities(self) -> None:
        with self._priority_lock:
            image_ids = self._priority_ids
            self._priority_ids = set()
        self._table.prioritize_images(image_ids)

    def _stop_background_run(self) -> None:
        if self._background_run:
            self._background_run.close()
            self._background_run = None

    def _is_claimed(self) -> bool:
        try:
            with self._get_lock("claim"):
                return False
        except Timeout:
            return True

    def _get_lock(self, purpose: str) -> FileLock:
        path = self._table.directory / f"{self._intake.features.name}.{purpose}.lock"
        return FileLock(path, timeout=0, thread_local=False)


def _get_batches(
    source: JobSource, max_count: int, running: Iterable[tuple[JobSource, list[Job]]]
) -> list[list[Job]]:
    """Return up to `max_count` batches of the due jobs of `source` that are not `running`."""
    if max_count <= 0 or not (first_jobs := source.get_due_jobs(1)):
        return []
    running_ids = {job.id for owner, jobs in running if owner is source for job in jobs}
    max_batch_size = MAX_REGIONS_PER_BATCH if first_jobs[0].shape else source.batch_size
    due_jobs = source.get_due_jobs(len(running_ids) + max_count * max_batch_size)
    new_jobs = (job for job in due_jobs if job.id not in running_ids)
    return list(islice(_batch_by_file(new_jobs, source.batch_size), max_count))


def _batch_by_file(jobs: Iterable[Job], batch_size: int) -> Iterator[list[Job]]:
    """Yield batches of `batch_size`, or larger ones where that keeps a photo's regions together."""
    batch: list[Job] = []
    for job in jobs:
        is_same_photo = batch and job.shape and job.url == batch[-1].url
        if len(batch) >= (MAX_REGIONS_PER_BATCH if is_same_photo else batch_size):
            yield batch
            batch = []
        batch.append(job)
    if batch:
        yield batch

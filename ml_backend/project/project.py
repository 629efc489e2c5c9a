"""Assemble the threads of one pair project, behind the interface that other packages use."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from bfal_core import Class, Learner
from ml_backend.embedding.workers import record_answer_time
from ml_backend.json_objects import Json
from ml_backend.periodic_thread import PeriodicThread
from ml_backend.pool import Pool
from ml_backend.project.annotators import AnnotatorDirectory
from ml_backend.project.editor import Editor
from ml_backend.project.estimates import Estimate
from ml_backend.project.fingerprint_sync import restore_fingerprints, save_fingerprints
from ml_backend.project.label_reader import LabelReader
from ml_backend.project.learner_thread import LearnerThread
from ml_backend.project.metadata_reader import MetadataReader
from ml_backend.project.naming import NameSuggester
from ml_backend.project.pair_setup import PAIR_TITLE, SHOWS_PAGES, SOURCE_TITLE, PairProjectSetup
from ml_backend.project.pair_sync import PairProjectSync
from ml_backend.project.polling import Activity
from ml_backend.project.question_scheduler import TO_CHECK
from ml_backend.project.queue import PageQueue, QueueSizePolicy
from ml_backend.project.recording import record_event
from ml_backend.project.sender import Sender
from ml_backend.project.snapshot import Snapshot
from ml_backend.project.status import Health, Status, build_status
from ml_backend.settings import Options, Settings, parse_extra_params
from ml_backend.store import Audit, Draw, RawAnswer, Store
from ml_backend.store.pairs import AnsweredPage
from ml_backend.studio.client import StudioClient
from ml_backend.studio.pairs import CHOICES


class Project:
    """A running pair project. Thread-safe.

    `count_projects` returns the number of projects that share the Label Studio server.
    """

    def __init__(
        self,
        settings: Settings,
        studio: StudioClient,
        id: int,
        store: Store,
        pool: Pool,
        count_projects: Callable[[], int],
    ) -> None:
        self.id = id
        self.studio = studio
        self.store = store
        self.pool = pool
        params = store.options.require_params()
        self.source_project, self.options = parse_extra_params(settings, params)
        self.annotators = AnnotatorDirectory(studio, store)
        self.is_temporary_copy = False  # if so, whatever is stored is lost when it stops
        self._is_offline = False
        self._activity = activity = Activity(count_projects)
        self._queue = queue = PageQueue(store, self._get_options, self._get_queue_size_policy)
        on_change = self.wake_workers

        sync_thread = PeriodicThread(f"project {id}, pair-project sync")
        self._sync = PairProjectSync(sync_thread, studio, id, store, queue, activity, on_change)
        self.setup = PairProjectSetup(sync_thread, studio, settings, id, store, activity, on_change)
        self.metadata = MetadataReader(store, pool, self._get_options)
        self._sender = Sender(
            studio,
            id,
            store,
            pool,
            queue,
            self.metadata,
            self._get_options,
            self._sync.full_sync.wake_up,
        )
        restore_fingerprints(store, pool)
        pool.source_sync.add_step("saving fingerprints", partial(save_fingerprints, store, pool))
        self._labels = LabelReader(
            studio, self.source_project, store, pool, self._get_options, activity, on_change
        )
        self.namer = NameSuggester(
            pool, store, self._get_catalogue_source, lambda: self.classes, on_change
        )
        self._learner = LearnerThread(
            id,
            store,
            pool,
            queue,
            self.namer,
            self.metadata,
            self._get_options,
            self._can_start_learner,
            self._sender.thread.wake_up,
        )
        self.editor = Editor(store, self._learner)
        self._threads = (
            sync_thread,
            self._sender.thread,
            self._learner.thread,
        )

    # For the backend and Label Studio's protocol.

    def start(self, offline: bool = False) -> None:
        """Start the threads. With `offline`, start only the learner, which makes no requests."""
        self._is_offline = offline
        if offline:
            self._learner.thread.start()
            return
        self.pool.start(self.wake_workers)
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop the threads, and close the store."""
        for thread in self._threads:
            thread.stop()
        self._learner.fail_waiting_calls()
        self.namer.text_model.close()
        self.pool.stop()
        for thread in self._threads:
            thread.join()
        self.store.close()

    def wake_workers(self) -> None:
        """Wake the learner, and the sender, which may hold spare pages for a busy learner."""
        self._learner.thread.wake_up()
        self._sender.thread.wake_up()

    def set_options(self, options: Options) -> None:
        """Put `options`, which the caller has saved in the store, into effect."""
        if options != self.options:
            self.options = options
            self._labels.step.wake_up()
            self.metadata.step.wake_up()
            self.setup.step.wake_up()
            self.wake_workers()

    def record_event(self, event: Json) -> None:
        """Record a webhook event. The caller replies to it, and then calls `wake_workers`."""
        if event.get("action") == "START_TRAINING":
            self._sync.request_reread()
            self.refresh_source()
        elif event.get("action") == "LOOK":  # from a forwarder that cannot authenticate an event
            self._sync.poll.wake_up()
        elif record_event(self.store, event):
            self._activity.record_event()
            record_answer_time()

    def record_setup_call(self, url: str | None) -> None:
        """Record a call of /setup, which Label Studio makes on each load of the labeling page."""
        self.setup.record_setup_call(url)
        self._activity.record_page_load()
        self._sync.poll.wake_up()
        self.wake_workers()

    def request_existence_check(self) -> None:
        """Have `is_deleted` updated soon."""
        if not self.is_deleted:
            self._sync.request_existence_check()

    def refresh_source(self) -> None:
        """Have the source project's images and labels read again soon."""
        self.pool.request_sync()
        self._labels.step.wake_up()

    def sync_source(self, timeout: float) -> None:
        """Read the source project's images and then its labels, waiting up to `timeout` seconds."""
        deadline = time.monotonic() + timeout
        if self.pool.wait_until_synced(timeout):
            self._labels.step.wait_for_run(deadline - time.monotonic())

    # State.

    @property
    def latest_snapshot(self) -> Snapshot:
        """The last published snapshot, which may lack the latest edit. Reading it never waits."""
        return self._learner.latest_snapshot

    @property
    def classes(self) -> tuple[Class, ...]:
        return self.latest_snapshot.classes

    @property
    def titles(self) -> tuple[str | None, str | None]:
        """The last known titles of the pair project and of the source project."""
        return self.store.get_metadata(PAIR_TITLE), self.store.get_metadata(SOURCE_TITLE)

    @property
    def shows_pages(self) -> bool:
        """Whether the pair project's template has been set up for lineups and sheets."""
        return self.store.get_metadata(SHOWS_PAGES)

    @property
    def is_deleted(self) -> bool:
        """Whether the pair project was deleted in Label Studio."""
        return self._sync.is_deleted

    def get_snapshot(self, recent: bool = False) -> Snapshot:
        """Return the learner's results after all earlier answers and edits.

        With `recent`, return the latest snapshot, which has every edit but may lack the last
        answers. The result is the same object until something changes, and is empty before there
        is a learner. Raises NotReady on a timeout.
        """
        return self._learner.get_snapshot(recent)

    def call_learner[T](self, function: Callable[[Learner], T]) -> T:
        """Run `function` on the learner thread. It must not change the learner: use `editor`."""
        return self._learner.call_function(lambda session: function(session.learner))

    def get_status(self, recent: bool = False) -> Status:
        """Return the status. `recent` is as in `get_snapshot`, but a refit is never waited for."""
        snapshot = self._learner.get_snapshot(recent, wait_for_refit=False)
        blocking = (self.pool, self._sync.full_sync, self._sender.thread, self._learner.thread)
        deleted_problem = f"Label Studio at {self.studio.url} has no project {self.id}"
        health = Health(
            is_offline=self._is_offline,
            is_deleted=self.is_deleted,
            uses_webhook=self._activity.uses_webhook,
            blocking_problems=[part.problem for part in blocking],
            problems=[
                deleted_problem if self.is_deleted else None,
                self.pool.problem,
                self._learner.save_problem,
                self._labels.warning,
                self._labels.step.problem,
                self.metadata.get_warning(),
                self.metadata.step.problem,
                self.namer.problem,
                *(thread.problem for thread in self._threads),
            ],
        )
        questions = self._learner.questions
        return build_status(
            self.id, self.store, self.pool, self.options, snapshot, questions, health
        )

    def get_estimates(self) -> list[Estimate]:
        """Return the estimates of the label accuracy, oldest first, ending with the latest."""
        return self._learner.estimates.get_history()

    def get_class_count_history(self) -> list[tuple[int, int, float]]:
        """Return (answer count, class count, Unix time) for each change of the class count."""
        return self.store.get_class_count_history()

    # Answers, audits and checks.

    def iter_answers(self, verdicts: Iterable[str] = CHOICES) -> Iterator[RawAnswer]:
        """Yield the answers with one of `verdicts` that have not been withdrawn, oldest first."""
        return self.store.pairs.iter_answers(verdicts)

    def count_answers(self) -> int:
        return self.store.pairs.count_answers()

    def list_answered_pages(self, count: int | None = None) -> list[AnsweredPage]:
        """Return up to `count` pairs, lineups and sheets that hold answers, newest first."""
        return self.store.pairs.list_answered_pages(count)

    def list_audits(self) -> list[Audit]:
        """Return all audits, oldest first."""
        return self.store.audits.list_audits()

    def list_draws(self, audit_id: int) -> list[Draw]:
        return self.store.audits.get_draws(audit_id)

    def add_audit(self, labelled_count: int, draws: Sequence[Draw]) -> Audit:
        """Store an audit of `draws` from `labelled_count` images, and queue its questions."""
        audit = self.store.audits.add(self.count_answers(), labelled_count, draws)
        self.wake_workers()
        return audit

    def request_checks(self, items: Sequence[str]) -> None:
        """Queue a question about the label of each of `items`, in place of earlier requests."""
        self.store.set_metadata(TO_CHECK, items)
        self.wake_workers()

    def _get_options(self) -> Options:
        return self.options

    def _get_catalogue_source(self) -> Path | Sequence[str]:
        return self.options.classes or self._labels.choices

    def _get_queue_size_policy(self) -> QueueSizePolicy | None:
        """Return the current policy, or None until the set-up has been checked once."""
        if self.setup.member_count is None:
            return None
        return QueueSizePolicy(
            self.store.pairs,
            member_count=self.setup.member_count,
            uses_webhook=self._activity.uses_webhook,
            page_load_count=self._activity.page_load_count,
            seconds_since_answer=self._activity.seconds_since_answer,
            refill_seconds=self._learner.latency.max_seconds + self._sender.latency.max_seconds,
            poll_seconds=self._sync.poll_seconds,
            has_mixed_pages=self.options.pages == "mixed",
        )

    def _can_start_learner(self) -> bool:
        """Return False while a new store has yet to read the existing answers and labels."""
        if self._is_offline or self.store.log.has_applied_entries():
            return True
        return self._queue.is_synced and self._labels.has_polled

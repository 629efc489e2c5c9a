"""Run the one thread that uses a project's learner.

Each round applies the log's changes, refills the queue, and then either serves one waiting call or
publishes a snapshot. A call therefore sees every earlier write, and never delays a question for
longer than its own duration.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

from ml_backend.errors import BfalError, DiskFullError
from ml_backend.periodic_thread import PeriodicThread
from ml_backend.pool import Pool
from ml_backend.project.estimates import EstimateHistory
from ml_backend.project.metadata_reader import MetadataReader
from ml_backend.project.naming import NameSuggester
from ml_backend.project.question_scheduler import QuestionScheduler
from ml_backend.project.queue import LatencyWindow, PageQueue
from ml_backend.project.session import LOST_ITEMS, SAVED_ROW_COUNT, LearnerSession, RowMap
from ml_backend.project.snapshot import Snapshot, build_snapshot
from ml_backend.settings import Options
from ml_backend.store import Store

CALL_TIMEOUT_SECONDS = 300.0
IDLE_INTERVAL_SECONDS = 1.0
# More new entries than this, as from a file of labels, take long enough to queue spare pages first.
MIN_BULK_ENTRY_COUNT = 100
# A snapshot labels the whole pool. A slow one is published within this fraction of the time.
SLOW_SNAPSHOT_SECONDS = 0.05
MAX_SNAPSHOT_TIME_FRACTION = 0.05
EMPTY_SNAPSHOT = Snapshot()
_CLOSED_MESSAGE = "the project was closed: try again"

MIN_INITIAL_ROWS = 300
# Refits for small batches of rows take at most this fraction of the learner thread's time.
MAX_REFIT_TIME_FRACTION = 0.02
# A refit takes seconds however small the pool is, and fast embedding doubles it sooner than that.
MAX_DOUBLING_TIME_FRACTION = 0.25
MIN_REFIT_INTERVAL_SECONDS = 60  # while images are still being embedded


class NotReady(BfalError):
    """The learner cannot serve a call: it does not exist yet, is busy, failed or was closed."""


class _Call(NamedTuple):
    function: Callable[[LearnerSession | None], Any]
    future: Future[Any]


class LearnerThread:
    """Owns the learner, the order of its log, and its snapshots. Public methods are thread-safe.

    Args:
        can_start: returns whether the first learner may be built.
        wake_sender: called when pages may have been added to the queue or withdrawn.
    """

    def __init__(
        self,
        project_id: int,
        store: Store,
        pool: Pool,
        queue: PageQueue,
        namer: NameSuggester,
        metadata: MetadataReader,
        get_options: Callable[[], Options],
        can_start: Callable[[], bool],
        wake_sender: Callable[[], None],
    ) -> None:
        self._store = store
        self._pool = pool
        self._queue = queue
        self._namer = namer
        self._metadata = metadata
        self._get_options = get_options
        self._can_start = can_start
        self._wake_sender = wake_sender
        self.latency = LatencyWindow()
        self.estimates = EstimateHistory(store)
        self.questions = QuestionScheduler(
            store, pool, queue, get_options, namer, self.estimates, self.latency
        )
        self.latest_snapshot = EMPTY_SNAPSHOT
        self.thread = PeriodicThread(f"project {project_id}, learner")
        self.thread.add_step(f"project {project_id}, learning", self._run_round)

        self._calls = deque[_Call]()
        self._session: LearnerSession | None = None
        self._start_condition = StartCondition(pool, store)
        self._is_refitting = False  # busy for long with new rows or options, not with the log
        self._refitted_at = -math.inf
        self._has_spare_pages = False
        self._applied_version = (-1, -1)  # of the log and of the edits
        self._published_state: object = None
        self._snapshot_due_at = 0.0

    @property
    def save_problem(self) -> str | None:
        """Why the learner's latest entries are not stored yet, or None."""
        session = self._session
        return str(session.save_error) if session and session.save_error else None

    def get_snapshot(self, recent: bool = False, *, wait_for_refit: bool = True) -> Snapshot:
        """Return a snapshot that includes every earlier write, or an empty one without a learner.

        Args:
            recent: require only the earlier edits, so that the latest snapshot usually qualifies.
            wait_for_refit: if False, return the latest snapshot while the learner is refitting.

        Raises:
            NotReady: The version was not published within CALL_TIMEOUT_SECONDS.
        """
        latest = self.latest_snapshot
        has_all_edits = latest.revision == self._store.edits.get_revision()
        if recent and has_all_edits and latest is not EMPTY_SNAPSHOT:
            return latest
        version = self._store.log.version

        def can_stop_waiting() -> bool:
            is_current = self.latest_snapshot.version >= version
            return self._is_refitting and (is_current or not wait_for_refit)

        future = self._submit_call(self._publish_snapshot)
        if _wait_for_future(future, can_stop_waiting):
            future.result()
        return self.latest_snapshot

    def call_function[T](self, function: Callable[[LearnerSession], T]) -> T:
        """Run `function` on the learner thread after every earlier write, and return its result.

        Raises:
            NotReady: There is no learner, or `function` did not start within CALL_TIMEOUT_SECONDS.
        """

        def call_with_session(session: LearnerSession | None) -> T:
            if session is None:
                raise NotReady("there are no classes yet: the first images are being embedded")
            return function(session)

        future = self._submit_call(call_with_session)
        _wait_for_future(future)
        return future.result()

    def fail_waiting_calls(self, message: str = _CLOSED_MESSAGE) -> None:
        """Raise NotReady in every caller that is waiting."""
        while call := self._pop_call():
            call.future.set_exception(NotReady(message))

    def _submit_call[T](self, function: Callable[[LearnerSession | None], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.append(_Call(function, future))
        self.thread.wake_up()
        if self.thread.is_stopped:
            self.fail_waiting_calls()
        return future

    def _pop_call(self) -> _Call | None:
        """Remove and return the oldest call that was not cancelled."""
        with suppress(IndexError):
            while True:
                call = self._calls.popleft()
                if call.future.set_running_or_notify_cancel():
                    return call
        return None

    # The rest runs on the learner thread.

    def _run_round(self) -> float:
        """Update the learner and serve one call. Return the seconds until the next round."""
        # Taken first, so that the log as read below includes whatever its caller wrote.
        call = self._pop_call()
        try:
            session = self._update_learner()
            if session and not call and not self._calls:
                self._publish_snapshot_if_due(session)
        except Exception as error:
            # The learner may be half updated, so the next round builds a new one from the log.
            self._session = None
            message = f"the learner failed: {error}"
            if call:
                call.future.set_exception(NotReady(message))
            self.fail_waiting_calls(message)
            raise
        finally:
            self._is_refitting = False
        if call:
            started_at = time.monotonic()
            try:
                call.future.set_result(call.function(session))
            except Exception as error:
                call.future.set_exception(error)
            self.latency.record_duration(started_at)
        return 0.0 if call or self._calls else IDLE_INTERVAL_SECONDS

    def _update_learner(self) -> LearnerSession | None:
        """Apply all changes and refill the queue. Return the session, or None before the start."""
        session = self._get_or_build_session()
        if session is None:
            return None
        entry_count, withdrawal_count = self._store.log.count_changes(session.last_serial)
        if entry_count > MIN_BULK_ENTRY_COUNT or withdrawal_count:
            self._queue_spare_pages(session)
        self._apply_changes(session)
        seconds_since_refit = time.monotonic() - self._refitted_at
        row_count = session.rows.count
        if should_add_rows(self._pool, row_count, session.refit_seconds, seconds_since_refit):
            session = self._add_new_rows(session)
        session.set_same_class(self._metadata.get_latest_table(), self._get_options().same_class)
        if self._namer.propose_classes(session.learner, session.rows.count):
            session.version += 1
            self._apply_changes(session)
        if self._has_spare_pages:
            self._queue.drop_spare_pages()
            self._apply_changes(session)
            self._has_spare_pages = False
        # Only a target makes the next question depend on the estimate.
        if self._get_options().target is not None:
            self._publish_snapshot_if_due(session)
        self._refill_queue(session)
        return session

    def _apply_changes(self, session: LearnerSession) -> None:
        """Apply the log's changes, and withdraw the pages that they make obsolete."""
        started_at = time.monotonic()
        self._sync_session(session)
        with suppress(DiskFullError):
            if self.questions.withdraw_obsolete_pages(session):
                self._wake_sender()
                self._sync_session(session)
        if not self._has_spare_pages:
            self.latency.record_duration(started_at)

    def _sync_session(self, session: LearnerSession) -> None:
        # Listed before the log is read: a question answered in between must not look abandoned.
        open_questions = self._queue.list_open_questions()
        self._applied_version = (self._store.log.version, self._store.edits.get_revision())
        session.apply_log_changes()
        session.set_open_questions(open_questions)

    def _refill_queue(self, session: LearnerSession, pause: float = 0.0) -> None:
        if self.questions.refill_queue(session, pause):
            self._wake_sender()

    def _queue_spare_pages(self, session: LearnerSession) -> None:
        """Before a long computation, add pages that are sent only if the queue runs low."""
        expected_seconds = session.refit_seconds * self._pool.row_count / session.rows.count
        self._refill_queue(session, pause=2 * expected_seconds)
        self._has_spare_pages = True

    def _get_or_build_session(self) -> LearnerSession | None:
        """Return the current session, building one if there is none or it is outdated."""
        session = self._session
        if session is None:
            if not (self._can_start() and self._start_condition.is_met()):
                return None
            self._is_refitting = not self._store.log.has_applied_entries()
        elif session.is_current(self._get_options()):
            return session
        else:
            self._queue_spare_pages(session)
            self._is_refitting = True
        return self._build_session()

    def _build_session(self) -> LearnerSession:
        options = self._get_options()
        self._session = LearnerSession(self._store, self._pool, options)
        # Later tables are built in the background. The first snapshot must not lack the groups.
        must_build = bool(options.same_class) and not self._metadata.get_latest_table()
        table = self._metadata.get_latest_table(build=must_build)
        self._session.set_same_class(table, options.same_class)
        self._refitted_at = time.monotonic()
        self._snapshot_due_at = 0.0
        self._apply_changes(self._session)
        return self._session

    def _add_new_rows(self, session: LearnerSession) -> LearnerSession:
        """Return a session that has all rows of the pool."""
        self._queue_spare_pages(session)
        self._is_refitting = True
        if session.rows.lost_rows:
            return self._build_session()  # The new rows need the placeholders' indices.
        session.add_new_rows()
        self._refitted_at = time.monotonic()
        self._snapshot_due_at = 0.0
        return session

    def _publish_snapshot_if_due(self, session: LearnerSession) -> None:
        if time.monotonic() >= self._snapshot_due_at:
            self._publish_snapshot(session)
        else:
            self._update_advice(session)

    def _publish_snapshot(self, session: LearnerSession | None) -> None:
        """Replace `latest_snapshot` and the estimate, unless nothing has changed."""
        if session is None:
            return
        state = (session, session.version, self._applied_version)
        if state != self._published_state:
            cpu_started_at = time.thread_time()
            self.estimates.record_estimate(session)
            self.latest_snapshot = build_snapshot(session, *self._applied_version)
            self._published_state = state
            with suppress(DiskFullError):
                self._store.record_class_count(len(self.latest_snapshot.classes))
            cpu_seconds = time.thread_time() - cpu_started_at
            if cpu_seconds > SLOW_SNAPSHOT_SECONDS:
                self._snapshot_due_at = time.monotonic() + cpu_seconds / MAX_SNAPSHOT_TIME_FRACTION
        self._update_advice(session)

    def _update_advice(self, session: LearnerSession) -> None:
        has_final_features = self._pool.is_final and session.rows.count == self._pool.row_count
        target = self._get_options().target
        is_verified = (
            has_final_features and target is not None and session.learner.has_reached(target)
        )
        self.estimates.update_target(target, is_verified)
        self.questions.update_advice(session)


def _wait_for_future(future: Future[Any], can_stop: Callable[[], bool] = lambda: False) -> bool:
    """Wait until `future` is done and return True, or cancel it once `can_stop()` is True.

    A call that has started is never abandoned, so an edit that times out has not been made.
    """
    deadline = time.monotonic() + CALL_TIMEOUT_SECONDS
    while not wait([future], timeout=0.2).done:
        if can_stop() and future.cancel():
            return False
        if time.monotonic() > deadline and future.cancel():
            raise NotReady(
                f"the learner was still busy after {CALL_TIMEOUT_SECONDS:g} s: try again later"
            )
    return True


class StartCondition:
    """Whether the pool has enough rows to build the first learner.

    If the features are being recomputed, as after a restore, they must first cover the log's items.
    """

    def __init__(self, pool: Pool, store: Store) -> None:
        self._pool = pool
        self._store = store
        self._missing_items: list[str] | None = None

    def is_met(self) -> bool:
        pool = self._pool
        if not pool.row_count or pool.is_fully_read:
            return pool.row_count > 0
        rows = RowMap(pool, pool.row_count)
        if self._missing_items is None:
            self._missing_items = self._request_missing_items(rows)
        while self._missing_items and rows.get_row(self._missing_items[-1]) is not None:
            self._missing_items.pop()
        saved_row_count = self._store.get_metadata(SAVED_ROW_COUNT) or MIN_INITIAL_ROWS
        return not self._missing_items and pool.row_count >= min(MIN_INITIAL_ROWS, saved_row_count)

    def _request_missing_items(self, rows: RowMap) -> list[str]:
        """Return the log's items that have no row, and have the pool embed them first."""
        lost_items = set(self._store.get_metadata(LOST_ITEMS))
        missing_items: set[str] = set()
        task_ids: list[int] = []
        for key, entry in self._store.log.iter_applied_entries():
            if items := rows.find_missing_items(entry) - lost_items:
                missing_items |= items
                task_ids += self._store.log.get_source_tasks(key)
        self._pool.prioritize_tasks(task_ids)
        return list(missing_items)


def should_add_rows(
    pool: Pool, row_count: int, refit_seconds: float, seconds_since_refit: float
) -> bool:
    """Return whether a learner with `row_count` rows should get the pool's new rows now."""
    new_row_count = pool.row_count - row_count
    if new_row_count <= 0:
        return False
    is_doubling_due = seconds_since_refit * MAX_DOUBLING_TIME_FRACTION >= refit_seconds
    if new_row_count >= row_count and is_doubling_due:
        return True  # With doubling, the number of refits is logarithmic.
    is_affordable = seconds_since_refit * MAX_REFIT_TIME_FRACTION > refit_seconds
    if pool.is_fully_read:
        return is_affordable or refit_seconds < 1 or new_row_count >= row_count / 100
    return is_affordable and seconds_since_refit > MIN_REFIT_INTERVAL_SECONDS

"""Track a project's open questions, and compute how many pages must wait in the queue.

A page is in the outbox, in flight or in Label Studio. The learner thread adds and withdraws pages,
and the sender thread takes them out of the outbox.

Label Studio locks a task to whoever opens it, does not report locks, and does not reload an empty
queue. Yet each waiting page was chosen without the answers before it, so a short queue is better.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ml_backend.project.recording import link_task
from ml_backend.settings import Options
from ml_backend.store import Store
from ml_backend.store.pairs import PairStore, StoredTask, WithdrawalReason
from ml_backend.studio.pairs import PairTask, Tile

# Pages per second of a fast person, and of a script that never pauses.
HUMAN_RATE = 1 / 1.6
SCRIPT_RATE = 6.0
# Bounds of the refill latency. On SQLite, Label Studio sometimes waits a second for its own lock.
MIN_LATENCY_SECONDS = 1.2
MAX_LATENCY_SECONDS = 6.0
# Members who may start at any moment, with no signal before their first answer.
STANDBY_ANNOTATORS = 4
# After this time without an answer, a task counts as abandoned and an annotator as gone.
SESSION_TIMEOUT_SECONDS = 120
# The time that Label Studio needs to display the next page after an answer.
PAGE_LOAD_SECONDS = 0.8
QUESTIONS_PER_PAIR_DURATION = 7


class LatencyWindow:
    """The durations of the latest runs of one step. One thread writes, and any thread may read."""

    def __init__(self) -> None:
        self._durations = deque[float](maxlen=15)
        self.max_seconds = 0.0

    def record_duration(self, started_at: float) -> None:
        """Add the time since `started_at`. Runs that had no work must not evict the slow ones."""
        duration = time.monotonic() - started_at
        if duration > 0.002:
            self._durations.append(duration)
            self.max_seconds = max(self._durations)


@dataclass(frozen=True)
class QueueSizePolicy:
    """The queue's target size, from the pace and the latency measured at one moment."""

    pairs: PairStore
    member_count: int = 1  # of the Label Studio organization
    uses_webhook: bool = False
    page_load_count: int = 0  # loads of the labeling page since the last answer
    seconds_since_answer: float = math.inf
    refill_seconds: float = 0.0  # to choose pages and send them
    poll_seconds: float = 1.0  # for a poll to detect an answer
    has_mixed_pages: bool = False

    def get_target_size(self, pause: float = 0.0) -> int:
        """Return `holders + rate * (latency + pause)`, by Little's law.

        Each holder locks one task, and `rate` pages per second are answered until a refill
        arrives. `pause` is the time in seconds for which the learner will be unable to ask.
        """
        latency = max(MIN_LATENCY_SECONDS, 1.5 * self.refill_seconds)
        if not self.uses_webhook:
            latency += self.poll_seconds
        latency = min(latency, MAX_LATENCY_SECONDS)
        return self._holder_count + math.ceil(self._expected_rate * (latency + pause))

    def get_effective_size(self, pages: Sequence[PairTask]) -> int:
        """Return the number of pairs that last as long as `pages`.

        A person holds one page of any size, so only the pages behind the held ones count extra.
        """
        waiting = pages[self._holder_count :]
        extra = sum(len(page.questions) // QUESTIONS_PER_PAIR_DURATION for page in waiting)
        return len(pages) + extra

    def get_send_delay(self) -> float:
        """Return the seconds until Label Studio has displayed the page after the last answer."""
        return PAGE_LOAD_SECONDS - self.seconds_since_answer

    def can_delay_send(self, open_tasks: Sequence[StoredTask]) -> bool:
        """Return whether one annotator works at a human rate, and has this page and the next."""
        annotator_count, rate = self._pace
        is_slow = rate is not None and rate * PAGE_LOAD_SECONDS < 1
        available_count = len(open_tasks) - len(self.get_held_tasks(open_tasks))
        return annotator_count == 1 and is_slow and available_count >= 2

    def get_held_tasks(self, open_tasks: Sequence[StoredTask]) -> list[StoredTask]:
        """Return the open tasks that somebody has locked: those before the last answered task."""
        last_answered_id = self.pairs.get_last_answered_task_id()
        passed_over = [task for task in open_tasks if task.id < last_answered_id]
        # A person holds one task. Many more mean that the project is not labeled in order.
        return passed_over[: self.member_count + 10]

    def get_abandoned_tasks(self, open_tasks: Sequence[StoredTask]) -> list[StoredTask]:
        """Return the held tasks whose answer is no longer expected."""
        deadline = time.time() - SESSION_TIMEOUT_SECONDS
        return [task for task in self.get_held_tasks(open_tasks) if task.queued_at < deadline]

    @property
    def _holder_count(self) -> int:
        """The number of annotators who hold a task, or may open one before the next refill."""
        active_count = self._pace[0]
        standby_count = STANDBY_ANNOTATORS if self.uses_webhook else 2 * STANDBY_ANNOTATORS
        possible_count = active_count + standby_count + self.page_load_count
        return max(active_count, min(possible_count, self.member_count))

    @property
    def _expected_rate(self) -> float:
        """The measured pages per second during a session, and an upper estimate before one."""
        rate = self._pace[1]
        if rate is not None and self.seconds_since_answer <= SESSION_TIMEOUT_SECONDS / 4:
            return rate
        # Webhooks reveal a new rate within two answers, and polls take longer.
        # Mixed pages are slow to choose, and a long queue of early ones wastes many answers.
        if (rate is None or not self.uses_webhook) and not self.has_mixed_pages:
            rate = SCRIPT_RATE
        return max(rate or 0.0, self._holder_count * HUMAN_RATE)

    @cached_property
    def _pace(self) -> tuple[int, float | None]:
        """The number of annotators in the latest session, and their pages per second if known."""
        latest = self.pairs.list_latest_annotations(100)
        session = [
            annotation
            for annotation in latest
            if latest[0].created_at - annotation.created_at < SESSION_TIMEOUT_SECONDS
        ]
        annotator_count = max(len({annotation.annotator for annotation in session}), 1)
        times = [annotation.created_at for annotation in session[: 4 * annotator_count + 2]]
        if len(times) < 2:
            return annotator_count, HUMAN_RATE if len(latest) > 1 else None
        rate = (len(times) - 1) / max(max(times) - min(times), 1e-3)
        return annotator_count, min(rate, 2 * SCRIPT_RATE * annotator_count)


@dataclass(frozen=True, eq=False)
class PendingPage:
    """A page in the outbox, with the content that is displayed around its questions."""

    page: PairTask
    example_items: Sequence[str] = ()
    sample_names: Mapping[str, str] = field(default_factory=dict)  # class names, by sample item
    class_names: Sequence[str] = ()  # for the picker
    progress: str = ""


class PageQueue:
    """The one owner of open questions. The learner's are reset to these in each round.

    Thread-safe. `get_policy` returns None until the members and the webhook have been looked up.
    """

    def __init__(
        self,
        store: Store,
        get_options: Callable[[], Options],
        get_policy: Callable[[], QueueSizePolicy | None],
    ) -> None:
        self._store = store
        self._get_options = get_options
        self._get_policy = get_policy
        self._lock = threading.RLock()
        self._outbox: list[PendingPage] = []
        self._in_flight: list[PendingPage] = []
        self._invalidated_at = time.monotonic()
        self._synced_at = -math.inf

    @property
    def is_synced(self) -> bool:
        """Whether the store has all of Label Studio's tasks: not after a start or a failed send."""
        return self._synced_at > self._invalidated_at

    def mark_synced(self, started_at: float) -> None:
        """Record that all tasks that existed at the monotonic time `started_at` are stored."""
        self._synced_at = started_at

    def get_policy(self) -> QueueSizePolicy | None:
        """Return the current policy, or None while nothing may be sent or withdrawn."""
        return self._get_policy() if self.is_synced else None

    # For the learner thread.

    def list_open_questions(self) -> list[Tile]:
        """Return all questions whose answers are expected."""
        with self._lock:
            tasks = self._store.pairs.list_open_tasks()
            policy = self._get_policy()
            abandoned = policy.get_abandoned_tasks(tasks) if policy else []
            pages = [task.page for task in tasks if task not in abandoned]
            pages += self.list_unsent_pages()
        return [question for page in pages for question in page.questions]

    def list_unsent_pages(self) -> list[PairTask]:
        with self._lock:
            return [pending.page for pending in self._in_flight + self._outbox]

    def count_missing_pages(self, pause: float = 0.0) -> int:
        """Return how many pages to add for the queue to last through `pause` seconds."""
        with self._lock:
            return self._count_shortfall(self._outbox, pause)

    def add_page(self, pending: PendingPage) -> None:
        with self._lock:
            self._outbox.append(pending)

    def drop_spare_pages(self) -> None:
        """Remove the outbox pages beyond the target size. The learner can choose better later."""
        with self._lock:
            del self._outbox[max(self._count_shortfall([]), 0) :]

    def withdraw_pages(
        self, is_showable: Callable[[PairTask], bool], is_worth_asking: Callable[[PairTask], bool]
    ) -> bool:
        """Withdraw the pages that fail either predicate. Return whether there were any."""
        # Answers given while bfal was stopped are read first: their images may have gone since.
        policy = self.get_policy()
        if policy is None:
            return False
        with self._lock:
            obsolete = [pending for pending in self._outbox if not is_worth_asking(pending.page)]
            self._outbox = [pending for pending in self._outbox if pending not in obsolete]

        pairs = self._store.pairs
        open_tasks = pairs.list_open_tasks()
        # Deleting annotations reopens their tasks. Many at once are not meant to be asked again.
        reopened = {
            task.id for task in open_tasks if task.is_reopened and task.page.kind != "audit"
        }
        target_size = self._get_options().queue_depth + policy.get_target_size()
        reasons: dict[int, WithdrawalReason] = {}
        for task in open_tasks:
            if not is_showable(task.page):
                reasons[task.id] = "unshowable"
            elif task.id in reopened and len(reopened) > target_size:
                reasons[task.id] = "surplus"
            elif not task.page.shown or not is_worth_asking(task.page):
                # Without recorded URLs, a change of its images could not be detected.
                reasons[task.id] = "settled"
        for task in pairs.list_withdrawn_tasks():
            if task.withdrawal_reason != "unshowable" and not is_showable(task.page):
                reasons[task.id] = "unshowable"
        if reasons:
            with self._store.transaction():
                for task_key in pairs.withdraw_tasks(reasons):
                    self._store.audits.unlink_task(task_key)
        return bool(obsolete or reasons)

    # For the sender thread.

    def count_sendable_pages(self) -> int:
        """Return how many more pages Label Studio needs, or 0 if the outbox is empty."""
        with self._lock:
            return max(self._count_shortfall([]), 0) if self._outbox else 0

    def begin_send(self, count: int) -> list[PendingPage]:
        """Take up to `count` pages from the outbox. Call `commit_send` or `abort_send` next."""
        with self._lock:
            self._in_flight = self._outbox[:count]
            del self._outbox[:count]
            return self._in_flight

    def commit_send(self, page_by_task_id: Mapping[int, PairTask]) -> None:
        """Store the tasks that were created, and drop the other pages in flight."""
        with self._lock, self._store.transaction():
            for task_id, page in page_by_task_id.items():
                link_task(self._store, task_id, page)
            self._in_flight = []

    def abort_send(self) -> None:
        """Drop the pages in flight. Their tasks may exist, so sending waits for the next sync."""
        with self._lock:
            self._invalidated_at = time.monotonic()
            self._in_flight = []

    def _count_shortfall(self, outbox: Sequence[PendingPage], pause: float = 0.0) -> int:
        """Return the target size minus the pages that are unheld, in flight or in `outbox`."""
        policy = self.get_policy()
        if policy is None:
            return 0
        tasks = self._store.pairs.list_open_tasks()
        pages = [task.page for task in tasks[len(policy.get_held_tasks(tasks)) :]]
        pages += [pending.page for pending in (*self._in_flight, *outbox)]
        target_size = self._get_options().queue_depth + policy.get_target_size(pause)
        return target_size - policy.get_effective_size(pages)

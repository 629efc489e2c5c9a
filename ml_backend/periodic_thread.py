"""A background thread that runs periodic steps, and retries those that fail."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from ml_backend.errors import BfalError

logger = logging.getLogger(__name__)

MIN_RETRY_DELAY_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 4.0
JOIN_TIMEOUT_SECONDS = 3.0


class _StoppedError(Exception):
    """Unwinds a running step when its thread is stopped."""


class Step:
    """One periodic function of a `PeriodicThread`. `problem` says why its last run failed."""

    def __init__(
        self,
        owner: PeriodicThread,
        name: str,
        function: Callable[[], float],
        max_retry_delay: float,
    ) -> None:
        self.name = name
        self.problem: str | None = None
        self._owner = owner
        self._function = function
        self._max_retry_delay = max_retry_delay
        self._retry_delay = 0.0
        self._next_run_at = -math.inf
        self._is_woken = False
        self._last_finished_run_started_at = -math.inf
        self._run_finished = threading.Condition()

    @property
    def due_at(self) -> float:
        """The `time.monotonic()` of the next run. A wake-up does not shorten a retry delay."""
        return -math.inf if self._is_woken and not self._retry_delay else self._next_run_at

    def wake_up(self) -> None:
        """Request a run as soon as the thread is free."""
        self._is_woken = True
        self._owner.wake_event.set()

    def wait_for_run(self, timeout: float) -> bool:
        """Request a run and wait for it. Return False if it fails or `timeout` seconds pass."""
        requested_at = time.monotonic()
        self.wake_up()
        with self._run_finished:
            has_run = self._run_finished.wait_for(
                lambda: self._last_finished_run_started_at >= requested_at, timeout
            )
        return has_run and self.problem is None

    def run(self) -> None:
        """Call the function once, and schedule the next call or the retry."""
        self._is_woken = False
        started_at = time.monotonic()
        try:
            delay = self._function()
        except Exception as error:
            self._report_error(error)
            doubled_delay = max(2 * self._retry_delay, MIN_RETRY_DELAY_SECONDS)
            delay = self._retry_delay = min(doubled_delay, self._max_retry_delay)
        else:
            self.problem = None
            self._retry_delay = 0.0
        self._next_run_at = time.monotonic() + delay
        with self._run_finished:
            self._last_finished_run_started_at = started_at
            self._run_finished.notify_all()

    def _report_error(self, error: Exception) -> None:
        if self._owner.is_stopped:
            return
        is_expected = isinstance(error, BfalError | OSError)
        problem = str(error) if is_expected else f"{type(error).__name__}: {error}"
        if problem != self.problem:
            logger.warning("%s: %s", self.name, problem, exc_info=not is_expected)
        self.problem = problem


class PeriodicThread:
    """One thread that runs each of its steps when that is due, in the order of `add_step`."""

    def __init__(self, name: str) -> None:
        self.wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._steps: list[Step] = []
        self._join_deadline = 0.0
        # A daemon, so that a request that hangs cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def add_step(
        self,
        name: str,
        function: Callable[[], float],
        max_retry_delay: float = MAX_RETRY_DELAY_SECONDS,
    ) -> Step:
        """Add a step, before `start`.

        `function` returns the seconds until its next call. If it raises, the error is logged under
        `name`, and the call is retried with exponential backoff up to `max_retry_delay` seconds.
        """
        step = Step(self, name, function, max_retry_delay)
        self._steps.append(step)
        return step

    @property
    def problem(self) -> str | None:
        """The problem of the first step that has one."""
        return next(filter(None, (step.problem for step in self._steps)), None)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and not self.is_stopped

    @property
    def is_stopped(self) -> bool:
        return self._stop_event.is_set()

    def start(self) -> None:
        self._thread.start()

    def wake_up(self) -> None:
        """Request a run of every step."""
        for step in self._steps:
            step.wake_up()

    def stop(self, timeout: float = JOIN_TIMEOUT_SECONDS) -> None:
        """Ask the thread to exit, and return. `join` waits until `timeout` seconds from now."""
        self._join_deadline = time.monotonic() + timeout
        self._stop_event.set()
        self.wake_event.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join(max(self._join_deadline - time.monotonic(), 0))

    def raise_if_stopped(self) -> None:
        """Abort the calling step if `stop` was called. Long steps call this regularly."""
        if self.is_stopped:
            raise _StoppedError

    def _run(self) -> None:
        while not self.is_stopped:
            for step in self._steps:
                if step.due_at <= time.monotonic() and not self.is_stopped:
                    step.run()
            delay = min(step.due_at for step in self._steps) - time.monotonic()
            if delay > 0:
                self.wake_event.wait(min(delay, threading.TIMEOUT_MAX))
            self.wake_event.clear()


class PollInterval:
    """A delay between polls that grows, to keep polling within `time_fraction` of the time."""

    def __init__(self, min_seconds: float, time_fraction: float, max_seconds: float) -> None:
        self._min_seconds = min_seconds
        self._time_fraction = time_fraction
        self._max_seconds = max_seconds
        # The shorter of the last two counts, since one long catch-up does not predict the next.
        self._durations = deque([0.0], maxlen=2)

    def get_delay(self, started_at: float, backoff: float = 1) -> float:
        """Return the seconds to wait after a poll that began at `started_at` and has just ended.

        `backoff` multiplies the minimum delay.
        """
        self._durations.append(time.monotonic() - started_at)
        delay = max(self._min_seconds * backoff, min(self._durations) / self._time_fraction)
        return min(delay, self._max_seconds)

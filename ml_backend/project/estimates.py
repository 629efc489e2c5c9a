"""Record the learner's estimates of the label accuracy, and forecast when they reach the target.

The upper bound of the error rate decays roughly as a power of the number of answers. The forecast
fits the exponent to the second half of the history.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ml_backend.errors import DiskFullError
from ml_backend.project.session import LearnerSession
from ml_backend.store import MetadataKey, Store

_HISTORY = MetadataKey[Sequence[Sequence[float]]]("estimates", ())
_REACHED_TARGET = MetadataKey[float | None]("target reached", None)
# A point is stored once the answer count has grown by both this step and this factor.
MIN_HISTORY_STEP = 5
HISTORY_GROWTH_FACTOR = 1.02
# A target stays reached until the error rate may be this many times what it allows.
TARGET_HYSTERESIS = 1.25

DEFAULT_TARGETS = (0.8, 0.9, 0.95, 0.98, 0.99)
MIN_ANSWERS = 50
MIN_POINTS = 5
# The exponent drifts, so a forecast reaches at most this multiple of the answers so far.
MAX_EXTRAPOLATION_FACTOR = 3
# On labelled pools the fit was rarely off by more than this factor.
ERROR_FACTOR = 3


class Estimate(NamedTuple):
    """A 90% interval of the accuracy after a number of answers."""

    answers: int
    low: float
    high: float


class EstimateHistory:
    """The accuracy estimates over time. The learner thread writes, and any thread may read.

    Attributes:
        reached_target: the option `target` while the estimate meets it, or else None.
        target_lost_reason: why a target that was reached no longer is, or None.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._points = list(map(Estimate._make, store.get_metadata(_HISTORY)))
        self.latest: Estimate | None = None
        self.reached_target = store.get_metadata(_REACHED_TARGET)
        self.target_lost_reason: str | None = None
        self._row_count = 0
        self._has_pool_grown = False

    def get_history(self) -> list[Estimate]:
        """Return the stored estimates, oldest first, ending with the latest."""
        latest = self.latest
        if latest is None:
            return []
        return [*(point for point in self._points if point.answers < latest.answers), latest]

    def record_estimate(self, session: LearnerSession) -> None:
        """Set `latest` to the learner's current estimate, and store it if a point is due."""
        self._has_pool_grown = 0 < self._row_count < session.rows.count
        self._row_count = session.rows.count
        low, high = session.learner.estimate()
        answer_count = self._store.pairs.count_answers()
        estimate = Estimate(answer_count, round(low, 4), round(high, 4))
        self.latest = estimate if high else None
        # Withdrawn answers lower the count, which invalidates the later points.
        self._points = [point for point in self._points if point.answers <= answer_count]
        earlier = [point for point in self._points if point.answers < answer_count]
        last_count = earlier[-1].answers if earlier else -MIN_HISTORY_STEP
        due_count = max(last_count + MIN_HISTORY_STEP, last_count * HISTORY_GROWTH_FACTOR)
        if high and answer_count >= due_count:
            self._points = [*earlier, estimate]
            with suppress(DiskFullError):
                self._store.set_metadata(_HISTORY, list(map(list, self._points)))

    def update_target(self, target: float | None, is_verified: bool) -> None:
        """Update `reached_target`. `is_verified` says that random probes also support `target`."""
        if self.reached_target != target:
            self.reached_target = None
        if target is not None and self.latest is not None:
            if is_verified and self.latest.low >= target:
                self.reached_target = target
                self.target_lost_reason = None
            elif self.reached_target and 1 - self.latest.low > TARGET_HYSTERESIS * (1 - target):
                self.reached_target = None
                self.target_lost_reason = (
                    "images were added"
                    if self._has_pool_grown
                    else "later answers or edits showed errors"
                )
        with suppress(DiskFullError):
            self._store.set_metadata(_REACHED_TARGET, self.reached_target)


@dataclass(frozen=True)
class Forecast:
    """The ranges of further answers, and of one annotator's minutes, to reach `target`."""

    target: float
    answers: tuple[int, int]
    minutes: tuple[int, int] | None


def compute_forecast(
    history: Sequence[Estimate], target: float | None, seconds_per_answer: float | None
) -> Forecast | None:
    """Forecast the effort for `target`, or else for the next of DEFAULT_TARGETS.

    Returns None if `history` does not support a forecast.
    """
    if not history:
        return None
    target = target or next((value for value in DEFAULT_TARGETS if value > history[-1].low), 1)
    answers = estimate_remaining_answers(history, target)
    if answers is None:
        return None
    if seconds_per_answer is None:
        return Forecast(target, answers, None)
    min_minutes, max_minutes = (count * seconds_per_answer / 60 for count in answers)
    return Forecast(target, answers, (math.floor(min_minutes), math.ceil(max_minutes)))


def estimate_remaining_answers(
    history: Sequence[Estimate], target: float
) -> tuple[int, int] | None:
    """Return the likely range of further answers, or None if `history` is too short or too flat."""
    latest = history[-1]
    points = [point for point in history if point.answers >= latest.answers / 2 and point.low < 1]
    if not latest.low < target < 1 or latest.answers < MIN_ANSWERS or len(points) < MIN_POINTS:
        return None
    answer_counts, lower_bounds, _ = np.transpose(points)
    exponent = -np.polyfit(np.log(answer_counts), np.log1p(-lower_bounds), 1)[0]
    log_error_ratio = math.log((1 - latest.low) / (1 - target))
    if log_error_ratio > exponent * math.log(MAX_EXTRAPOLATION_FACTOR):
        return None
    remaining = latest.answers * math.expm1(log_error_ratio / exponent)
    low = _round_coarsely(remaining / ERROR_FACTOR, math.floor)
    high = _round_coarsely(remaining * ERROR_FACTOR, math.ceil)
    return max(low, 1), high


def _round_coarsely(number: float, round_to_integer: Callable[[float], int]) -> int:
    """Round `number` to a multiple of ten with at most two significant digits."""
    step = 10 ** max(len(str(int(number))) - 2, 1)
    return int(round_to_integer(number / step) * step)

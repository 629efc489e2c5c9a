"""The advice to stop. It is an entry of the log, so a restart keeps it."""

from collections import deque
from statistics import fmean, median

from bfal_core.log import Advice
from bfal_core.state import LearnerState

CONTINUE = Advice(False, "questions are still worth their cost")
STOP_LOW_VALUE = Advice(True, "no question is worth its cost")
STOP_EXHAUSTED = Advice(True, "nothing is left to ask")
CONTINUE_NEW_ERRORS = Advice(False, "new answers or edits have shown more errors")
CONTINUE_POOL_GREW = Advice(False, "images were added")

WINDOW_SIZE = 40  # steps; a single step's value is noisy
RESUME_FACTOR = 2.5  # the advice to stop is withdrawn at this multiple of the answer cost
MIN_REMAINING_ANSWERS = 0.98  # the fraction that must still be in the log for advice to hold


class StoppingRule:
    """Compares the value of recent questions with `answer_cost`."""

    def __init__(self, state: LearnerState) -> None:
        self._state = state
        self._values: deque[float] = deque(maxlen=WINDOW_SIZE)

    @property
    def advice(self) -> Advice:
        """The latest advice, unless the answer cost has changed or answers were deleted since."""
        state = self._state
        latest = state.event_log.get_latest(Advice)
        if latest is None or latest.answer_cost != state.answer_cost:
            return CONTINUE
        has_answers = len(state.partition.answers) >= MIN_REMAINING_ANSWERS * latest.answers
        return latest if has_answers else CONTINUE

    @property
    def idleness(self) -> float:
        """From 0 to 1: how far the mean value of a full window is below the answer cost."""
        cost = self._state.answer_cost
        if len(self._values) < WINDOW_SIZE or not cost:
            return 0
        return max(1 - fmean(self._values) / cost, 0)

    def record_value(self, best_value: float | None, can_stop: bool = True) -> None:
        """Update the advice with the value of this step's best question, or None if none exists."""
        self._values.append(best_value or 0)
        resume_value = RESUME_FACTOR * self._state.answer_cost
        has_high_values = len(self._values) == WINDOW_SIZE and median(self._values) > resume_value
        if best_value is None:
            self.set_advice(STOP_EXHAUSTED)
        elif can_stop and self.idleness > 0:
            self.set_advice(STOP_LOW_VALUE)
        elif has_high_values or self.advice == STOP_EXHAUSTED:
            self.set_advice(CONTINUE_NEW_ERRORS)

    def restart(self) -> None:
        """Forget the recent values and advise going on, after an edit has voided answers."""
        self._values.clear()
        if (latest := self._state.event_log.get_latest(Advice)) and latest.stop:
            self._log_advice(CONTINUE_NEW_ERRORS)

    def set_advice(self, advice: Advice) -> None:
        """Log `advice` if it changes whether to stop."""
        if advice.stop != self.advice.stop:
            self._log_advice(advice)

    def _log_advice(self, advice: Advice) -> None:
        state = self._state
        answer_count = len(state.partition.answers)
        entry = Advice(advice.stop, advice.reason, answer_count, state.answer_cost)
        state.event_log.append_model_entry(entry)

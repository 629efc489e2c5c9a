"""Look up the annotators' names, and measure their seconds per answer, page, tile and click."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bfal_core.questions.question import Timing
from ml_backend.errors import BfalError
from ml_backend.store import MetadataKey, Store
from ml_backend.store.pairs import AnsweredPage
from ml_backend.studio.client import StudioClient

# Cached, so that a slow Label Studio does not slow the review pages.
_NAMES = MetadataKey[dict[str, str]]("annotators", {})
LOOKUP_TIMEOUT_SECONDS = 1
MIN_LOOKUP_INTERVAL_SECONDS = 60
MIN_BREAK_SECONDS = 60
PACE_WINDOW_PAGES = 200
MIN_PACE_PAGES = 10

TIMING_WINDOW_PAGES = 300
ATTENTION_CHECK_WINDOW_SHEETS = 10
MAX_LEAD_TIME_SECONDS = 3600
# Label Studio's lead time starts only once the page has loaded.
LOADING_SECONDS = 0.65
PRIOR_PAGE_COUNT = 3  # The default timing has the weight of this many pages.
CAUCHY_SCALE = 0.5  # A page with this relative error has half the weight.
MIN_FRACTION_OF_PRIOR = 0.1
ITERATION_COUNT = 10


class AnnotatorDirectory:
    """The names and the pace of a project's annotators."""

    def __init__(self, studio: StudioClient, store: Store) -> None:
        self._studio = studio
        self._store = store
        self._looked_up_at = -math.inf

    def get_names(self, user_ids: Collection[int]) -> dict[int, str]:
        """Return the name, by id, of each of `user_ids` whose name is known."""
        names = self._store.get_metadata(_NAMES)
        is_due = time.monotonic() > self._looked_up_at + MIN_LOOKUP_INTERVAL_SECONDS
        if is_due and any(str(user_id) not in names for user_id in user_ids):
            self._looked_up_at = time.monotonic()
            with suppress(BfalError):
                for user in self._studio.list_users(timeout=LOOKUP_TIMEOUT_SECONDS):
                    full_name = f"{user['first_name']} {user['last_name']}".strip()
                    names[str(user["id"])] = full_name or user["email"]
                self._store.set_metadata(_NAMES, names)
        return {user_id: names[str(user_id)] for user_id in user_ids if str(user_id) in names}

    def get_seconds_per_answer(self) -> float | None:
        """Return one annotator's recent mean time per answer, without breaks, or None."""
        annotations = self._store.pairs.list_latest_annotations(PACE_WINDOW_PAGES)
        annotations.sort(key=lambda annotation: (annotation.annotator or 0, annotation.created_at))
        durations = []
        answer_count = 0
        for previous, current in pairwise(annotations):
            duration = current.created_at - previous.created_at
            if previous.annotator == current.annotator and duration < MIN_BREAK_SECONDS:
                durations.append(duration)
                answer_count += len(current.verdicts) if current.verdicts else 1
        return sum(durations) / answer_count if len(durations) >= MIN_PACE_PAGES else None


def fit_timing(pages: Sequence[AnsweredPage]) -> Timing:
    """Return the timing that fits `pages`, which are ordered newest first.

    A future sheet is assumed to have as many attention checks as the latest sheets.
    """
    timed_pages = list(filter(_has_valid_lead_time, pages))
    page_seconds, tile_seconds, click_seconds = _fit_coefficients(timed_pages).tolist()
    check_counts = [page.attention_check_count for page in pages if page.format == "sheet"]
    mean_check_count = float(np.mean(check_counts[:ATTENTION_CHECK_WINDOW_SHEETS] or [1]))
    return Timing(page_seconds, tile_seconds, click_seconds, guard=tile_seconds * mean_check_count)


def compute_mean_seconds(pages: Sequence[AnsweredPage], timing: Timing) -> float:
    """Return the mean time that `timing` predicts for `pages`, including their loading."""
    return float(np.mean(list(map(_count_actions, pages)), axis=0) @ _get_coefficients(timing))


def _fit_coefficients(pages: Sequence[AnsweredPage]) -> NDArray[np.float64]:
    """Return the (3,) seconds per page, tile and click, by ridge regression towards the defaults.

    Relative errors are iteratively reweighted with a Cauchy loss, so that a break taken with a page
    on the screen has little effect.
    """
    prior = _get_coefficients(Timing())
    if not pages:
        return prior
    design = np.array(list(map(_count_actions, pages)))
    seconds = np.array([page.seconds for page in pages]) + LOADING_SECONDS
    # Scale the prior first, or all pages of a slow team would be outliers.
    ratios = np.append(seconds / (design @ prior), np.ones(PRIOR_PAGE_COUNT))
    prior = np.median(ratios) * prior
    ridge = np.diag(PRIOR_PAGE_COUNT / 10 / prior**2)
    coefficients = prior
    for _ in range(ITERATION_COUNT):
        predicted = design @ coefficients
        relative_errors = seconds / predicted - 1
        weights = 1 / (1 + (relative_errors / CAUCHY_SCALE) ** 2) / predicted**2
        weighted = design.T * weights
        solution = np.linalg.solve(weighted @ design + ridge, weighted @ seconds + ridge @ prior)
        coefficients = np.maximum(solution, MIN_FRACTION_OF_PRIOR * prior)
    return np.asarray(coefficients)


def _get_coefficients(timing: Timing) -> NDArray[np.float64]:
    return np.array([timing.page, timing.tile, timing.click])


def _has_valid_lead_time(page: AnsweredPage) -> bool:
    has_definite_answer = bool(page.verdicts.strip("u"))
    is_in_range = page.seconds is not None and 0 <= page.seconds <= MAX_LEAD_TIME_SECONDS
    return has_definite_answer and is_in_range and not page.is_edited


def _count_actions(page: AnsweredPage) -> tuple[int, int, int]:
    """Return the numbers of pages, tiles and clicks that answering `page` took."""
    tile_count = len(page.verdicts) + page.attention_check_count
    if page.format != "sheet":
        return 1, tile_count, 0
    # The first attention check expects a no, and the second a yes.
    no_count = page.verdicts.count("n") + (1 if page.attention_check_count > 0 else 0)
    yes_count = page.verdicts.count("y") + (1 if page.attention_check_count > 1 else 0)
    return 1, tile_count, min(yes_count, no_count) + page.verdicts.count("u")

"""From the candidates' values to the next question or page."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
from scipy.special import entr

from bfal_core.acquisition.candidates import Candidates
from bfal_core.acquisition.value import (
    Acquisition,
    compute_footprints,
    compute_overlap,
    compute_value_for_class,
    look_ahead,
)
from bfal_core.arrays import Float32Array, argsort_top_k
from bfal_core.log import Format
from bfal_core.model.annotators import estimate_format_errors
from bfal_core.model.model import Model
from bfal_core.questions.lineup import compose_lineup
from bfal_core.questions.pair import compose_pair
from bfal_core.questions.question import Page, Question, Timing
from bfal_core.questions.sheet import MAX_SHEET_TILES, compose_sheet

MAX_OPEN_QUERIES = 48  # the latest, whose footprints discount other questions
MAX_SAMPLING_ROUNDS = 3
SCAN_BATCH_SIZE = 64
PAGE_SHORTLIST_SIZE = 6
FORMAT_RATING_INTERVAL = 150  # answers


class Selection:
    def __init__(self, model: Model, candidates: Candidates) -> None:
        self._model = model
        self._state = model.state
        self._candidates = candidates
        self._capacities: dict[Format, float] = {}
        self._rated_answer_count = 0

    def select_question(self, acquisition: Acquisition | None) -> Question | None:
        """Return the pair with the most value per answer. A given `acquisition` is tried first."""
        for batch, is_exhaustive in self._iter_acquisitions(acquisition):
            values = batch.values * self._compute_novelty(batch)
            for index in np.argsort(-values, kind="stable").tolist():
                if question := self._compose_pair(batch, index, is_exhaustive):
                    return question
                self._candidates.values.pop(batch.rows[index], None)
        return None

    def select_page(self, timing: Timing) -> Page | None:
        """Return the pair, lineup or sheet with the most value per second."""
        self._update_capacities()
        if acquisition := self._candidates.evaluate_for_page():
            novelty = self._compute_novelty(acquisition)
            shortlist = argsort_top_k(acquisition.values * novelty, PAGE_SHORTLIST_SIZE).tolist()
            pages = [self._compose_lineup(acquisition, i, novelty[i], timing) for i in shortlist]
            pages.append(self._compose_sheet(acquisition, shortlist, novelty, timing))
            if page := max(filter(None, pages), key=self._compute_rate, default=None):
                return page
        question = self.select_question(acquisition)
        return timing.make_pair_page(question) if question else None

    def _compose_lineup(
        self, acquisition: Acquisition, index: int, novelty: float, timing: Timing
    ) -> Page | None:
        """Return the better of a pair and a lineup about one candidate."""
        question = self._compose_pair(acquisition, index, is_exhaustive=False)
        if question is None:
            return None
        page = timing.make_pair_page(question)
        is_first_outcome = self._model.get_column(question.sample) == acquisition.outcomes[index, 0]
        if question.kind != "recheck" and is_first_outcome:
            lineup = compose_lineup(self._model, acquisition, index, question, timing)
            page = max(page, lineup, key=self._compute_rate)
        return replace(page, value=float(page.value * novelty))

    def _compose_sheet(
        self, acquisition: Acquisition, shortlist: list[int], novelty: Float32Array, timing: Timing
    ) -> Page | None:
        """Return a sheet for the most promising of the shortlisted candidates' classes."""
        likely = np.unique(acquisition.outcomes[shortlist, :2])
        values_by_column = {
            column: compute_value_for_class(acquisition, column) * novelty
            for column in likely[likely < len(self._model.class_ids)].tolist()
        }
        column, values = max(
            values_by_column.items(),
            key=lambda item: np.sort(item[1])[-MAX_SHEET_TILES // 2 :].sum(),
        )
        rows = [acquisition.rows[i] for i in argsort_top_k(values, MAX_SHEET_TILES) if values[i]]
        tiles = self._candidates.evaluate_rows(rows + self._candidates.sample_for_class(column))
        if tiles is None:
            return None
        return compose_sheet(self._model, tiles, self._compute_novelty(tiles), column, timing)

    def _compute_novelty(self, acquisition: Acquisition) -> Float32Array:
        """Return the fraction of each candidate's footprint that no open question covers."""
        model = self._model
        open_queries = (question.query for question in self._state.open_questions.values())
        queries = list(dict.fromkeys(open_queries))[-MAX_OPEN_QUERIES:]
        if not queries:
            return np.ones(len(acquisition.rows), np.float32)
        overlap = compute_overlap(
            compute_footprints(model, queries, model.posterior.get_cross_covariance(queries)),
            compute_footprints(model, acquisition.rows, acquisition.cross_covariance),
        )
        return np.asarray(np.prod(1 - overlap, axis=0))

    def _iter_acquisitions(self, first: Acquisition | None) -> Iterator[tuple[Acquisition, bool]]:
        """Yield a few samples, and then all remaining rows, with whether the scan has begun."""
        model = self._model
        partition = self._state.partition
        if not model.class_ids:
            return
        for _ in range(MAX_SAMPLING_ROUNDS):
            if acquisition := first or self._candidates.evaluate_for_pair([]):
                yield acquisition, False
            first = None
        unconfirmed = (
            row
            for row in range(len(self._state.points))
            if partition.get_class_id(row) is None or row in partition.placeholders
        )
        rows = chain(unconfirmed, model.posterior.representative_rows)
        remaining = filter(self._candidates.can_ask, rows)
        while batch := list(islice(remaining, SCAN_BATCH_SIZE)):
            yield look_ahead(model, batch, self._candidates.mass), True

    def _compose_pair(
        self, acquisition: Acquisition, index: int, is_exhaustive: bool
    ) -> Question | None:
        """Pair a candidate with its first class, or a close second, or any if `is_exhaustive`."""
        state = self._state
        row = acquisition.rows[index]
        if state.has_open_question(row):
            return None
        if is_exhaustive:
            probabilities = acquisition.predictions.probabilities[index, :-1]
            columns = argsort_top_k(probabilities, len(probabilities))
        else:
            probabilities = acquisition.probabilities[index, :-1][:2]
            is_close = probabilities >= probabilities[0] / 2
            columns = acquisition.outcomes[index, :-1][:2][is_close]
        kind = acquisition.get_kind(index, state.partition)
        value = float(acquisition.values[index])
        questions = (
            compose_pair(state, row, self._model.class_ids[column], kind, value)
            for column in columns.tolist()
            if acquisition.is_worth_asking(index, column, kind)
        )
        return next(filter(None, questions), None)

    def _update_capacities(self) -> None:
        """Rate each format as a binary symmetric channel: 1 - H(error rate) bits per answer."""
        answer_count = len(self._state.partition.answers)
        if abs(answer_count - self._rated_answer_count) >= FORMAT_RATING_INTERVAL:
            self._rated_answer_count = answer_count
            rates = estimate_format_errors(self._model, self._model.assignments)
            self._capacities = {
                page_format: 1 - float(entr([rate.mean, 1 - rate.mean]).sum() / np.log(2))
                for page_format, rate in rates.items()
            }

    def _compute_rate(self, page: Page) -> float:
        """Return the value per second. An untried format counts as being as good as the best."""
        best_capacity = max(self._capacities.values(), default=1)
        return self._capacities.get(page.kind, best_capacity) * page.value / page.seconds

"""The protocol of Joshi, Porikli and Papanikolopoulos (2012). A strategy adds a score for queries.

A query is compared with one sample of each class, the most probable first, until one matches. After
five misses it opens a new class. Overlapping classes are compared, and merge on a "yes".
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache

import numpy as np

from bfal_core.acquisition.stopping import CONTINUE, STOP_LOW_VALUE
from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from bfal_core.baselines.candidates import sample_rows, select_candidates
from bfal_core.baselines.linkage import find_overlapping_classes
from bfal_core.baselines.svm.kernels import KERNELS
from bfal_core.baselines.svm.model import CalibratedSvm
from bfal_core.baselines.training_set import build_training_set, iter_new_class_rows
from bfal_core.log import Advice, Entry
from bfal_core.questions.pair import compose_pair
from bfal_core.questions.question import Question
from bfal_core.state import LearnerState
from bfal_core.strategies.base import Strategy

SHORTLIST_SIZE = 50


class SvmStrategy(Strategy):
    # An expensive score is computed only for the SHORTLIST_SIZE most uncertain candidates.
    is_expensive = False

    def __init__(self, state: LearnerState) -> None:
        super().__init__(state)
        self.kernel = KERNELS[state.options.kernel]
        self.training_set = build_training_set(state)
        self._model: CalibratedSvm | None = None
        self._ranking: list[tuple[int, float]] = []
        self._ranked_for: object = None

    @abstractmethod
    def score_points(self, points: Float32Array) -> Float32Array:
        """Score (m, d) `points` as queries, higher is better. There are at least two classes."""

    def compute_uncertainty(self, points: Float32Array) -> Float32Array:
        """Return the (m,) negated gaps between each point's two highest class probabilities."""

        def compute_negated_gap(probabilities: Float32Array, _: Float32Array) -> Float32Array:
            ordered = np.sort(probabilities, axis=1)
            return ordered[:, -2] - ordered[:, -1]

        return self.model.map_predictions(points, compute_negated_gap)

    @property
    def model(self) -> CalibratedSvm:
        """The SVMs, retrained on access if the training set has changed."""
        classes = self.training_set.classes
        order = self.training_set.order
        if self._model is None or self._model.trained_for != (classes, order):
            self._model = CalibratedSvm(self.state.points, classes, order, self.kernel, self._model)
        return self._model

    @property
    def new_class_probability(self) -> float:
        """The Good-Turing estimate: the fraction of rows that are alone in their class."""
        singleton_count = sum(len(members) == 1 for members in self.training_set.classes)
        return self.state.new_classes * singleton_count / (len(self.training_set.order) + 1)

    def make_rng(self, *extra_seeds: int) -> np.random.Generator:
        """Return a generator seeded by the current state, independently of its history."""
        return np.random.default_rng([self.state.seed, len(self.training_set.order), *extra_seeds])

    def update(self) -> None:
        """Rebuild `training_set` from the state."""
        self.training_set = build_training_set(self.state)

    def revise_model(self, entries: list[Entry], grown: bool = False) -> None:
        if self.state.new_classes:
            for row in iter_new_class_rows(self.state, self.training_set):
                self.state.open_class(row)
        self.update()

    def get_advice(self) -> Advice:
        return STOP_LOW_VALUE if self.should_stop() else CONTINUE

    def select_question(self) -> Question | None:
        return self.select_follow_up() or self.select_new_query()

    def select_follow_up(self) -> Question | None:
        """Return the next pair for an unmatched query, or else a merge question."""
        if not self.training_set.classes:
            return None
        return next(filter(None, self._iter_follow_ups()), None)

    def select_new_query(self) -> Question | None:
        """Return the first pair about the best new query."""
        if not any(self.state.can_show(row) for row in self.training_set.order):
            return None
        questions = (self._compose_next_pair(row, value) for row, value in self._iter_queries())
        return next(filter(None, questions), None)

    def should_stop(self) -> bool:
        return not self.state.open_questions and self.select_question() is None

    def classify_points(self, points: Float32Array) -> tuple[IndexArray, Float32Array]:
        ids = self.training_set.ids
        if not ids or not len(points):
            return np.full(len(points), -1), np.zeros(len(points), np.float32)
        costs = self.state.build_cost_matrix(ids)

        def select_class(probabilities: Float32Array, _: Float32Array) -> Float32Array:
            best = (probabilities if costs is None else -probabilities @ costs).argmax(axis=1)
            return np.stack(
                [best, probabilities[np.arange(len(best)), best]], axis=1, dtype=np.float32
            )

        best, probability = self.model.map_predictions(points, select_class).T
        return np.array(ids)[best.astype(int)], probability * (1 - self.new_class_probability)

    def label_pool(self) -> IndexArray:
        labels = self.classify_points(self.state.points)[0]
        for class_id in self.training_set.ids:
            labels[self.state.partition.get_members(class_id)] = class_id
        return labels

    def get_confidence(self) -> Float32Array:
        confidence = self.classify_points(self.state.points)[1]
        confidence[self.training_set.order] = 1  # This protocol assumes that answers are right.
        return confidence

    def get_probabilities(self, rows: list[int]) -> Float32Array:
        if not (rows and self.training_set.ids):
            return np.zeros((len(rows), len(self.training_set.ids)), np.float32)
        return self.model.predict_probabilities(self.state.points[rows])

    def find_lookalikes(self, count: int) -> list[tuple[int, int, float]]:
        """Return up to `count` pairs of class ids, with their linkage as the probability."""
        return list(self._iter_overlaps())[:count]

    def _iter_overlaps(self) -> Iterator[tuple[int, int, float]]:
        """Yield (smaller id, larger id, linkage) of overlapping classes without votes."""
        ids = self.training_set.ids
        members = self.training_set.classes
        partition = self.state.partition
        if len(ids) < 2 or all(map(partition.is_decided, ids)):
            return
        get_votes = cache(lambda index: partition.sum_votes_by_class(list(members[index])))
        for a, b, linkage in find_overlapping_classes(self.model.svm):
            small, large = sorted((b, a), key=lambda index: len(members[index]))
            if ids[large] not in get_votes(small) and partition.can_join(ids[a], ids[b]):
                yield ids[small], ids[large], linkage

    def _iter_follow_ups(self) -> Iterator[Question | None]:
        yield from map(self._compose_next_pair, self.training_set.unmatched_rows)
        if self.state.new_classes and self.state.options.misses:
            for small, large, linkage in self._iter_overlaps():
                yield compose_pair(
                    self.state,
                    self.state.partition.get_representative_row(small),
                    large,
                    "classes",
                    linkage,
                )

    def _compose_next_pair(self, query: int, value: float = 0) -> Question | None:
        state = self.state
        ids = self.training_set.ids
        if not state.can_show(query) or state.has_open_question(query):
            return None
        votes = state.partition.sum_votes_by_class([query])
        if votes.keys() >= set(ids):
            return None
        probabilities = self.model.predict_probabilities(state.points[[query]])[0]
        ranked_ids = (ids[i] for i in np.argsort(-probabilities, kind="stable"))
        questions = (
            compose_pair(state, query, a, "image", value) for a in ranked_ids if a not in votes
        )
        return next(filter(None, questions), None)

    def _iter_queries(self) -> Iterator[tuple[int, float]]:
        """Yield (row, score) for the candidate queries, best first."""
        state = self.state
        training_set = self.training_set
        excluded = {
            *training_set.order,
            *training_set.unmatched_rows,
            *(asked.query for asked in state.open_questions.values()),
        }
        rng = self.make_rng(len(excluded))
        if len(training_set.classes) > 1 and rng.random() >= self.get_random_fraction():
            yield from (query for query in self.get_ranking() if query[0] not in excluded)
            yield from self._rank_candidates(excluded)
        while len(rows := sample_rows(state, excluded, 1, rng)):
            excluded.add(int(rows[0]))
            yield int(rows[0]), 0

    def get_random_fraction(self) -> float:
        return self.state.options.random_share

    @property
    def has_switched(self) -> bool:
        """Whether `switch_after` has replaced the score by `compute_uncertainty`."""
        return len(self.training_set.order) >= (self.state.options.switch_after or np.inf)

    def get_ranking(self) -> list[tuple[int, float]]:
        """Return the best (row, score) pairs, open queries included. Cached until an answer."""
        state = (self.model, self.training_set.unsure, np.count_nonzero(self.state.removed))
        if self._ranked_for != state:
            self._ranking = self._rank_candidates(
                {*self.training_set.order, *self.training_set.unsure}
            )
            self._ranked_for = state
        return self._ranking

    def _rank_candidates(self, excluded: set[int]) -> list[tuple[int, float]]:
        points = self.state.points
        rows = select_candidates(
            self.state, self.model.svm, self.compute_uncertainty, excluded, self.make_rng()
        )
        if not len(rows):
            return []
        if self.is_expensive and not self.has_switched:
            rows = rows[argsort_top_k(self.compute_uncertainty(points[rows]), SHORTLIST_SIZE)]
        compute_scores = self.compute_uncertainty if self.has_switched else self.score_points
        scores = compute_scores(points[rows])
        return [(int(rows[i]), float(scores[i])) for i in argsort_top_k(scores, SHORTLIST_SIZE)]

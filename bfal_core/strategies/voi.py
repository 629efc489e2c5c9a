"""The default strategy: each kind of question is ranked by the errors it corrects per answer."""

from itertools import compress

import numpy as np

from bfal_core.acquisition.candidates import Candidates
from bfal_core.acquisition.discovery import Discovery
from bfal_core.acquisition.probing import ProbeSampler
from bfal_core.acquisition.selection import Selection
from bfal_core.acquisition.stopping import (
    CONTINUE_NEW_ERRORS,
    CONTINUE_POOL_GREW,
    STOP_EXHAUSTED,
    StoppingRule,
)
from bfal_core.acquisition.value import Acquisition
from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k, split_into_chunks
from bfal_core.log import Advice, Answer, Basis, Divide, Entry, Expectation, Format, Label, SetAside
from bfal_core.model.annotators import (
    Rate,
    Reliability,
    estimate_format_errors,
    estimate_reliabilities,
    propose_weights,
)
from bfal_core.model.expectation import predict_answers
from bfal_core.model.group_evidence import get_group_evidence
from bfal_core.model.inducing import InducingPoints
from bfal_core.model.label_noise import propose_label_errors
from bfal_core.model.labelling import Results, is_judged_alone
from bfal_core.model.landmarks import Landmarks, build_landmarks
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.questions.question import Page, Question, Timing
from bfal_core.state import LearnerState
from bfal_core.strategies.base import Strategy

ANNOTATOR_REFIT_INTERVAL = 24  # answers
LABEL_REFIT_FRACTION = 0.05  # of all labels that must be new
MIN_VALUE_PER_ERROR_RATE = 2  # for the advice: a question is worth this times the mean error


class ValueOfInformation(Strategy):
    """Connects `model` and `acquisition`. Pass `model` to reuse one after the pool has grown."""

    def __init__(self, state: LearnerState, model: Model | None = None) -> None:
        super().__init__(state)
        if model is None:
            basis = state.event_log.get_latest(Basis) or Basis(len(state.points))
            outlier_scores = state.features.get_outlier_scores(slice(basis.count))
            inducing = InducingPoints(
                state.points, outlier_scores, state.seed, state.hyperparameters
            )
            model = Model(state, inducing)
        self.model = model
        self._candidates = Candidates(model)
        self._discovery = Discovery(model)
        self._probe_sampler = ProbeSampler(model)
        self._selection = Selection(model, self._candidates)
        self._stopping = StoppingRule(state)
        self._results = Results(model)
        self._removed = state.removed
        self._acquisition: Acquisition | None = None  # reused by the next `select_question`
        state.get_typicality = model.get_typicality

    def extend_pool(self) -> Strategy:
        self.model.inducing.extend_pool(self.state.points)
        self.model.assignments = self.model.compute_exact_assignments()
        if self.get_advice().reason == STOP_EXHAUSTED.reason:
            self._stopping.set_advice(CONTINUE_POOL_GREW)
        return ValueOfInformation(self.state, self.model)

    def update(self) -> None:
        self.model.synchronize_with_log()
        self._acquisition = None
        self._results = Results(self.model)
        if self._removed is not self.state.removed:
            self._removed = self.state.removed
            self._candidates.update_mass()

    def revise_model(self, entries: list[Entry], grown: bool = False) -> None:
        model = self.model
        state = self.state
        partition = state.partition
        # Answers that are set aside leave behind the provisional classes that they had joined.
        is_reset = any(isinstance(entry, SetAside) for entry in entries)
        if not state.new_classes:
            self._discovery.close_classes(list(filter(partition.is_provisional, model.class_ids)))
        elif grown or is_reset or not model.class_ids:
            self._discovery.open_cluster_classes()
            self._stopping.set_advice(CONTINUE_POOL_GREW if grown else CONTINUE_NEW_ERRORS)
        if any(isinstance(entry, Divide) for entry in entries):
            self._stopping.restart()
        if metric := model.propose_metric():
            state.event_log.append_model_entry(metric)
            model.synchronize_with_log()
        self._results = Results(model)
        if not (entries or grown):
            return
        answers = [entry for entry in entries if isinstance(entry, Answer)]
        labelled_rows = [entry.row for entry in entries if isinstance(entry, Label)]
        new_label_count = len(partition.labels) if grown else len(labelled_rows)
        self._refit_error_rates(len(answers), new_label_count)
        if labelled_rows:
            self._discovery.close_labelled_clusters(labelled_rows)
        self._acquisition = self._revise_classes(answers)
        self._update_advice(has_new_answers=bool(answers))

    def propose_classes(self, rows: list[int]) -> None:
        if self.state.new_classes:
            self._discovery.open_cluster_classes(rows)
            self._stopping.set_advice(CONTINUE_POOL_GREW)

    def select_question(self) -> Question | None:
        acquisition = self._acquisition
        self._acquisition = None
        probe = self._probe_sampler.select_probe(self._stopping.idleness)
        return probe or self._select_by_value(acquisition)

    def select_page(self, timing: Timing) -> Page | None:
        probe = self._probe_sampler.select_probe(self._stopping.idleness)
        if not probe and (page := self._selection.select_page(timing)):
            return page
        probe = probe or self._probe_sampler.select_image_probe()
        return timing.make_pair_page(probe) if probe else None

    def get_advice(self) -> Advice:
        return self._stopping.advice

    def get_landmarks(self, rows: IndexArray) -> Landmarks:
        return build_landmarks(self.model.inducing, self.model.points, rows)

    def predict_answers(self, answers: list[Answer]) -> list[Expectation | None]:
        return predict_answers(self.model, answers)

    def classify_points(self, points: Float32Array) -> tuple[IndexArray, Float32Array]:
        model = self.model
        if not model.class_ids or not len(points):
            return np.full(len(points), -1), np.zeros(len(points), np.float32)
        interpolation = model.inducing.interpolate_points(points)
        columns, probabilities, _ = self._results.assignments.classify_points(points, interpolation)
        self._results.fragments.relabel_rows(columns, probabilities)
        confidence = self._results.compute_confidence(columns, probabilities)
        return np.array(model.class_ids)[columns], confidence

    def label_pool(self) -> IndexArray:
        if not self.model.class_ids:
            return np.full(len(self.state.points), -1)
        return np.asarray(np.array(self.model.class_ids)[self._results.labels[0]])

    def get_fragment_ids(self) -> list[int]:
        class_ids = self.model.class_ids
        return list(compress(class_ids, self._results.fragments.is_fragment)) if class_ids else []

    def get_confidence(self) -> Float32Array:
        if not self.model.class_ids:
            return np.zeros(len(self.state.points), np.float32)
        return self._results.confidence

    def get_membership(self) -> Float32Array:
        return self._results.membership if self.model.class_ids else self.get_confidence()

    def estimate_accuracy(
        self, confidence: Float32Array, confirmed_fraction: float
    ) -> tuple[float, float]:
        return self._results.interval

    def passes_accuracy_test(self, target: float) -> bool:
        return bool(self.model.class_ids) and self._results.passes_accuracy_test(target)

    def get_probabilities(self, rows: list[int]) -> Float32Array:
        model = self.model
        error_rate = model.calibrator.error_rate
        probabilities = np.zeros((len(rows), len(model.class_ids)), np.float32)
        for chunk in split_into_chunks(len(rows) if model.class_ids else 0, 512):
            assignments = self._results.assignments
            predictions = predict_leave_one_out(model, assignments, rows[chunk], "row")
            probabilities[chunk] = predictions.probabilities[:, :-1]
            for index, column in enumerate(predictions.member_columns, chunk.start):
                if column is not None and not is_judged_alone(self.state.partition, rows[index]):
                    probabilities[index] *= error_rate
                    probabilities[index, column] += 1 - error_rate
        return probabilities

    def estimate_reliabilities(self) -> dict[str, Reliability]:
        if not self.model.class_ids:
            return {}
        return estimate_reliabilities(self.model, self._results.assignments)

    def estimate_format_errors(self) -> dict[Format, Rate]:
        if not self.model.class_ids:
            return {}
        return estimate_format_errors(self.model, self._results.assignments)

    def estimate_group_error_rate(self) -> float | None:
        evidence = get_group_evidence(self.model, self._results.assignments)
        return evidence.error_rate if evidence else None

    def get_predicted_rows(self, class_id: int) -> tuple[IndexArray, float]:
        columns = self.model.posterior.columns
        if (column := columns.get(class_id)) is None:
            return np.zeros(0, np.int64), 0
        assignments = self._results.assignments
        inducing = self.model.inducing
        partition = self.state.partition
        nodes = np.flatnonzero(assignments.best_columns == column)
        nodes = nodes[np.argsort(-assignments.best_probability[nodes], kind="stable")]
        rows = inducing.rows[nodes].tolist()
        # Rows that a "no" keeps out of their likelier classes belong to it too.
        for row in partition.clustering.votes:
            if row < 0 or partition.get_class_id(row):
                continue
            cell = inducing.get_interpolation([row]).cells[0]
            refused = [columns[i] for i in partition.sum_votes_by_class([row]) if i in columns]
            probabilities = assignments.probabilities[cell] + 1e-20
            probabilities[refused] = 0
            if probabilities.argmax() == column != assignments.best_columns[cell]:
                rows.append(row)
        return np.array(rows, np.int64), float(self._candidates.mass[nodes].sum())

    def find_lookalikes(self, count: int) -> list[tuple[int, int, float]]:
        class_ids = self.model.class_ids
        if len(class_ids) < 2:
            return []
        directed = self._results.class_pairs.probabilities[:, :-1]
        is_shown = ~self._results.fragments.is_fragment
        probabilities = np.triu(np.maximum(directed, directed.T)) * np.outer(is_shown, is_shown)
        best = np.unravel_index(argsort_top_k(probabilities.ravel(), count), probabilities.shape)
        return [
            (class_ids[first], class_ids[second], float(probabilities[first, second]))
            for first, second in zip(*best, strict=True)
            if probabilities[first, second]
        ]

    def _select_by_value(self, acquisition: Acquisition | None) -> Question | None:
        """Return the most valuable question. If none has a value, probe an imported label."""
        question = self._selection.select_question(acquisition)
        return question or self._probe_sampler.select_image_probe()

    def _refit_error_rates(self, new_answer_count: int, new_label_count: int) -> None:
        """Refit the annotators' weights and the labels' error rates, if enough is new."""
        state = self.state
        partition = state.partition
        is_team = len(partition.history.annotators) > 1
        weights_are_due = len(partition.answers) % ANNOTATOR_REFIT_INTERVAL < new_answer_count
        labels_are_due = new_label_count > LABEL_REFIT_FRACTION * len(partition.labels)
        weights = propose_weights(self.model) if is_team and weights_are_due else None
        label_errors = propose_label_errors(self.model) if labels_are_due else None
        for entry in (weights, label_errors):
            if entry is not None:
                state.event_log.append_model_entry(entry)
                self.model.synchronize_with_log()

    def _revise_classes(self, answers: list[Answer]) -> Acquisition | None:
        """Close and open provisional classes after `answers`, and evaluate new candidates."""
        partition = self.state.partition
        logged_answers = partition.answers[len(partition.answers) - len(answers) :]
        if any(a.same and a.expected and a.expected.is_group for a in logged_answers):
            self._discovery.close_duplicate_classes()
        queries = [answer.query for answer in answers]
        asked_ids = filter(None, (partition.get_class_id(answer.sample) for answer in answers))
        recent_rows = [*queries, *map(partition.get_representative_row, asked_ids)]
        acquisition = self._candidates.evaluate_for_pair(recent_rows)
        for _ in answers:
            if not (acquisition and self._discovery.open_new_class(acquisition)):
                break
            acquisition = self._candidates.evaluate_for_pair(recent_rows)
        return acquisition

    def _update_advice(self, has_new_answers: bool) -> None:
        model = self.model
        acquisition = self._acquisition
        if not self.state.open_questions and self._select_by_value(acquisition) is None:
            self._stopping.record_value(None)
        elif has_new_answers or self.get_advice().stop:
            # The error rate includes the rows of unfound classes, which the look-ahead may miss.
            is_unobserved = model.posterior.variance > model.hyperparameters.noise_variance
            errors = (1 - model.assignments.best_probability) * is_unobserved
            error_rate = float(np.average(errors, weights=model.inducing.mass))
            best_value = float(acquisition.values.max()) if acquisition else 0
            value = max(best_value, MIN_VALUE_PER_ERROR_RATE * error_rate)
            self._stopping.record_value(value, not self._probe_sampler.needs_class_probes)

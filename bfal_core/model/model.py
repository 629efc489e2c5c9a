"""The model of the default strategy, kept in step with the log."""

from functools import cached_property

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from bfal_core.indexes.base import Index
from bfal_core.log import Answer, LabelErrors, Metric
from bfal_core.model.assignments import Assignments
from bfal_core.model.block_weights import fit_block_weights, select_fit_rows
from bfal_core.model.calibrator import VOTE, Calibrator, decode_case
from bfal_core.model.inducing import InducingPoints
from bfal_core.model.metric import embed_inducing_points
from bfal_core.model.posterior import UNOBSERVED, Observation, Posterior
from bfal_core.model.prior import Prior
from bfal_core.model.probes import Probes
from bfal_core.model.soft_evidence import SoftEvidence
from bfal_core.partition import Partition
from bfal_core.state import LearnerState

MAX_OBSERVATIONS = 12_000  # beyond these, only every second, fourth, ... member is observed
MAX_INDEXED_ROWS = 100_000  # annoy takes about 2 s to build this many
CONFUSABLE_CLASS_COUNT = 4  # the classes that a wrong label is likely to name


class Model:
    """The prior, posterior and calibrator for the current log.

    Attributes:
        calibrator, group_calibrator: for single images, and for classes or parts of them.
        points: the inducing points under `metric`.
        class_ids: the class id of each column.
        assignments: tracks the posterior approximately, for choosing questions. Results for the
            user come from `compute_exact_assignments`.
        merge_count: how many classes answers have merged into others.
        merge_rate: the measured rate at which unrelated classes are one category.
    """

    def __init__(self, state: LearnerState, inducing: InducingPoints) -> None:
        self.state = state
        self.inducing = inducing
        self.hyperparameters = state.hyperparameters
        self.calibrator = Calibrator(self.hyperparameters.image_prior, self.hyperparameters)
        self.group_calibrator = Calibrator(self.hyperparameters.group_prior, self.hyperparameters)
        self._classified_inputs: tuple[object, ...] = ()
        self._reset_answers(state.partition)
        self._rebuild_posterior(state.event_log.get_latest(Metric))

    def synchronize_with_log(self) -> None:
        """Apply the entries that the log has gained or lost."""
        metric = self.state.event_log.get_latest(Metric)
        if metric is not self.metric:
            self._rebuild_posterior(metric)
        else:
            self._apply_changes()
            self.assignments.update_stale_points()

    def compute_exact_assignments(self) -> Assignments:
        """Return assignments that depend on the log alone, and not on the order of updates."""
        return Assignments(self.state, self.prior, self.posterior, self.calibrator)

    def classify_pool(self, exact: Assignments) -> tuple[IndexArray, Float32Array]:
        """Return each row's likeliest column and its probability, by the `exact` assignments.

        This takes seconds in a large pool, so it is reused after edits that change no input.
        """
        inputs = (
            self.posterior.version,
            *self.posterior.representative_rows,
            self.calibrator.weights.tobytes(),
            self.state.evidence_count,
            len(self.state.points),
        )
        if inputs != self._classified_inputs:
            interpolation = self.inducing.get_interpolation(slice(None))
            self._classified = exact.classify_points(self.state.points, interpolation)
            self._classified_inputs = inputs
        columns, probabilities, _ = self._classified
        return columns.copy(), probabilities.copy()

    def get_typicality(self, rows: list[int], class_id: int) -> Float32Array:
        """Return the probability of `class_id` at each row's inducing point."""
        cells = self.inducing.get_interpolation(rows).cells
        return np.asarray(self.assignments.probabilities[cells, self.posterior.columns[class_id]])

    def get_column(self, row: int) -> int | None:
        """Return the column of the class that `row` is a member of, if any."""
        return self.posterior.columns.get(self.state.partition.get_class_id(row) or 0)

    def get_excluded_columns(self, row: int) -> list[int]:
        """Return the classes outside the divided one that `row` was confirmed in, if any."""
        part_ids = self.state.partition.get_part_ids(row)
        columns = self.posterior.columns.items() if part_ids else ()
        return [column for class_id, column in columns if class_id not in part_ids]

    def find_neighbours(self, row: int, count: int) -> list[int]:
        """Return the `count` indexed rows that are nearest to `row`."""
        indexed_rows, index = self._row_index
        return list(indexed_rows[index.find_neighbours(self.state.points[row], count)].tolist())

    @cached_property
    def _row_index(self) -> tuple[IndexArray, Index]:
        """An index of all rows, or of those in the whole pool that are likeliest to be rare."""
        state = self.state
        outlier_scores = state.features.get_outlier_scores(slice(None))
        rows = np.sort(argsort_top_k(outlier_scores, MAX_INDEXED_ROWS))
        return rows, state.make_index(state.points[rows], state.seed)

    def is_representative(self, row: int) -> bool:
        """Return whether `row` stands for its whole class in questions."""
        partition = self.state.partition
        class_id = partition.get_class_id(row)
        return class_id is not None and partition.get_representative_row(class_id) == row

    @property
    def confusable_class_count(self) -> int:
        return max(min(len(self.class_ids) - 1, CONFUSABLE_CLASS_COUNT), 1)

    @property
    def confirmed_class_count(self) -> int:
        """The number of classes with more than one member."""
        return int(self._has_second_member.sum())

    def get_label_error_rate(self, source: str | None) -> float:
        """Return the fitted fraction of wrong labels of `source`, or else the prior's."""
        fitted = self.state.event_log.get_latest(LabelErrors) or LabelErrors(())
        return dict(fitted.rates).get(source, self.hyperparameters.label_error_rate)

    def propose_metric(self) -> Metric | None:
        """Return a metric for the current classes if a refit is due, and otherwise None."""
        evidence_count = self.state.evidence_count
        if not self._is_refit_due(evidence_count):
            return None
        block_widths = self.state.features.block_widths
        block_weights = self._fit_block_weights()
        if len(self.class_ids) < 2:
            return Metric((), (), (), evidence_count, block_widths, block_weights)
        relative_mass = self.inducing.mass / self.inducing.mass.max()
        probabilities = (self.assignments.best_probability * relative_mass).astype(float).round(3)
        return Metric(
            rows=tuple(self.inducing.rows.tolist()),
            classes=tuple(np.array(self.class_ids)[self.assignments.best_columns].tolist()),
            probabilities=tuple(probabilities.tolist()),
            evidence_count=evidence_count,
            block_widths=block_widths,
            block_weights=block_weights,
        )

    def _is_refit_due(self, evidence_count: int) -> bool:
        if self.state.options.kernel == "precomputed":  # the user's own similarity measure
            return False
        if self.metric is None:
            return evidence_count >= self.hyperparameters.first_refit
        features = self.state.features
        has_new_blocks = features.has_blocks and not features.match_block_weights(self.metric)
        next_refit = self.hyperparameters.refit_growth * self.metric.evidence_count
        return has_new_blocks or evidence_count >= next_refit

    def _fit_block_weights(self) -> tuple[float, ...]:
        features = self.state.features
        partition = self.state.partition
        if not features.has_blocks:
            return ()
        if len(self.class_ids) < 2:
            return features.prior_block_weights
        rows, class_indices = select_fit_rows(list(map(partition.get_members, self.class_ids)))
        return fit_block_weights(features.get_blocks(rows), class_indices, self.hyperparameters)

    def _rebuild_posterior(self, metric: Metric | None) -> None:
        self.metric = metric
        self.points = embed_inducing_points(self.state, self.inducing, metric)
        self.prior = Prior(self.points, self.hyperparameters)
        noise_variance = self.hyperparameters.noise_variance
        self.posterior = Posterior(self.inducing, self.prior.covariance, noise_variance)
        self._classified_inputs = ()
        self.class_ids: list[int] = []
        self._stride = 0  # differs from every real stride, so all rows are observed again
        self.assignments = self.compute_exact_assignments()
        self._apply_changes()
        self.assignments = self.compute_exact_assignments()
        self.posterior.drift[:] = 0

    def _reset_answers(self, partition: Partition) -> None:
        """Forget all answers. The log replaces its partition whenever it loses an entry."""
        self._partition = partition
        self._stride = 0
        self._clustering_version = -1
        self._answer_count = 0
        self.calibrator.clear_cases()
        self.group_calibrator.clear_cases()
        self.soft_evidence = SoftEvidence(self.hyperparameters)
        self.probes = Probes(partition, self.hyperparameters)

    def _apply_changes(self) -> None:
        partition = self.state.partition
        clustering = partition.clustering
        if partition is not self._partition:
            self._reset_answers(partition)
        for answer in partition.answers[self._answer_count :]:
            self._add_answer(answer, partition.annotator_weights.get(answer.by, 1))
        self._answer_count = len(partition.answers)

        rows = {node for node in clustering.changed_nodes if node >= 0}
        clustering.changed_nodes.clear()
        rows |= partition.find_released_neighbours(rows)
        stride = 1 << (len(clustering.votes) // MAX_OBSERVATIONS).bit_length()
        if stride != self._stride:
            rows.update(node for node in clustering.cluster_by_node if node >= 0)
            rows.update(self.posterior.observations)
        if stride != self._stride or clustering.version != self._clustering_version:
            rows.update(self.soft_evidence.soft_labels, partition.part_ids)
            self._update_classes()
        self._stride = stride
        self._clustering_version = clustering.version
        for class_id in set(filter(None, map(partition.get_class_id, rows))):
            self._update_class_members(class_id)
        self.posterior.set_observations(self._build_observations(sorted(rows)))
        self.calibrator.refit_if_due()
        self.group_calibrator.refit_if_due()
        # People are as reliable on groups as on images, where far more answers show it.
        self.group_calibrator.weights[VOTE] = self.calibrator.weights[VOTE]
        self.merge_rate = self.probes.estimate_merge_rate(len(self.class_ids))

    def _add_answer(self, answer: Answer, weight: float) -> None:
        self.soft_evidence.add_answer(answer, weight)
        self.probes.add_answer(answer, weight)
        if answer.same is None or weight != 1 or answer.expected is None:
            return
        if (case := decode_case(answer.expected.features)) is not None:
            calibrator = self.group_calibrator if answer.expected.is_group else self.calibrator
            calibrator.add_case(case, answer.same)

    def _update_classes(self) -> None:
        partition = self._partition
        class_ids = partition.get_class_ids()
        self.merge_count = sum(len(partition.get_joined_ids(i)) - 1 for i in class_ids)
        self._has_second_member = np.array(list(map(self._has_two_members, class_ids)), bool)
        if class_ids != self.class_ids:
            self.class_ids = class_ids
            representatives = list(map(partition.get_representative_row, class_ids))
            self.posterior.representative_rows = representatives
            self.assignments.reorder_classes(self.posterior.set_classes(class_ids))

    def _update_class_members(self, class_id: int) -> None:
        column = self.posterior.columns[class_id]
        representative = self._partition.get_representative_row(class_id)
        self.posterior.representative_rows[column] = representative
        self._has_second_member[column] = self._has_two_members(class_id)

    def _has_two_members(self, class_id: int) -> bool:
        clustering = self._partition.clustering
        return len(clustering.cluster_by_node[clustering.anchor_nodes[class_id]].nodes) > 1

    def _build_observations(self, rows: list[int]) -> dict[int, Observation]:
        """Return a one-hot target for each member, a soft label if there is one, or UNOBSERVED."""
        partition = self._partition
        observations = dict.fromkeys(rows, UNOBSERVED)
        rows = [row for row in rows if not row % self._stride or self.is_representative(row)]
        residuals = self.inducing.get_interpolation(rows).residual.tolist()
        for row, residual in zip(rows, residuals, strict=True):
            noise = self.hyperparameters.noise_variance + residual
            class_id = partition.get_class_id(row)
            if class_id and row not in partition.placeholders:
                if partition.is_imported(row):
                    noise += self.hyperparameters.label_noise_variance
                observations[row] = Observation({class_id: 1}, 1 / noise)
            elif not class_id and (soft_label := self.soft_evidence.get_soft_label(partition, row)):
                targets = {i: p for i, p in soft_label.items() if i in self.posterior.columns}
                probabilities = [*targets.values(), 1 - sum(targets.values())]
                noise += 1 - sum(p * p for p in probabilities)  # the variance of a one-hot draw
                observations[row] = Observation(targets, 1 / noise)
        return observations

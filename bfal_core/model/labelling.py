"""The results for one state of the model: labels, confidence and the accuracy estimate."""

import math
from collections import defaultdict
from functools import cached_property
from itertools import compress

import numpy as np

from bfal_core.arrays import Float32Array, Float64Array, IndexArray, split_into_chunks
from bfal_core.model.accuracy import (
    ClassPairs,
    RowProbabilities,
    compare_classes,
    compute_interval,
    compute_survival,
    correct_bias,
)
from bfal_core.model.assignments import Assignments
from bfal_core.model.fragments import Fragments, find_fragments
from bfal_core.model.group_evidence import get_group_evidence
from bfal_core.model.label_noise import compute_error_probabilities
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.model.probes import BiasPosterior
from bfal_core.partition import Partition

INITIAL_TRUST = 0.15  # the factor on confidence before any answer
MAX_DUPLICATE_ODDS_ERROR = 4  # the factor by which the estimate's lower end raises those odds


class Results:
    """Computes each result when it is first read. The model must have a class, and not change."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def assignments(self) -> Assignments:
        return self._model.compute_exact_assignments()

    @cached_property
    def fragments(self) -> Fragments:
        return find_fragments(self._model, self.assignments)

    @cached_property
    def labels(self) -> tuple[IndexArray, Float32Array]:
        """Each row's column, and for an inferred row the probability that it belongs there."""
        model = self._model
        partition = model.state.partition
        columns, probabilities = model.classify_pool(self.assignments)
        if evidence := get_group_evidence(model, self.assignments):
            evidence.relabel_rows(columns, probabilities)
        for class_id, column in model.posterior.columns.items():
            columns[partition.get_members(class_id)] = column
        self.fragments.relabel_rows(columns, probabilities)
        self._apply_negative_votes(columns, probabilities)
        return columns, probabilities

    @cached_property
    def class_pairs(self) -> ClassPairs:
        return compare_classes(
            self._model, self.assignments, list(range(len(self._model.class_ids)))
        )

    @cached_property
    def confidence(self) -> Float32Array:
        """(n,) the probability that each label is correct."""
        partition = self._model.state.partition
        columns, probabilities, is_inferred = self._row_probabilities
        unbiased = np.where(is_inferred, correct_bias(probabilities, self._bias), probabilities)
        confidence = self._apply_class_uncertainty(columns, unbiased)
        # Where a person named the class, only the row's membership can be wrong.
        labelled = [row for row in partition.labels if not is_inferred[row]]
        confidence[labelled] = np.minimum(probabilities[labelled], 1 - 1e-6)
        confidence[list(partition.pins)] = 1
        return confidence

    @property
    def membership(self) -> Float32Array:
        """(n,) the probability that each row belongs to its class, before probes correct it."""
        return self._row_probabilities.probabilities

    def compute_confidence(self, columns: IndexArray, probabilities: Float32Array) -> Float32Array:
        """Return the confidence in labels that are inferred with these `probabilities`."""
        return self._apply_class_uncertainty(columns, correct_bias(probabilities, self._bias))

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The interval for the accuracy of the rows that are in the pool."""
        rows = self._estimated_rows
        pessimistic = self._compute_survival(self._model.merge_rate.upper, MAX_DUPLICATE_ODDS_ERROR)
        low, high = compute_interval(rows, self._bias, pessimistic)
        # Without answers, nothing shows whether the calibrator's prior suits this pool.
        return low * self._trust, high + (1 - high) * self._warmup

    def passes_accuracy_test(self, target: float) -> bool:
        """Return whether the image probes show few enough errors among the inferred rows."""
        inferred_fraction = float(self._estimated_rows.is_inferred.mean())
        max_error_rate = (1 - target) / inferred_fraction if inferred_fraction else 1
        return self._model.probes.shows_error_rate_below(max_error_rate)

    def _apply_negative_votes(self, columns: IndexArray, probabilities: Float32Array) -> None:
        """Relabel, in place, each inferred row whose class has given it more no than yes."""
        model = self._model
        clustering = model.state.partition.clustering
        is_fragment = self.fragments.is_fragment
        fragment_ids = set(compress(model.class_ids, is_fragment))

        def get_refused_columns(row: int) -> list[int]:
            net_votes = defaultdict[int, float](float)
            for other, weight in clustering.votes.get(row, {}).items():
                if other >= 0:
                    net_votes[int(columns[other])] += weight
            refused = [column for column, weight in net_votes.items() if weight < 0]
            return refused + model.get_excluded_columns(row)

        rows = sorted(
            row
            for row, cluster in clustering.cluster_by_node.items()
            if row >= 0
            and fragment_ids.issuperset(cluster.ids)
            and columns[row] in get_refused_columns(row)
        )
        for chunk in split_into_chunks(len(rows), 256):
            predictions = predict_leave_one_out(model, self.assignments, rows[chunk])
            for row, options in zip(rows[chunk], predictions.probabilities, strict=True):
                allowed = options[:-1] + 1e-20
                allowed[get_refused_columns(row)] = 0
                total = allowed.sum() + options[-1]
                allowed[is_fragment] = 0
                if allowed.any():
                    columns[row] = np.argmax(allowed)
                    probabilities[row] = allowed.max() / total

    @cached_property
    def _row_probabilities(self) -> RowProbabilities:
        model = self._model
        partition = model.state.partition
        columns, probabilities = self.labels
        shown_ids = compress(model.class_ids, ~self.fragments.is_fragment)
        members = [row for class_id in shown_ids for row in partition.iter_members(class_id)]
        leaves = [row for row in members if is_judged_alone(partition, row)]
        probabilities = probabilities.copy()
        probabilities[members] = 1 - model.calibrator.error_rate
        probabilities[leaves] = 1 - compute_error_probabilities(model, self.assignments, leaves)
        probabilities[list(partition.pins)] = 1
        is_inferred = np.ones(len(columns), bool)
        is_inferred[members] = False
        return RowProbabilities(columns, probabilities, is_inferred)

    @cached_property
    def _estimated_rows(self) -> RowProbabilities:
        """The rows in the pool. An unchecked imported label counts as inferred.

        It may be a model's, and then it agrees with the features whether or not it is correct.
        """
        state = self._model.state
        rows = self._row_probabilities
        is_inferred = rows.is_inferred.copy()
        is_inferred[list(filter(state.partition.is_imported, state.partition.labels))] = True
        return rows._replace(is_inferred=is_inferred).select_rows(~state.removed)

    @cached_property
    def _bias(self) -> BiasPosterior:
        return self._model.probes.estimate_bias()

    @cached_property
    def _survival(self) -> Float64Array:
        return self._compute_survival(self._model.merge_rate.likeliest)

    @cached_property
    def _warmup(self) -> float:
        """Decays from 1 to 0 as answers, labels and decisions accumulate, or cover the pool."""
        state = self._model.state
        evidence_count = state.evidence_count + len(state.partition.pins)
        decay = math.exp(-((evidence_count / state.hyperparameters.warmup_answers) ** 2))
        return decay * float(self._row_probabilities.is_inferred.mean())

    @property
    def _trust(self) -> float:
        return 1 - (1 - INITIAL_TRUST) * self._warmup

    def _compute_survival(self, merge_rate: float, odds_factor: float = 1) -> Float64Array:
        model = self._model
        if all(map(model.state.partition.is_decided, model.class_ids)):
            return np.ones(len(model.class_ids))
        weight = odds_factor * model.hyperparameters.duplicate_weight
        return compute_survival(self.class_pairs, weight, merge_rate)

    def _apply_class_uncertainty(
        self, columns: IndexArray, probabilities: Float32Array
    ) -> Float32Array:
        factors = (self._trust * self._survival).astype(np.float32)
        return np.asarray(probabilities * factors[columns], np.float32)


def is_judged_alone(partition: Partition, member: int) -> bool:
    """Return whether `member` can leave its class alone: no decision or other row holds it."""
    return member not in partition.pins and partition.clustering.is_leaf(member)

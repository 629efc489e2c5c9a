"""Groups of rows that are probably of one class, such as tracks, as fallible evidence.

Each group has a class z, drawn from the pool's class frequencies pi. With one error rate e, a group
is bad with probability e, and each row of a good group is a stray with probability e. Strays, and
the rows of a bad group, have classes of their own, drawn from pi. All other rows are of class z.

With p_j the class probabilities of row j, from its features and its answers, the other rows of row
i's group give the posterior

    q(z) ~ (1 - e) pi_z prod_j ((1 - e) p_jz / pi_z + e) ^ w_j        q(bad) ~ e

and row i's own probabilities are multiplied by the likelihood ratio

    r_c = (1 - e) q(c) / pi_c + e (1 - q(bad)) + q(bad)

A row with answers or a label has w = 1. The frames of a track look alike, so the predictions for
the others are not independent: together they count as at most MAX_PREDICTION_WEIGHT rows.

Two rows of a group are tied with probability t = (1 - e)^3, and e maximizes the pairwise likelihood

    prod_(i, j) (t sum_c p_ic p_jc / pi_c + 1 - t) ^ w_ij

Groups that say nothing about the classes give e = 1, and so r = 1.
"""

from functools import cached_property
from weakref import WeakKeyDictionary, proxy

import numpy as np
from scipy import sparse
from scipy.special import softmax

from bfal_core.arrays import BoolArray, Float32Array, IndexArray, split_into_chunks
from bfal_core.model.assignments import Assignments
from bfal_core.model.model import Model

MAX_PREDICTION_WEIGHT = 2.0
# Features can follow a column that classes do not follow, such as a camera. So the pairs of a
# random sample of rows count as this many, and the pairs of answered rows can outweigh them.
MAX_SAMPLED_PAIR_WEIGHT = 20.0
ERROR_RATES = np.geomspace(0.01, 1, 41)
CORRECTED_ERROR_FRACTION = 0.7  # of the features' errors, by groups without error
# Compute budgets.
FITTED_GROUP_COUNT = 100
MAX_FITTED_ROWS = 2000
CHUNK_SIZE = 4096

_cache = WeakKeyDictionary[Assignments, tuple[object, "GroupEvidence"]]()


class GroupEvidence:
    """The evidence of `state.row_groups` in one state of a model that has a class."""

    def __init__(self, model: Model, assignments: Assignments) -> None:
        self._model: Model = proxy(model)  # The model refers to the cache's key.
        self._groups = model.state.row_groups
        probabilities = np.column_stack([assignments.probabilities, assignments.new_probability])
        self._cell_probabilities = probabilities
        sizes = model.inducing.mass @ probabilities + 1
        self._frequencies = sizes / sizes.sum()
        partition = model.state.partition
        nodes = np.fromiter(partition.clustering.cluster_by_node, np.int64)
        rows = np.setdiff1d(nodes[nodes >= 0], list(partition.placeholders))
        self._answered_rows = rows[self._groups.get_indices(rows) >= 0]

    @cached_property
    def error_rate(self) -> float:
        """The estimate of e."""
        groups = self._groups
        rng = np.random.default_rng(0)
        indices = groups.get_indices(rng.choice(groups.grouped_rows, FITTED_GROUP_COUNT))
        sampled = self._compute_agreement(groups.sample_rows(np.unique(indices)))
        answered = self._compute_agreement(self._answered_rows)
        tied = (1 - ERROR_RATES[:, None]) ** 3
        weight = min(1, MAX_SAMPLED_PAIR_WEIGHT / len(sampled))
        log_likelihood = weight * np.log1p(tied * (sampled - 1)).sum(axis=1)
        log_likelihood += np.log1p(tied * (answered - 1)).sum(axis=1)
        return float(ERROR_RATES[log_likelihood.argmax()])

    def compute_ratios(self, rows: IndexArray) -> Float32Array:
        """Return (m, classes + 1) r for `rows`, which must have groups. The last is a new class."""
        groups = self._groups
        error = self.error_rate
        indices, positions = np.unique(groups.get_indices(rows), return_inverse=True)
        answered = self._get_answered_rows(indices)
        others = np.union1d(groups.sample_rows(indices), answered)
        others = others[~self._model.state.removed[others]]
        other_positions = np.searchsorted(indices, groups.get_indices(others))
        is_predicted = ~np.isin(others, answered)
        counts = np.bincount(other_positions, is_predicted, len(indices))
        group_weights = MAX_PREDICTION_WEIGHT / np.maximum(counts, MAX_PREDICTION_WEIGHT)
        weights = np.where(is_predicted, group_weights[other_positions], 1).astype(np.float32)
        relative = self._get_probabilities(others) / self._frequencies
        log_factors = weights[:, None] * np.log((1 - error) * relative + error)
        membership = sparse.csr_array(
            (np.ones(len(others), np.float32), (other_positions, np.arange(len(others)))),
            (len(indices), len(others)),
        )
        log_good = (membership @ log_factors)[positions]
        _, own_positions, own_factors = np.intersect1d(rows, others, return_indices=True)
        log_good[own_positions] -= log_factors[own_factors]
        log_good += np.log((1 - error) * self._frequencies + 1e-30)
        log_bad = np.full((len(rows), 1), np.log(error), np.float32)
        good, bad = np.split(softmax(np.hstack([log_good, log_bad]), axis=1), [-1], axis=1)
        return np.asarray((1 - error) * (good / self._frequencies + bad) + error, np.float32)

    def relabel_rows(self, columns: IndexArray, probabilities: Float32Array) -> None:
        """Apply r, in place, to the pool's (n,) likeliest `columns` and their `probabilities`."""
        grouped_rows = self._groups.grouped_rows
        for chunk in split_into_chunks(len(grouped_rows), CHUNK_SIZE):
            rows = grouped_rows[chunk]
            likeliest = np.arange(len(rows)), columns[rows]
            # The other classes share the rest as they do in the row's cell.
            odds = self._get_cell_probabilities(rows)
            odds[likeliest] = 0
            odds *= ((1 - probabilities[rows]) / (odds.sum(axis=1) + 1e-12))[:, None]
            odds[likeliest] = probabilities[rows]
            odds *= self.compute_ratios(rows)
            columns[rows] = odds[:, :-1].argmax(axis=1)
            probabilities[rows] = odds[:, :-1].max(axis=1) / (odds.sum(axis=1) + 1e-12)

    def adjust_gains(self, rows: list[int], gains: Float32Array) -> None:
        """Add the effect of the groups, in place, to the (m, outcomes) `gains` of `rows`.

        The outcomes are in the order of their probability. Any but the first corrects a row's whole
        group, unless that has a member already. Groups also correct most errors of other rows that
        the features alone would make.
        """
        groups = self._groups
        tied = (1 - self.error_rate) ** 3
        indices = groups.get_indices(rows)
        answered = self._get_answered_rows(indices).tolist()
        members = [row for row in answered if self._model.get_column(row) is not None]
        has_followers = (indices >= 0) & ~np.isin(indices, groups.get_indices(members))
        grouped_fraction = len(groups.grouped_rows) / len(self._model.state.points)
        own_gains = np.minimum(gains[:, :-1], 1) * (np.arange(gains.shape[1] - 1) > 0)
        remaining_fraction = 1 - CORRECTED_ERROR_FRACTION * tied * grouped_fraction
        gains[:, :-1] = np.maximum(remaining_fraction * gains[:, :-1], own_gains)
        gains[:, 1:] += (tied * has_followers * (groups.sizes.take(indices) - 1))[:, None]

    def _get_answered_rows(self, indices: IndexArray) -> IndexArray:
        """Return the rows with answers or a label in the groups `indices`."""
        is_selected = np.isin(self._groups.get_indices(self._answered_rows), indices)
        return self._answered_rows[is_selected]

    def _get_cell_probabilities(self, rows: IndexArray) -> Float32Array:
        cells = self._model.inducing.get_interpolation(rows).cells
        return np.asarray(self._cell_probabilities.take(cells, axis=0))

    def _get_probabilities(self, rows: IndexArray) -> Float32Array:
        """Return the (m, classes + 1) p of `rows`, which is one-hot for a member of a class."""
        model = self._model
        probabilities = self._get_cell_probabilities(rows)
        for index in np.flatnonzero(np.isin(rows, self._answered_rows)).tolist():
            row = int(rows[index])
            odds = probabilities[index]
            if (column := model.get_column(row)) is not None:
                odds[:] = 0
                odds[column] = 1
                continue
            for class_id, votes in model.state.partition.sum_votes_by_class([row]).items():
                if votes < 0 and class_id in model.posterior.columns:
                    odds[model.posterior.columns[class_id]] *= model.calibrator.error_rate
            odds /= odds.sum() + 1e-30
        return probabilities

    def _compute_agreement(self, rows: IndexArray) -> Float32Array:
        """Return sum_c p_ic p_jc / pi_c for a chain of pairs through each group's `rows`."""
        rows = rows[np.argsort(self._groups.get_indices(rows), kind="stable")][:MAX_FITTED_ROWS]
        probabilities = self._get_probabilities(rows)
        agreement = (probabilities[1:] * probabilities[:-1]) @ (1 / self._frequencies)
        return np.asarray(agreement[np.diff(self._groups.get_indices(rows)) == 0])


def get_group_evidence(model: Model, assignments: Assignments) -> GroupEvidence | None:
    """Return the cached evidence for `assignments`, or None without a group or a class."""
    state = model.state
    if not len(state.row_groups.grouped_rows) or not model.class_ids:
        return None
    version = (state.partition, len(state.event_log.entries), state.row_groups, *model.class_ids)
    if assignments not in _cache or _cache[assignments][0] != version:
        _cache[assignments] = version, GroupEvidence(model, assignments)
    return _cache[assignments][1]


def compute_group_offsets(
    model: Model, assignments: Assignments, rows: list[int], is_single: BoolArray
) -> Float32Array:
    """Return (m, classes + 1) log r for those of `rows` that stand only for themselves, or 0."""
    offsets = np.zeros((len(rows), len(model.class_ids) + 1), np.float32)
    if evidence := get_group_evidence(model, assignments):
        has_group = is_single & (model.state.row_groups.get_indices(rows) >= 0)
        if has_group.any():
            offsets[has_group] = np.log(evidence.compute_ratios(np.array(rows)[has_group]))
    return offsets

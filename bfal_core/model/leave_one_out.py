"""Class probabilities of a row or a group of rows, predicted from all others and from its votes."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array
from bfal_core.model.assignments import Assignments
from bfal_core.model.calibrator import Features
from bfal_core.model.group_evidence import compute_group_offsets
from bfal_core.model.model import Model
from bfal_core.partition import Partition

MAX_NET_VOTES = 10
BORDER_NEIGHBOUR_COUNT = 16
BORDER_SCALE = 30  # the border feature is linear below 1 / BORDER_SCALE, and logarithmic above

# What a row stands for: itself; the subtree of rows that joined its class through it (which for a
# representative row is the class); or its class.
Scope = Literal["row", "subtree", "class"]


@dataclass(frozen=True)
class Predictions:
    """Leave-one-out predictions for m rows."""

    rows: list[int]
    groups: list[list[int]]  # the rows that each stands for
    member_columns: list[int | None]  # the class that each is a member of
    is_class: BoolArray  # (m,) it stands for its whole class
    is_group: BoolArray  # (m,) it stands for its class, or for several rows
    group_sizes: Float32Array  # (m,) for a group, the rows whose label follows it
    features: Features
    probabilities: Float32Array  # (m, classes + 1); the last is for a class of its own


def predict_leave_one_out(
    model: Model, assignments: Assignments, rows: list[int], scope: Scope = "subtree"
) -> Predictions:
    """Predict the class of each row's group as if the group had not been observed."""
    partition = model.state.partition
    posterior = model.posterior
    member_columns = list(map(model.get_column, rows))
    is_class = np.full(len(rows), scope == "class")
    if scope == "subtree":  # the first imported label of a class is as fallible as the others
        is_class[:] = [model.is_representative(r) and not partition.is_imported(r) for r in rows]
    groups = [
        [row] if scope == "row" else _get_group(partition, row, whole_class)
        for row, whole_class in zip(rows, is_class.tolist(), strict=True)
    ]
    is_group = is_class | [len(group) > 1 for group in groups]

    points = model.state.points[rows]
    mean = posterior.interpolate_values(rows, posterior.mean)
    variance = posterior.get_variance(rows, approximate=scope == "row")
    precision, information = posterior.get_natural_parameters(rows)
    regions = {}  # for each group, the inducing points whose label follows it
    for i in np.flatnonzero(is_group).tolist():
        column = member_columns[i]
        regions[i] = assignments.best_columns == column
        if is_class[i]:
            points[i] = assignments.class_means[column]
        observed = [row for row in groups[i] if row in posterior.observations]
        if len(groups[i]) == 1 or not observed:
            regions[i] &= is_class[i]
            continue
        # The group counts as one observation, at the mean of its members.
        precisions = np.array([posterior.observations[r].precision for r in observed], np.float32)
        precision[i] = information[i, column] = precisions.sum()
        nodes, weights = posterior.average_rows(observed, precisions)
        mean[i] = weights @ posterior.mean[nodes]
        if is_class[i]:
            variance[i] = mean[i, column] / precision[i]
        else:
            covariance = posterior.get_weighted_cross_covariance(nodes, weights)
            points[i] = model.state.points[observed].mean(axis=0)
            variance[i] = weights @ covariance[nodes]
            regions[i] &= covariance * precision[i] > posterior.mean[:, column] / 2

    # Divide the observation out of the posterior (Rasmussen and Williams 2006, equation 5.12).
    remainder = np.maximum(1 - precision * variance, 1e-4)
    mean = (mean - variance[:, None] * information) / remainder[:, None]
    residual = model.inducing.get_interpolation(rows).residual
    variance = np.clip(variance / remainder + residual, 0, 1)

    features = assignments.compute_features(rows, points, mean, variance)
    group_sizes = np.zeros(len(rows), np.float32)
    if regions:
        group_sizes[list(regions)] = [model.inducing.mass @ region for region in regions.values()]
        features.known["shared_border"] = _compute_borders(model, assignments, regions, len(rows))
        features.new |= _compute_group_features(model, assignments, groups, group_sizes, is_group)
    features.offsets = _compute_label_offsets(model, rows, is_class)
    features.offsets += compute_group_offsets(model, assignments, rows, ~is_group)
    for i, group in enumerate(groups):
        _set_votes(model, features.votes[i], group, is_class[i])
        if excluded := model.get_excluded_columns(rows[i]):
            features.offsets[i, [*excluded, -1]] -= model.calibrator.vote_weight
        if is_class[i] and (column := member_columns[i]) is not None:
            _apply_class_evidence(model, features.votes[i], features.offsets[i], column)
    probabilities = model.calibrator.predict_probabilities(features)
    if regions:
        group_features = features.select_rows(is_group)
        probabilities[is_group] = model.group_calibrator.predict_probabilities(group_features)
    return Predictions(
        rows, groups, member_columns, is_class, is_group, group_sizes, features, probabilities
    )


def _get_group(partition: Partition, row: int, whole_class: bool) -> list[int]:
    class_id = partition.get_class_id(row)
    if class_id and whole_class:
        return partition.get_members(class_id)
    if class_id is None or partition.clustering.is_leaf(row):
        return [row]
    return [node for node in next(partition.clustering.iter_subtrees(row)) if node >= 0]


def _compute_borders(
    model: Model, assignments: Assignments, regions: dict[int, BoolArray], row_count: int
) -> Float32Array:
    """Return (m, classes) the log fraction of each region's graph edges that end in each class."""
    class_count = len(model.class_ids)
    borders = np.zeros((row_count, class_count), np.float32)
    for i, region in regions.items():
        neighbours = model.prior.neighbours[region, 1 : BORDER_NEIGHBOUR_COUNT + 1].ravel()
        outside_columns = assignments.best_columns[neighbours[~region[neighbours]]]
        borders[i] = np.bincount(outside_columns, minlength=class_count) / max(len(neighbours), 1)
    return np.log1p(BORDER_SCALE * borders)


def _compute_group_features(
    model: Model,
    assignments: Assignments,
    groups: list[list[int]],
    group_sizes: Float32Array,
    is_group: BoolArray,
) -> dict[str, Float32Array]:
    """Return the features that tell whether a group is a class of its own."""
    indicator = is_group.astype(np.float32)
    merges_per_class = model.merge_count / (model.confirmed_class_count + 1)
    placeholders = model.state.partition.placeholders
    member_counts = [len(group) - len(placeholders.intersection(group)) for group in groups]
    return {
        "member_count": np.log(np.maximum(member_counts, 1), dtype=np.float32),
        "group_size": indicator * assignments.compute_log_size(group_sizes),
        "merge_rate": indicator * math.log1p(merges_per_class),
    }


def _compute_label_offsets(model: Model, rows: list[int], is_class: BoolArray) -> Float32Array:
    """Return the log likelihood ratio of each row's imported label, in its class's column."""
    partition = model.state.partition
    offsets = np.zeros((len(rows), len(model.class_ids) + 1), np.float32)

    @cache
    def get_evidence(source: str | None, class_id: int) -> tuple[int | None, float]:
        error = model.get_label_error_rate(source)
        column = model.posterior.columns.get(partition.get_current_id(class_id) or 0)
        return column, math.log((1 - error) / error * model.confusable_class_count)

    for i, label in enumerate(map(partition.labels.get, rows)):
        if label and not is_class[i]:
            column, log_ratio = get_evidence(label.by, label.class_id)
            if column is not None:
                offsets[i, column] = log_ratio
    return offsets


def _set_votes(model: Model, votes: Float32Array, group: list[int], is_class: bool) -> None:
    partition = model.state.partition
    columns = model.posterior.columns
    excused = model.soft_evidence.count_excusable_refusals(partition, group) if is_class else {}
    for class_id, net_votes in partition.sum_votes_by_class(group).items():
        if class_id in columns:
            counted_votes = net_votes + excused.get(class_id, 0)
            votes[columns[class_id]] = max(-MAX_NET_VOTES, min(counted_votes, MAX_NET_VOTES))


def _apply_class_evidence(
    model: Model, votes: Float32Array, offsets: Float32Array, column: int
) -> None:
    """Apply the constraints and the soft evidence on merging the class in `column`."""
    partition = model.state.partition
    columns = model.posterior.columns
    class_id = model.class_ids[column]
    votes[column] = -np.inf
    votes[-1] = 0  # staying separate is the option "new", even if new classes are disabled
    if partition.is_constrained(class_id):
        forbidden = [c for i, c in columns.items() if not partition.can_join(class_id, i)]
        votes[forbidden] = -np.inf
    for other_id, log_odds in model.soft_evidence.get_duplicate_log_odds(
        partition, class_id
    ).items():
        if other_id in columns:
            offsets[columns[other_id]] += log_odds

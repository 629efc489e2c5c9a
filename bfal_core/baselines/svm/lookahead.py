"""Retrain the SVMs with one more labelled point, for the look-ahead strategies."""

import numpy as np
from scipy.sparse import csr_array

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.baselines.svm.one_vs_one import OneVsOneSvm, compute_margin
from bfal_core.baselines.svm.solver import iter_batches, solve_smo


def retrain_with_candidates(
    svm: OneVsOneSvm,
    points: Float32Array,
    labels: IndexArray,
    opponents: IndexArray,
    probes: Float32Array,
) -> tuple[Float32Array, Float32Array]:
    """Retrain the SVM of each label against each opponent, with a point added to that label.

    Training is warm-started from the current solution, and `svm` is not changed.

    Args:
        points: (c, d) candidates.
        labels: (c, g) the class indices to try for each.
        opponents: (c, g, r) the class indices to train each label against.
        probes: (p, d) where to evaluate the new SVMs.

    Returns their (c, g, r) margins, and their (c, g, r, p) outputs.
    """
    all_points = np.vstack([svm.points, points])
    gram = svm.compute_gram_matrix(all_points)
    probe_kernel = svm.kernel(all_points, probes)
    candidate_rows = len(svm.rows) + np.indices(opponents.shape)[0].ravel()
    firsts = np.repeat(labels.ravel(), opponents.shape[2])
    seconds = opponents.ravel()
    margins = np.empty(opponents.size, np.float32)
    outputs = np.empty((opponents.size, len(probes)), np.float32)
    for batch in iter_batches(svm.sizes[firsts] + svm.sizes[seconds] + 1):
        new_rows = candidate_rows[batch, None]
        rows, signs, opposed = svm.get_pair_problems(firsts[batch], seconds[batch])
        weights = signs * svm.weights[rows, opposed]
        errors = signs * svm.errors[rows, opposed]
        new_errors = 1 - (gram[new_rows, rows] * weights).sum(axis=1, keepdims=True)
        rows = np.hstack([rows, new_rows])
        signs = np.hstack([signs, np.ones_like(new_errors)])
        weights = np.hstack([weights, np.zeros_like(new_errors)])
        errors = np.hstack([errors, new_errors])
        biases = solve_smo(gram, rows, signs, weights, errors)
        margins[batch] = compute_margin((weights * (signs + errors)).sum(axis=1))
        row_offsets = np.arange(0, rows.size + 1, rows.shape[1])
        sparse = csr_array(
            (weights.ravel(), rows.ravel(), row_offsets), shape=(len(batch), len(all_points))
        )
        outputs[batch] = sparse @ probe_kernel + biases[:, None]
    return margins.reshape(opponents.shape), outputs.reshape(*opponents.shape, len(probes))


def compute_lookahead_margins(
    svm: OneVsOneSvm, points: Float32Array, top_two: IndexArray
) -> Float32Array:
    """Return the (c, 2) margins between each point's `top_two` classes, under either label."""
    opponents = top_two[:, ::-1, None]
    margins, _ = retrain_with_candidates(svm, points, top_two, opponents, points[:0])
    return margins[:, :, 0]

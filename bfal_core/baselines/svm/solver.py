"""Sequential minimal optimization, as in LIBSVM, for thousands of small SVMs at once.

A look-ahead over 100 classes trains 10,000 of them, each on a few points. One library call for
each would take seconds.
"""

from collections.abc import Iterator

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array, IndexArray, split_into_chunks

PENALTY = 10.0  # the SVM's C
TOLERANCE = 0.02  # of the KKT conditions
MAX_STEPS = 1000
MAX_BATCH_ELEMENTS = 2**17  # problems times points in one batch: it stays in the cache


def iter_batches(sizes: IndexArray) -> Iterator[IndexArray]:
    """Yield batches of indices into `sizes`, grouped by size to limit padding."""
    levels = np.ceil(np.log2(sizes))
    if len(sizes) <= 32:  # padding a few costs less than a second batch
        levels[:] = levels.max(initial=0)
    for level in np.unique(levels):
        indices = np.flatnonzero(levels == level)
        for chunk in split_into_chunks(len(indices), max(1, MAX_BATCH_ELEMENTS >> int(level))):
            yield indices[chunk]


def solve_smo(
    gram: Float32Array,
    rows: IndexArray,
    signs: Float32Array,
    weights: Float32Array,
    errors: Float32Array,
) -> Float32Array:
    """Solve b SVM dual problems, updating `weights` and `errors` in place. Return the biases.

    Args:
        gram: the kernel between all points.
        rows: (b, m) each problem's points, as indices into `gram`.
        signs: (b, m) their labels, 1 or -1; 0 pads a smaller problem.
        weights: (b, m) a feasible start for sign * alpha, such as zeros.
        errors: (b, m) sign - gram @ weights at that start.
    """
    biases = np.zeros(len(rows), np.float32)
    active = np.arange(len(rows))
    upper = PENALTY * signs.clip(0, 1)
    lower = PENALTY * signs.clip(-1, 0)
    flat_gram = gram.ravel()
    w = weights  # w and e have the rows of the active problems only.
    e = errors
    for steps_left in range(MAX_STEPS, -1, -1):
        problems: IndexArray = np.arange(len(active))
        up_errors = np.where(w < upper, e, -np.inf)
        down_errors = np.where(w > lower, e, np.inf)
        i: IndexArray = up_errors.argmax(axis=1)
        max_error: Float32Array = up_errors[problems, i]
        min_error: Float32Array = down_errors.min(axis=1)
        is_running: BoolArray = (max_error - min_error > TOLERANCE) & (steps_left > 0)
        # Converged problems take steps of 0, and leave the batch once they are a third of it.
        if is_running.sum() <= 2 / 3 * len(active):
            weights[active] = w
            errors[active] = e
            biases[active] = (max_error + min_error) / 2
            if not is_running.any():
                break
            active = active[is_running]
            rows = rows[is_running]
            w = w[is_running]
            e = e[is_running]
            upper = upper[is_running]
            lower = lower[is_running]
            down_errors = down_errors[is_running]
            i = i[is_running]
            max_error = max_error[is_running]
            problems = problems[: len(active)]
            is_running = is_running[is_running]
        # Second-order working set selection (Fan, Chen and Lin 2005).
        kernel_i = flat_gram.take(rows[problems, i, None] * len(gram) + rows)
        gaps: Float32Array = np.maximum(max_error[:, None] - down_errors, 0)
        curvatures: Float32Array = np.maximum(2 - 2 * kernel_i, 1e-4)
        j: IndexArray = (gaps * gaps / curvatures).argmax(axis=1)
        max_increase: Float32Array = upper[problems, i] - w[problems, i]
        max_decrease: Float32Array = w[problems, j] - lower[problems, j]
        newton_step: Float32Array = gaps[problems, j] / curvatures[problems, j]
        max_step = np.minimum(max_increase, max_decrease)
        step = np.minimum(newton_step, max_step) * is_running
        w[problems, i] += step
        w[problems, j] -= step
        kernel_j = flat_gram.take(rows[problems, j, None] * len(gram) + rows)
        e -= step[:, None] * (kernel_i - kernel_j)
    return biases

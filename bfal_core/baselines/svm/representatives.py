"""Summarize the pool by a few points, with kernel k-means."""

import numpy as np

from bfal_core.arrays import Float32Array
from bfal_core.baselines.svm.kernels import Kernel

MAX_CLUSTERED_ROWS = 2000  # Their Gram matrix is held in memory.
ITERATION_COUNT = 20


def select_representatives(
    pool: Float32Array, count: int, kernel: Kernel, seed: int
) -> tuple[Float32Array, Float32Array]:
    """Return the medoids of up to `count` clusters, and each cluster's fraction of the pool."""
    points = pool[np.random.default_rng(seed).permutation(len(pool))[:MAX_CLUSTERED_ROWS]]
    gram = kernel(points, points)
    clusters = gram[:count].argmax(axis=0)
    for _ in range(ITERATION_COUNT):
        is_member = clusters == np.unique(clusters)[:, None]
        means = (is_member / is_member.sum(axis=1, keepdims=True)).astype(np.float32)
        similarities = means @ gram
        distances = (similarities * means).sum(axis=1, keepdims=True) - 2 * similarities
        clusters = distances.argmin(axis=0)
    nearest = np.where(is_member, distances, np.inf).argmin(axis=1)
    return points[nearest], is_member.mean(axis=1, dtype=np.float32)

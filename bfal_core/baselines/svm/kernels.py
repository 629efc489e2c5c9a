"""Kernels on unit vectors. Each is 1 between a point and itself, which the solver relies on."""

from collections.abc import Callable

import numpy as np

from bfal_core.arrays import Float32Array

Kernel = Callable[[Float32Array, Float32Array], Float32Array]  # (a, d) and (b, d) to (a, b)


def linear_kernel(first: Float32Array, second: Float32Array) -> Float32Array:
    return np.asarray(first @ second.T)


def polynomial_kernel(first: Float32Array, second: Float32Array) -> Float32Array:
    return np.asarray(((1 + first @ second.T) / 2) ** 3, np.float32)


def rbf_kernel(first: Float32Array, second: Float32Array) -> Float32Array:
    """Compute exp(-distance^2), the usual bandwidth for points with a total variance of 1."""
    values = (2 * first) @ second.T
    values -= 2
    return np.asarray(np.exp(values, out=values))


# A precomputed kernel has become the points' dot product before a strategy sees it.
KERNELS: dict[str, Kernel] = {
    "rbf": rbf_kernel,
    "linear": linear_kernel,
    "polynomial": polynomial_kernel,
    "precomputed": linear_kernel,
}

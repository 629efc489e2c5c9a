"""Array types, helpers and validation."""

import threading
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
IndexArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

CHUNK_SIZE = 8192  # rows per chunk, so that memory does not grow with the pool


def split_into_chunks(count: int, size: int = CHUNK_SIZE) -> list[slice]:
    """Return slices of at most `size` elements that cover range(count)."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class _BlasThreadLimit:
    """Limits BLAS to one thread while any Python thread is inside the context.

    The limit is process-wide, so only the first thread to enter sets it and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    @cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._limiter = self._controller.limit(limits=1, user_api="blas")
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._limiter.restore_original_limits()


_BLAS_THREAD_LIMIT = _BlasThreadLimit()


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context in which BLAS uses one thread, which is faster for small products."""
    return _BLAS_THREAD_LIMIT


def check_features(
    features: ArrayLike, name: str, dimensions: int | None = None
) -> NDArray[np.floating]:
    """Return `features` as an (n, d) array of finite numbers, copied only if it is not one yet."""
    if hasattr(features, "toarray"):
        raise ValueError(f"{name} is a sparse matrix: give {name}.toarray(), or fewer dimensions")
    try:
        array = np.asarray(features)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}")
    if array.ndim != 2:
        raise ValueError(f"{name} must have the shape (rows, dimensions), got shape {array.shape}")
    if dimensions is None and array.size == 0:
        raise ValueError(f"{name} is empty: shape {array.shape}")
    if dimensions is not None and array.shape[1] != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimensions, got shape {array.shape}")
    for chunk in split_into_chunks(len(array)):
        is_invalid = ~np.isfinite(array[chunk]).all(axis=1)
        if is_invalid.any():
            raise ValueError(
                f"{name} has NaN or infinity in row {chunk.start + is_invalid.argmax()}"
            )
    return array


def argsort_top_k(scores: NDArray[np.floating], count: int) -> IndexArray:
    """Return the indices of the `count` highest scores along the last axis, highest first."""
    count = min(count, scores.shape[-1])
    if count == 0:
        return np.zeros((*scores.shape[:-1], 0), np.int64)
    top_indices = np.argpartition(scores, -count, axis=-1)[..., -count:]
    order = np.argsort(-np.take_along_axis(scores, top_indices, -1), axis=-1, kind="stable")
    return np.take_along_axis(top_indices, order, -1)

"""Find the rows of the pool that are most similar to a text or an image."""

import threading

import numpy as np
from numpy.typing import NDArray

from bfal_core.projection import normalize_rows
from ml_backend.embedding.encoder import Features

# Up to this many rows, all are compared in full. Beyond, a projection selects the candidates.
MAX_EXACT_ROWS = 20_000
PROJECTION_WIDTH = 128
CANDIDATE_COUNT = 3_000
CHUNK_SIZE = 8_192
MAX_FIT_ROWS = 8_192


class SearchIndex:
    """An index of one set of (n, d) features, which may gain rows. Thread-safe."""

    def __init__(self, features: Features) -> None:
        sample = features[:MAX_EXACT_ROWS]
        self._center: Features = sample.sum(axis=0, dtype=np.float32) / max(len(sample), 1)
        self._projections: dict[int, _Projection] = {}  # by the first column that each covers
        self._lock = threading.Lock()

    def search_by_text(
        self, features: Features, text: Features, allowed: NDArray[np.bool_], count: int
    ) -> list[tuple[int, float]]:
        """Return (row, cosine) of the best `count` rows where the (n,) mask `allowed` is set.

        `text` is a (t,) unit vector in the space of the last t columns of `features`.
        """
        rows = self._select_candidates(features, text, allowed, by_angle=False)
        vectors = normalize_rows(features[rows, -len(text) :].astype(np.float32))
        return _select_top(rows, vectors @ text, count)

    def search_by_example(
        self,
        features: Features,
        example: Features,
        allowed: NDArray[np.bool_],
        count: int,
        scales: Features | float = 1.0,
    ) -> list[tuple[int, float]]:
        """As `search_by_text`, for a (d,) `example`, with cosines about the pool's center.

        Each centered column is multiplied by its factor in the (d,) `scales`.
        """
        query = normalize_rows((example - self._center) * scales)
        # Scaling the query twice equals scaling both sides, so new scales need no new projection.
        rows = self._select_candidates(features, query * scales, allowed, by_angle=True)
        vectors = normalize_rows((features[rows] - self._center) * scales)
        return _select_top(rows, vectors @ query, count)

    def prepare_projection(self, features: Features, width: int) -> None:
        """Project the last `width` columns of a large pool now, so that no search waits for it."""
        if len(features) > MAX_EXACT_ROWS:
            self._update_projection(features, width)

    def _update_projection(
        self, features: Features, width: int
    ) -> tuple[Features, list[tuple[Features, Features]]]:
        """Return `components` and `chunks` of the up-to-date projection of the last columns."""
        start = features.shape[1] - width
        columns = features[:, start:]
        with self._lock:
            if start not in self._projections:
                self._projections[start] = _Projection(columns, self._center[start:])
            projection = self._projections[start]
            projection.add_new_rows(columns)
            return projection.components, list(projection.chunks)

    def _select_candidates(
        self, features: Features, query: Features, allowed: NDArray[np.bool_], by_angle: bool
    ) -> NDArray[np.intp]:
        """Return the allowed rows whose last len(query) columns may match `query` best."""
        if np.count_nonzero(allowed) <= MAX_EXACT_ROWS:
            return np.flatnonzero(allowed)
        components, chunks = self._update_projection(features, len(query))
        projected_query = query @ components
        chunk_scores = [
            projections @ projected_query / (norms if by_angle else 1)
            for projections, norms in chunks
        ]
        scores = np.where(allowed, np.concatenate(chunk_scores)[: len(allowed)], -np.inf)
        return np.sort(np.argpartition(scores, -CANDIDATE_COUNT)[-CANDIDATE_COUNT:])


class _Projection:
    """The leading principal components of (n, c) `columns`, about their (c,) `center`."""

    def __init__(self, columns: Features, center: Features) -> None:
        self._center = center
        sample = columns[:MAX_FIT_ROWS] - center
        _, eigenvectors = np.linalg.eigh(sample.T @ sample)
        self.components: Features = eigenvectors[:, -PROJECTION_WIDTH:].copy()
        # For each chunk of rows, their projections and their distances from the center.
        self.chunks: list[tuple[Features, Features]] = []

    def add_new_rows(self, columns: Features) -> None:
        """Project the rows of `columns` that `chunks` lacks."""
        indexed_count = sum(len(norms) for _, norms in self.chunks)
        if indexed_count >= len(columns):
            return
        full_chunk_count = indexed_count // CHUNK_SIZE
        del self.chunks[full_chunk_count:]
        for start in range(full_chunk_count * CHUNK_SIZE, len(columns), CHUNK_SIZE):
            centered = columns[start : start + CHUNK_SIZE] - self._center
            norms = np.maximum(np.linalg.norm(centered, axis=1), 1e-12)
            self.chunks.append((centered @ self.components, norms))


def _select_top(rows: NDArray[np.intp], scores: Features, count: int) -> list[tuple[int, float]]:
    order = np.argsort(-scores, kind="stable")[:count]
    return list(zip(rows[order].tolist(), scores[order].tolist(), strict=True))

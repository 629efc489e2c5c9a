"""Project the pool to two dimensions: t-SNE of the learner's landmarks, and interpolation.

t-SNE takes seconds, so it runs in a process of low priority, once for each metric. Until it ends,
the layout is that of the previous metric, or else the first two principal components.
"""

import hashlib
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, limit_blas_threads, split_into_chunks
from bfal_core.model.landmarks import Landmarks
from ml_backend.embedding.workers import WorkerProcess

PERPLEXITY = 30
MIN_TSNE_POINTS = 50  # Fewer points have no neighbourhoods for t-SNE to preserve.
TSNE_ITERATIONS = 450
TSNE_ANGLE = 0.8  # of the Barnes-Hut approximation
TSNE_INITIAL_STD = 1e-4
# Both are in units of the landmarks' mean spacing.
ATTRACTION_RADIUS = 2.0  # within which a landmark attracts a row
JITTER_STD = 0.3  # t-SNE can shrink a tight cluster, with all its rows, to one pixel


@dataclass(frozen=True)
class _Layout:
    """The (l, 2) positions of the landmarks `rows`, whose points have the hash `digest`."""

    digest: bytes
    rows: IndexArray
    initial: Float32Array
    final: Future[Float32Array] = field(default_factory=Future)

    def get_positions(self) -> Float32Array:
        is_ready = self.final.done() and not self.final.exception()
        return self.final.result() if is_ready else self.initial


class LayoutCache:
    """Keeps one project's latest layout, and computes one at a time. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._layout: _Layout | None = None

    def get_positions(self, landmarks: Landmarks, wait: bool) -> tuple[Float32Array, bool]:
        """Return the (l, 2) positions of `landmarks`, and whether those are final.

        With `wait` they are final, and a failure of t-SNE is raised. The next call retries it.
        """
        digest = hashlib.blake2b(landmarks.points.tobytes()).digest()
        while True:
            layout = self._get_or_start_layout(landmarks, digest)
            is_current = layout.digest == digest
            if is_current and (wait or (layout.final.done() and not layout.final.exception())):
                return layout.final.result(), True
            if not wait:
                return _choose_initial_positions(landmarks, layout), False
            layout.final.exception()  # Waits for the layout of another metric to end.

    def _get_or_start_layout(self, landmarks: Landmarks, digest: bytes) -> _Layout:
        with self._lock:
            layout = self._layout
            if layout and not layout.final.done():
                return layout
            if layout and layout.digest == digest and not layout.final.exception():
                return layout
            layout = _Layout(digest, landmarks.rows, _choose_initial_positions(landmarks, layout))
            self._layout = layout
            if len(landmarks.rows) < MIN_TSNE_POINTS:
                layout.final.set_result(project_with_pca(landmarks.points))
            else:
                arguments = (layout, landmarks.points)
                threading.Thread(target=_finish_layout, args=arguments, daemon=True).start()
            return layout


def _choose_initial_positions(landmarks: Landmarks, previous: _Layout | None) -> Float32Array:
    """Return the positions of `previous` if it has the same rows, so that clusters stay put."""
    if previous and np.array_equal(previous.rows, landmarks.rows):
        return previous.get_positions()
    return project_with_pca(landmarks.points)


def _finish_layout(layout: _Layout, points: Float32Array) -> None:
    try:
        with closing(WorkerProcess()) as process:
            positions = process.call_function(project_with_tsne, points, layout.initial)
            layout.final.set_result(positions)
    except Exception as error:
        layout.final.set_exception(error)


def project_with_pca(points: Float32Array) -> Float32Array:
    """Return the first two principal components of (l, d) `points`, in the unit square."""
    centred = np.pad(points - points.mean(axis=0), ((0, 0), (0, 1)))  # d may be 1
    with limit_blas_threads():
        axes = np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
        return _fit_to_unit_square(centred @ axes)


def project_with_tsne(points: Float32Array, initial: Float32Array) -> Float32Array:
    """Return the t-SNE of (l, d) `points` in the unit square, from (l, 2) `initial` positions."""
    from sklearn.manifold import TSNE  # scikit-learn takes a second to import

    centred = initial - initial.mean(axis=0)
    tsne = TSNE(
        perplexity=min(PERPLEXITY, len(points) / 5),
        max_iter=TSNE_ITERATIONS,
        angle=TSNE_ANGLE,
        init=centred * (TSNE_INITIAL_STD / (centred.std() or 1)),
        random_state=0,
    )
    return _fit_to_unit_square(tsne.fit_transform(points))


def _fit_to_unit_square(positions: Float32Array) -> Float32Array:
    centre = (positions.min(axis=0) + positions.max(axis=0)) / 2
    side = 1.03 * np.ptp(positions, axis=0).max() or 1  # leaves a margin for the jitter
    return np.asarray((positions - centre) / side + 0.5, np.float32)


def interpolate_positions(
    landmarks: Landmarks, positions: Float32Array, rows: IndexArray
) -> Float32Array:
    """Return the (m, 2) positions of the interpolated `rows`, given the landmarks' `positions`.

    A plain weighted mean would put a row between two clusters, where no similar image is. Each
    weight therefore decays with the distance from the row's nearest landmark.
    """
    neighbour_positions: Float32Array = positions[landmarks.neighbours]
    squared_distances = np.square(neighbour_positions - positions[:, None]).sum(axis=2)
    attraction = (1 + squared_distances * (len(positions) / ATTRACTION_RADIUS**2)) ** -2
    result = np.empty((len(rows), 2), np.float32)
    for chunk in split_into_chunks(len(rows)):
        part = landmarks.interpolation[chunk]
        weights = np.square(np.square(part.weights.clip(0))) * attraction[part.cells]
        weights[:, 0] += 1e-20  # A row without features has no weights.
        weights /= weights.sum(axis=1, keepdims=True)
        result[chunk] = np.vecmat(weights, neighbour_positions[part.cells])
    # A row's jitter does not depend on which other rows are shown.
    noise = np.random.default_rng(0).standard_normal((rows.max() + 1, 2), np.float32)
    is_interpolated = landmarks.interpolation.residual[:, None] > 0
    result += is_interpolated * noise[rows] * (JITTER_STD / np.sqrt(len(positions)))
    return result.clip(0, 1)

"""The alternatives to bfal: a simulated annotator checks pre-annotations, least confident first.

The pre-annotations come from a classifier that is retrained after each check, or from clusters.
"""

from collections import Counter

import numpy as np
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.cluster import KMeans

from benchmarks.picker import GRID_SIZE, SUGGESTION_COUNT, SimulatedPicker
from bfal_core.projection import normalize_rows

RIDGE = 0.03
GAMMAS = (0.25, 1, 3)
MIN_SUGGESTION_SCORE = 0.01
CLUSTERS_PER_CLASS = (0.5, 1, 1.5, 2, 3, 5, 8, 12)
IMAGES_PER_NAME = 6  # a group is named after this many of its most typical images


def normalize_features(features):
    """Return the (n, d) features centred, with rows of unit length."""
    return normalize_rows(features - features.mean(axis=0))


def compute_kernels(features):
    """Return an (n, n) RBF kernel matrix for each of `GAMMAS`."""
    points = normalize_features(features)
    return [np.exp(2 * gamma * (points @ points.T - 1)) for gamma in GAMMAS]


def rank_classes(scores):
    """Return the classes to suggest for one row of `scores`, the best first."""
    order = np.argsort(-scores)
    return order[scores[order] >= MIN_SUGGESTION_SCORE]


class Preannotations:
    """Scores start at `prior`. With a kernel, ridge regression refits them after every check."""

    def __init__(self, prior, kernel=None):
        self.scores = prior.copy()
        self._kernel = kernel
        self.checked = np.full(len(prior), -1)
        self._factor = np.empty((len(prior), len(prior)), np.float32)  # of a Cholesky update

    def get_labels(self):
        return np.where(self.checked < 0, self.scores.argmax(axis=1), self.checked)

    def get_rows_by_margin(self):
        """Return the unchecked rows, by ascending margin between their two best classes."""
        second, best = np.partition(self.scores, -2, axis=1)[:, -2:].T
        order = np.argsort(best - second)
        return order[self.checked[order] < 0]

    def record_label(self, row, class_number):
        count = (self.checked >= 0).sum()
        self.checked[row] = class_number
        if self._kernel is not None:
            covariance = self._kernel[row] - self._factor[:count, row] @ self._factor[:count]
            variance = covariance[row] + RIDGE
            residual = (np.arange(self.scores.shape[1]) == class_number) - self.scores[row]
            self.scores += np.outer(covariance / variance, residual)
            self._factor[count] = covariance / np.sqrt(variance)


def review_with_ranked_list(model, picker, rows):
    """Label the first of `rows` from a ranked list of suggestions."""
    model.record_label(
        rows[0], picker.pick_class(rows[0], rank_classes(model.scores[rows[0]])[:SUGGESTION_COUNT])
    )


def review_with_grid(model, picker, rows):
    """Check a class's least confident images in a grid, and the rejected ones in ranked lists."""
    labels = model.get_labels()
    class_number = labels[rows[0]]
    uncertain = rows[: max(len(rows) // 5, 1)]  # so that confident images do not fill the page
    shown = uncertain[labels[uncertain] == class_number][:GRID_SIZE]
    belong = picker.judge_grid(shown, class_number)
    for row in shown[belong]:
        model.record_label(row, class_number)
    for row in shown[~belong]:
        others = [c for c in rank_classes(model.scores[row]) if c != class_number]
        model.record_label(row, picker.pick_class(row, others[:SUGGESTION_COUNT]))


def measure_curve(model, picker, review_page, times):
    """Return the accuracy at each of `times`, in seconds, counting only the finished pages."""
    curve = []
    accuracy = 0.0  # until the time that `picker` has already spent on naming has passed
    for time in times:
        while picker.seconds <= time:
            accuracy = float(np.mean(model.get_labels() == picker.truth))
            rows = model.get_rows_by_margin()
            if not len(rows):
                break
            review_page(model, picker, rows)
        curve.append(accuracy)
    return curve


def run_retraining(review_page, pool, seed, times):
    """Return an accuracy curve for each kernel, starting without any label."""
    prior = np.zeros((len(pool.truth), pool.class_count))
    return [
        measure_curve(
            Preannotations(prior, kernel), SimulatedPicker(pool.truth, seed), review_page, times
        )
        for kernel in compute_kernels(pool.features)
    ]


def choose_name(true_classes):
    """Return the majority class of a group's first images, which are its most typical ones."""
    return Counter(true_classes[:IMAGES_PER_NAME].tolist()).most_common(1)[0][0]


def name_clusters(distances, class_count, picker):
    """Charge `picker` for naming each cluster, and return the (n, classes) scores that follow.

    `distances` is (n, clusters), from unit rows to the centroids, and so at most 2. A class scores
    by its nearest cluster, and 0 if it has none. The nearest earlier names are suggested.
    """
    scores = np.zeros((len(distances), class_count))
    clusters = distances.argmin(axis=1)
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(clusters == cluster)
        rows = rows[np.argsort(distances[rows, cluster])]
        name = choose_name(picker.truth[rows])
        picker.name_group(name, rank_classes(scores[rows[0]])[:SUGGESTION_COUNT])
        scores[:, name] = np.maximum(scores[:, name], 3 - distances[:, cluster])
    return scores


def run_clustering(pool, seed, times):
    """Return an accuracy curve for each cluster count: name the clusters, then check in grids.

    The clusters are Ward's, refined by k-means.
    """
    points = normalize_features(pool.features)
    linkage = ward(points)
    curves = []
    for factor in CLUSTERS_PER_CLASS:
        cluster_count = min(round(factor * pool.class_count), len(points) // 3)
        clusters = fcluster(linkage, cluster_count, "maxclust")
        centroids = np.array([points[clusters == c].mean(axis=0) for c in np.unique(clusters)])
        distances = KMeans(len(centroids), init=centroids).fit_transform(points)
        picker = SimulatedPicker(pool.truth, seed)
        model = Preannotations(name_clusters(distances, pool.class_count, picker))
        curves.append(measure_curve(model, picker, review_with_grid, times))
    return curves

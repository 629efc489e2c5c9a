"""A standalone classifier that also detects rows that belong to none of its classes.

It is kernel ridge regression on one-hot labels, with an RBF kernel and a subset of the rows as
regressors (Rasmussen and Williams 2006, section 8.3.1). Far from all training rows every class's
score falls to 0, so a low best score marks a row as unknown.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from bfal_core.arrays import BoolArray, IndexArray, split_into_chunks

Array = NDArray[Any]

MAX_TRAINING_ROWS = 16_384
MAX_EXEMPLARS = 2048
MIN_EXEMPLARS_PER_CLASS = 3
# The kernel is exp(-GAMMA * d^2), where two random rows are a squared distance of 1 apart.
GAMMA = 2.0
RIDGE = 0.05
JITTER = 0.01
# The threshold rejects this fraction of the training rows, by their leave-one-out scores.
REJECTION_RATE = 0.06
# Near duplicates inflate leave-one-out scores, and a class of one row has none.
THRESHOLD_RANGE = (0.1, 0.5)
TEMPERATURES = np.geomspace(2, 20, 15)
# The whole state of a fitted classifier, apart from its classes.
FITTED_ATTRIBUTES = ("centre_", "scale_", "exemplars_", "weights_", "threshold_", "temperature_")


def select_training_rows(labels: IndexArray, preferred: BoolArray | None = None) -> IndexArray:
    """Return up to MAX_TRAINING_ROWS labelled rows, round-robin by class, `preferred` first."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    if preferred is not None:
        rows = rows[np.argsort(~preferred[rows], kind="stable")]
    return rows[_interleave_classes(labels[rows])[:MAX_TRAINING_ROWS]]


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier of feature vectors.

    Args:
        outlier_label: what `predict` returns for an unknown row, or None for its best class.
    """

    def __init__(self, outlier_label: object = None) -> None:
        self.outlier_label = outlier_label

    def fit(self, X: ArrayLike, y: ArrayLike, feature_scales: ArrayLike = 1.0) -> Self:
        """Fit on up to MAX_TRAINING_ROWS rows, taking the first rows of each class.

        Args:
            X: (n, d) features.
            y: (n,) labels.
            feature_scales: (d,) factors by which the kernel multiplies the columns of `X`.
        """
        features, labels = validate_data(self, X, y, dtype=[np.float32, np.float64])
        check_classification_targets(labels)
        self.classes_, columns = np.unique(labels, return_inverse=True)
        exemplar_count = max(MAX_EXEMPLARS, MIN_EXEMPLARS_PER_CLASS * len(self.classes_))
        rows = _interleave_classes(columns)[: max(MAX_TRAINING_ROWS, exemplar_count)]
        features = features[rows]
        columns = columns[rows]
        self.centre_ = features.mean(axis=0, dtype=np.float64)
        scales = np.asarray(feature_scales, np.float64)
        variances = features.var(axis=0, dtype=np.float64) * scales**2
        with np.errstate(divide="ignore"):  # dividing by infinity ignores a column
            self.scale_ = (np.sqrt(2 * variances.sum()) or 1.0) / scales
        self.exemplars_ = self._standardize_features(features[:exemplar_count]).astype(np.float16)

        # (K_mn K_nm + ridge * K_mm) W = K_mn Y
        gram = RIDGE * rbf_kernel(self.exemplars_.astype(np.float64), gamma=GAMMA)
        gram[np.diag_indices_from(gram)] += RIDGE * JITTER
        moments = np.zeros((len(gram), len(self.classes_)))
        for part in split_into_chunks(len(features), MAX_EXEMPLARS):
            kernel = self._compute_kernel(features[part])
            gram += kernel.T @ kernel
            np.add.at(moments.T, columns[part], kernel)
        factor = cholesky(gram, lower=True)
        self.weights_ = cho_solve((factor, True), moments).astype(np.float32)

        sample = np.unique(np.linspace(0, len(features) - 1, MAX_EXEMPLARS).astype(int))
        self._fit_calibration(self._compute_kernel(features[sample]), columns[sample], factor)
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Return the (m,) most probable classes, with `outlier_label` for unknown rows if set."""
        scores = self._compute_scores(X)
        labels: Array = self.classes_[scores.argmax(axis=1)]
        if self.outlier_label is None:
            return labels
        outlier = np.asarray(self.outlier_label)
        if outlier.dtype.kind != labels.dtype.kind:  # or numpy would turn numbers into text
            labels = labels.astype(object)
            outlier = outlier.astype(object)
        return np.where(scores.max(axis=1) >= self.threshold_, labels, outlier)

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return (m, classes) probabilities, given that each row belongs to one of `classes_`."""
        return np.asarray(softmax(self._compute_scores(X) * self.temperature_, axis=1))

    def is_known(self, X: ArrayLike) -> BoolArray:
        """Return an (m,) mask of the rows whose best score reaches `threshold_`."""
        return np.asarray(self._compute_scores(X).max(axis=1) >= self.threshold_)

    def _fit_calibration(self, kernel: Array, columns: IndexArray, factor: Array) -> None:
        """Set `threshold_` and `temperature_` from closed-form leave-one-out scores."""
        leverage = (solve_triangular(factor, kernel.T, lower=True) ** 2).sum(axis=0)
        true_entries = np.arange(len(columns)), columns
        scores = kernel @ self.weights_
        scores[true_entries] -= leverage
        scores /= np.maximum(1 - leverage, 1e-6)[:, None]
        self.threshold_ = np.clip(np.quantile(scores.max(axis=1), REJECTION_RATE), *THRESHOLD_RANGE)
        log_likelihoods = [
            log_softmax(scores * value, axis=1)[true_entries].sum() for value in TEMPERATURES
        ]
        self.temperature_ = TEMPERATURES[np.argmax(log_likelihoods)]

    def _compute_scores(self, X: ArrayLike) -> NDArray[np.float64]:
        check_is_fitted(self)
        features = validate_data(self, X, reset=False, dtype=[np.float32, np.float64])
        parts = split_into_chunks(len(features), MAX_EXEMPLARS)
        return np.vstack([self._compute_kernel(features[p]) @ self.weights_ for p in parts])

    def _compute_kernel(self, features: Array) -> Array:
        """Return the (m, exemplars) kernel as float64, computed in the type of `features`."""
        # scikit-learn's `rbf_kernel` converts to float64, which takes twice as long.
        points = self._standardize_features(features).astype(features.dtype)
        exemplars = self.exemplars_.astype(features.dtype)
        distances = points @ (-2 * exemplars.T)
        distances += np.vecdot(points, points)[:, None]
        distances += np.vecdot(exemplars, exemplars)
        return np.asarray(np.exp(-GAMMA * distances), np.float64)

    def _standardize_features(self, features: Array) -> Array:
        return np.asarray((features - self.centre_) / self.scale_)


def _interleave_classes(labels: IndexArray) -> IndexArray:
    """Return the indices of every class's first row, then of every class's second, and so on."""
    by_class = np.argsort(labels, kind="stable")
    index_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.argsort(index_in_class, kind="stable")]

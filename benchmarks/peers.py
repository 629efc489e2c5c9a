"""scikit-activeml's selection rules, made to work with yes/no answers."""

import warnings

import numpy as np
from scipy.special import softmax
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import MaxHerding, RandomSampling, UncertaintySampling
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.kernel_ridge import KernelRidge

from bfal_core.projection import normalize_rows

RULES = ["random", "margin", "MaxHerding"]
BATCH = 10  # queries for each fit; the library takes too long to refit after every one
CANDIDATES = 2000  # random rows that MaxHerding chooses among, for the same reason
WARM_UP = 20  # random queries before margin sampling has a model

warnings.filterwarnings("ignore", "The number of unique classes")  # true of every early fit


class RidgeClassifier(ClassifierMixin, BaseEstimator):
    """Kernel ridge regression on one-hot labels, which suits these features better than an SVM."""

    def __init__(self, gamma=1.0):
        self.gamma = gamma

    def fit(self, X, y):
        self.classes_, columns = np.unique(y, return_inverse=True)
        self.ridge_ = KernelRidge(0.03, kernel="rbf", gamma=self.gamma)
        self.ridge_.fit(X, np.eye(len(self.classes_), dtype=np.float32)[columns])
        return self

    def predict_proba(self, X):
        return softmax(self.ridge_.predict(X).astype(np.float64), axis=1)

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


class BaselineLearner:
    """Shows each query beside one class after another, likeliest first, until one matches.

    After `misses` times "no" it opens a new class, and with None only once every class was tried.
    Its kernel's width is chosen with the true classes in hand, which favours it.
    """

    def __init__(self, pool):
        self.points = normalize_rows(pool.features - pool.features.mean(axis=0))
        self.truth = pool.truth
        self._orders = {}
        self.model = max(map(RidgeClassifier, (0.5, 1, 2, 4)), key=self._score_model)
        self.known = np.full(len(self.points), np.nan)

    def _score_model(self, model):
        return model.fit(self.points[:500], self.truth[:500]).score(self.points, self.truth)

    def query_by_margin(self, count):
        strategy = UncertaintySampling("margin_sampling", random_state=0)
        classifier = SklearnClassifier(self.model)
        return strategy.query(self.points, self.known, classifier, batch_size=count)

    def _iter_batches(self, rule, limit):
        if rule == "margin":
            yield from self._get_query_order("random", WARM_UP)[:, None]
            while remaining_count := int(np.isnan(self.known).sum()):
                yield self.query_by_margin(min(BATCH, remaining_count))
            return
        order = self._get_query_order(rule, min(limit, len(self.points)))
        yield from order[:WARM_UP, None]
        yield from np.array_split(order[WARM_UP:], limit // BATCH)

    def _get_query_order(self, rule, count):
        """Return the first `count` queries of a rule that ignores the labels."""
        if rule not in self._orders or len(self._orders[rule]) < count:
            strategy = RandomSampling(random_state=0)
            candidates = None
            if rule == "MaxHerding":
                strategy = MaxHerding(metric_dict={"gamma": self.model.gamma}, random_state=0)
                candidates = np.arange(min(len(self.points), CANDIDATES))
            self._orders[rule] = strategy.query(self.points, self.known, candidates, count)
        return self._orders[rule][:count]

    def iter_labels(self, checkpoints, is_same_class, rule, misses):
        """Yield the pool's labels at each answer count. `is_same_class(query, sample)` answers."""
        checkpoints = list(checkpoints)
        founders = []
        answers = 0
        self.known[:] = np.nan
        for batch in self._iter_batches(rule, checkpoints[-1]):
            probabilities = (
                self._fit_model().predict_proba(self.points[batch]) if founders else None
            )
            fitted = len(founders)
            for i, query in enumerate(batch):
                ranked = [
                    *(np.argsort(-probabilities[i]) if fitted else []),
                    *range(fitted, len(founders)),
                ]
                match = None
                for column in ranked[:misses]:
                    while answers >= checkpoints[0]:
                        yield self.predict_labels()
                        checkpoints.pop(0)
                        if not checkpoints:
                            return
                    answers += 1
                    if is_same_class(query, founders[column]):
                        match = column
                        break
                if match is None:
                    match = len(founders)
                    founders.append(query)
                self.known[query] = match
        yield from (self.predict_labels() for _ in checkpoints)

    def predict_labels(self):
        predictions = self._fit_model().predict(self.points)
        return np.where(np.isnan(self.known), predictions, self.known).astype(np.int64)

    def _fit_model(self):
        rows = ~np.isnan(self.known)
        return self.model.fit(self.points[rows], self.known[rows])

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from bfal_core import classifier
from bfal_core.classifier import Classifier, select_training_rows

CENTRES = np.random.default_rng(0).normal(0, 1, (12, 48))


def make_blobs(class_ids, class_size, seed):
    labels = np.repeat(class_ids, class_size)
    return CENTRES[labels] + np.random.default_rng(seed).normal(0, 0.6, (len(labels), 48)), labels


def test_it_is_a_scikit_learn_classifier():
    check_estimator(Classifier(), on_skip=None)


@pytest.mark.parametrize("exemplars", [2048, 30])
def test_new_rows_get_their_class_and_those_of_other_classes_none(exemplars, monkeypatch):
    monkeypatch.setattr(classifier, "MAX_EXEMPLARS", exemplars)
    features, labels = make_blobs(range(6), 20, seed=1)
    model = make_pipeline(StandardScaler(), Classifier(outlier_label=-1)).fit(features, labels)
    assert (model.predict(features) == labels).mean() > 0.95
    assert model.score(*make_blobs(range(6), 50, seed=2)) > 0.9
    assert (model.predict(make_blobs(range(6, 12), 50, seed=3)[0]) == -1).mean() > 0.9


def test_near_duplicates_do_not_make_it_refuse_new_rows():
    features, labels = make_blobs(range(6), 20, seed=1)
    model = Classifier().fit(np.vstack([features, features + 0.01]), np.tile(labels, 2))
    assert model.is_known(make_blobs(range(6), 50, seed=2)[0]).mean() > 0.9


def test_the_threshold_is_that_of_leaving_each_row_out(monkeypatch):
    monkeypatch.setattr(classifier, "THRESHOLD_RANGE", (0, 1))
    monkeypatch.setattr(classifier, "JITTER", 1e-6)
    features, labels = make_blobs(range(3), 8, seed=1)
    model = Classifier().fit(features, labels)
    points, best = (features - model.centre_) / model.scale_, []
    for out in np.eye(len(labels), dtype=bool):
        direct = KernelRidge(classifier.RIDGE, kernel="rbf", gamma=classifier.GAMMA)
        best.append(direct.fit(points[~out], np.eye(3)[labels[~out]]).predict(points[out]).max())
    assert model.threshold_ == pytest.approx(np.quantile(best, classifier.REJECTION_RATE), abs=0.01)


def test_a_small_class_and_confirmed_rows_are_not_crowded_out(monkeypatch):
    monkeypatch.setattr(classifier, "MAX_TRAINING_ROWS", 4)
    labels = np.array([-1] * 5 + [0] * 100 + [7])
    rows = select_training_rows(labels, preferred=np.isin(np.arange(106), [0, 50, 60]))
    assert len(rows) == 4 and {50, 60, 105} <= set(rows) and labels[rows].min() == 0


def test_feature_scales_equal_scaling_the_columns_beforehand():
    features, labels = make_blobs(range(3), 8, seed=1)
    scales = np.repeat([2.0, 0.5, 0.0], 16)
    new_features = make_blobs(range(3), 4, seed=2)[0]
    expected = Classifier().fit(features * scales, labels).predict_proba(new_features * scales)
    model = Classifier().fit(features, labels, feature_scales=scales)
    assert model.predict_proba(new_features) == pytest.approx(expected, abs=1e-4)

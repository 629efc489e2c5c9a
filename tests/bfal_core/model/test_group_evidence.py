import numpy as np
import pytest

from bfal_core import Answer, Hyperparameters, Label, Learner
from ml_backend.simulation.run import compute_accuracy
from tests.pools import answer_questions, make_blobs, record_entries


def make_tracks(spread=1.8):
    """Return the features, classes and tracks of 30 tracks of 10 rows."""
    features, truth = make_blobs(300, 3, spread)
    return features, truth, truth * 100 + np.arange(300) // 30


def test_tracks_beat_three_times_as_many_answers_and_replay_agrees():
    features, truth, tracks = make_tracks()
    plain = Learner(features)
    answer_questions(plain, truth, 120)
    learner = Learner(features, same_class=tracks)
    answer_questions(learner, truth, 40)
    assert compute_accuracy(learner.labels(), truth) > compute_accuracy(plain.labels(), truth)
    assert learner.same_class_error_rate() < 0.1
    assert plain.same_class_error_rate() is None

    replayed = Learner(features, log=learner.log)
    replayed.set_same_class(tracks.astype(str))
    assert replayed.log == learner.log
    np.testing.assert_array_equal(replayed.labels(), learner.labels())
    np.testing.assert_allclose(replayed.confidence(), learner.confidence(), atol=1e-3)


def test_one_answer_labels_a_track_that_the_features_get_wrong():
    features, truth, tracks = make_tracks(spread=2.5)
    log = {row: Label(row, str(truth[row])) for row in range(30)}
    plain = Learner(features, log=log, new_classes=False)
    learner = Learner(features, same_class=tracks, log=log, new_classes=False)
    is_wrong = np.array(plain.names()) != truth.astype(str)
    track = np.flatnonzero(tracks == np.bincount(tracks[30:], is_wrong[30:]).argmax())
    for each in (plain, learner):
        record_entries(each, [Answer(int(track[0]), int(truth[track[0]]), True)])
    assert len({plain.names()[row] for row in track}) > 1
    assert {learner.names()[row] for row in track} == {str(truth[track[0]])}
    assert learner.confirmed()[track].sum() == 1


def test_track_that_switches_between_two_classes_is_divided():
    features, truth, tracks = make_tracks(spread=1.0)
    tracks[np.flatnonzero(tracks == 5)[:5]] = 105
    learner = Learner(features, same_class=tracks)
    answer_questions(learner, truth, 50)
    assert compute_accuracy(learner.labels(), truth) == 1


@pytest.mark.parametrize("size", [3, 10, 100])
def test_random_groups_change_hardly_any_label(size):
    features, truth, _ = make_tracks()
    groups = np.random.default_rng(size).permutation(300) // size
    learner = Learner(features, same_class=groups)
    answer_questions(learner, truth, 50)
    plain = Learner(features, log=learner.log)
    assert learner.same_class_error_rate() > 0.4
    accuracy = compute_accuracy(learner.labels(), truth)
    assert accuracy >= compute_accuracy(plain.labels(), truth) - 0.01


def test_tracks_help_interpolated_rows_on_mixed_pages():
    features, truth, tracks = make_tracks()
    hyperparameters = Hyperparameters(max_inducing_points=100)
    learner = Learner(features, same_class=tracks, hyperparameters=hyperparameters)
    for _ in range(15):
        page = learner.ask_page()
        yes = [i for i, q in enumerate(page.questions) if truth[q.query] == truth[q.sample]]
        learner.tell_page(page, yes[:1] if page.kind == "lineup" else yes)
    plain = Learner(features, log=learner.log, hyperparameters=hyperparameters)
    assert compute_accuracy(learner.labels(), truth) > compute_accuracy(plain.labels(), truth)


def test_missing_and_unique_values_form_no_group_and_added_rows_have_none():
    features, truth, tracks = make_tracks()
    assert Learner(features[:8], same_class=[None, "", np.nan] * 2 + [1, 2]).labels().min() > 0
    missing = np.array([np.nan] * 8)
    assert Learner(features[:8], same_class=missing).same_class_error_rate() is None
    learner = Learner(features[:290], same_class=tracks[:290])
    learner.add(features[290:])
    answer_questions(learner, truth, 5)
    assert learner.labels().min() > 0


@pytest.mark.parametrize("values", ["track", [1, 2], 3, [[1]] * 5])
def test_invalid_same_class_is_refused(values):
    with pytest.raises(ValueError, match="same_class must"):
        Learner(np.eye(5), same_class=values)

"""A project that starts from an exported model, and the models that follow from it."""

import io
import shutil
import zipfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from ml_backend.embedding import PIXELS, find_model
from ml_backend.embedding.encoder import join_features, load_encoder, preprocess_image
from ml_backend.errors import BfalError
from ml_backend.export.model import ImageClassifier
from ml_backend.images.urls import build_local_url
from ml_backend.pool.model_files import EncoderRecord
from ml_backend.pool.options import check_start_option
from ml_backend.pool.start_model import find_start_encoder, load_start_model
from ml_backend.project import Project, learner_thread
from ml_backend.settings import Options, Settings, build_extra_params, parse_extra_params
from ml_backend.store import Store, backup, data_dir
from tests.offline import (
    MODEL,
    PAIR,
    SOURCE,
    fill_pool,
    make_pattern_image,
    serve_offline,
    serve_patterns,
)

# Written by dbc57b5, for the patterns 0, 1 and 2: "=cats", "dogs" and an unnamed class.
RELEASED_MODEL = Path(__file__).parents[1] / "export" / "model-1"
RELEASED_ENCODER = replace(MODEL, recipe=1)


def embed_patterns(kinds, seed):
    images = [make_pattern_image(kind, seed + index) for index, kind in enumerate(kinds)]
    return load_encoder(RELEASED_ENCODER)([preprocess_image(MODEL, image) for image in images])


@contextmanager
def serve_batch(directory, kinds, model):
    """Serve a pool with one image of each of `kinds`, whose log is empty on the first call."""
    if not directory.exists():
        features = embed_patterns(kinds, seed=1000)
        urls = [build_local_url(f"photos/{index}.png") for index in range(len(kinds))]
        with patch("tests.offline.MODEL", RELEASED_ENCODER):
            fill_pool(directory, urls, lambda task: features[task - 1])
    # A new project would wait for Label Studio's existing answers, and for its list of tasks.
    with (
        patch.object(Project, "_can_start_learner", return_value=True),
        patch.object(learner_thread, "MIN_INITIAL_ROWS", 1),
        serve_offline(directory, start_from=model) as api,
    ):
        yield api


def save_model(api, directory, **params):
    reply = api.get("export/model", params=params)
    assert reply.ok, reply.text
    zipfile.ZipFile(io.BytesIO(reply.content)).extractall(directory)
    return directory


def list_labels(api):
    return [(row["class_id"], row["class_name"], row["source"]) for row in api.get_table()]


def test_classes_pass_through_a_batch_that_lacks_one_and_adds_one(tmp_path):
    kinds = [0, 2, 3] * 12
    with serve_batch(tmp_path / "second", kinds, RELEASED_MODEL) as api:
        labels = list_labels(api)
        assert set(labels[0::3]) == {("1", "'=cats", "inferred")}
        assert set(labels[1::3]) == {("3", "", "inferred")}
        [(new_id, new_name, _)] = set(labels[2::3])
        assert int(new_id) > 3 and not new_name
        assert "imported_as" not in api.get_table()[0]
        assert api.project.get_status().answers == 0
        tasks = {class_.id: class_.founder + 1 for class_ in api.project.classes}
        api.add_answers((tasks[int(new_id)], tasks[1], "no"), (tasks[3], tasks[1], "no"))
        api.request_json("PATCH", f"classes/{new_id}", name="birds")
        labels = list_labels(api)
        log = api.project.call_learner(lambda learner: dict(learner.log))
    with serve_batch(tmp_path / "second", kinds, RELEASED_MODEL) as api:
        assert list_labels(api) == labels
        assert api.project.call_learner(lambda learner: dict(learner.log)) == log
        second_model = save_model(api, tmp_path / "model")
        # The earlier images could be of the test split, so only the absent class keeps its own.
        split_model = ImageClassifier.load(save_model(api, tmp_path / "split", split="50/0/50"))
        dog_count = (load_start_model(RELEASED_MODEL).class_ids == 2).sum()
        assert len(split_model.classifier.exemplars_) == 18 + dog_count

    with serve_batch(tmp_path / "third", [1, 3] * 8, second_model) as api:
        assert [name for _, name, _ in list_labels(api)] == ["dogs", "birds"] * 8


def test_model_can_be_added_to_a_project_that_has_answers(tmp_path):
    with serve_patterns(tmp_path / "first", kinds=4) as api:
        api.request_json("PATCH", "classes/1", name="dogs")
        model = save_model(api, tmp_path / "model")
    with serve_patterns(tmp_path) as api:
        api.request_json("PATCH", "classes/1", name="dogs")
        labels = list_labels(api)
    with serve_offline(tmp_path / "data", start_from=model) as api:
        assert list_labels(api)[::3] == labels[::3]
        assert api.project.get_snapshot().inherited.class_ids.count(1) == 12


def test_backup_has_a_copy_of_a_model_that_was_deleted(tmp_path):
    model = shutil.copytree(RELEASED_MODEL, tmp_path / "model")
    settings = Settings(tmp_path / "data")
    params = build_extra_params(settings, SOURCE, Options(start_from=model))
    shutil.rmtree(model)
    with closing(Store(data_dir.get_database_path(settings.data_dir, PAIR))) as store:
        store.options.save(params)
    backup.write_backup(settings.data_dir, tmp_path / "backup.zip")
    backup.restore_backup(tmp_path / "backup.zip", tmp_path / "restored")
    _, options = parse_extra_params(Settings(tmp_path / "restored"), params)
    assert ImageClassifier.load(options.start_from).names[2] == "dogs"


def test_features_of_another_kind_are_refused(tmp_path):
    options = Options(start_from=RELEASED_MODEL)
    assert find_start_encoder(RELEASED_MODEL, "default", False).identity == "pixels-8px-v1"
    with pytest.raises(BfalError, match="needs the features of the encoder pixels"):
        check_start_option(options, "default")
    np.savez(tmp_path / "own.npz", features=np.eye(3), names=["a.png", "b.png", "c.png"])
    with pytest.raises(BfalError, match="those of --features have 3"):
        check_start_option(replace(options, features=tmp_path / "own.npz"), None)
    with pytest.raises(BfalError, match=r"has no model\.json"):
        check_start_option(Options(start_from=tmp_path), None)


def test_exemplars_match_the_first_stage_of_a_joined_encoder():
    first = find_model(PIXELS)
    joined = replace(first, second=find_model(PIXELS, 4))
    pool = 7 * embed_patterns([0, 1, 2], seed=0)
    model = load_start_model(RELEASED_MODEL)
    manifest = model.manifest.model_copy(update={"encoder": EncoderRecord.from_model(joined)})
    model = replace(model, manifest=manifest, features=join_features(pool, pool[:, :16]))
    np.testing.assert_allclose(model.convert_features(first, pool), pool, rtol=0.2, atol=1e-4)
    assert model.convert_features(find_model(PIXELS, 4), pool[:, :48]) is None

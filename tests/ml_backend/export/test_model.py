"""A model that is exported from a stopped project, and used without it."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bfal_core.classifier import Classifier
from ml_backend.errors import BfalError
from ml_backend.export.model import ImageClassifier, Prediction
from ml_backend.export.training import fit_classifier
from tests.commands import run_bfal, write_up_connection
from tests.offline import make_pattern_image, serve_patterns
from tests.test_docs import read_example

NAMES = ("=cats", "dogs", "class 3")


def export_model(home):
    """Write `model`, the project's `labels.csv` and its `files`, and delete the project."""
    with serve_patterns(home) as api:
        api.request_json("PATCH", "classes/1", name=NAMES[0])
        api.request_json("PATCH", "classes/2", name=NAMES[1])
    write_up_connection(home)
    run_bfal("export", "--data-dir", home / "data", "--format", "model", "-o", home / "model")
    run_bfal("export", "--data-dir", home / "data", "--paths", "-o", home / "labels.csv")
    secrets = json.loads((home / "data/secrets.json").read_text()).values()
    shutil.rmtree(home / "data")
    stored = b"".join(file.read_bytes() for file in (home / "model").iterdir())
    assert not any(text.encode() in stored for text in (*secrets, str(home)))


def new_photos(directory):
    """Write five images of each of the project's kinds and of three others."""
    directory.mkdir()
    for kind, seed in np.ndindex(6, 5):
        make_pattern_image(kind, 100 + seed).save(directory / f"{kind}-{seed}.png")
    (directory / "broken.jpg").write_text("no image")
    return directory


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["image"]: row for row in csv.DictReader(file)}


def assert_new_photos_are_classified(path):
    rows = read_rows(path)
    assert rows.pop("broken.jpg")["error"]
    # The apostrophe keeps a spreadsheet from running the name.
    expected = ["'=cats", *NAMES[1:], "", "", ""]
    assert [row["class_name"] for row in rows.values()] == list(np.repeat(expected, 5))
    assert all((float(row["confidence"]) > 0.9) == bool(row["class_name"]) for row in rows.values())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    export_model(home := tmp_path_factory.mktemp("home"))
    return home


def test_new_photos_get_a_name_or_none_and_an_unreadable_one_its_reason(home):
    run_bfal("predict", home / "model", new_photos(home / "new"), "--output", home / "new.csv")
    assert_new_photos_are_classified(home / "new.csv")


def test_the_manuals_example(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    (home / "new-photos").mkdir()
    make_pattern_image(1, seed=99).save(home / "new-photos/1.png")
    exec(read_example("predicting.md", "python"), {})
    assert "1.png 2 dogs None" in capsys.readouterr().out


def test_it_agrees_with_the_project(home):
    model = ImageClassifier.load(home / "model")
    for path, row in read_rows(home / "labels.csv").items():
        assert model.predict(home / "files/photos" / path).class_id == int(row["class_id"])


def test_a_model_of_own_features_takes_features_and_says_so(tmp_path):
    fitted = Classifier().fit([[0, 0], [0, 1], [9, 9], [9, 8]], [4, 4, 7, 7])
    for name, content in ImageClassifier(fitted, {4: "a", 7: "b"}, None).serialize_files().items():
        (tmp_path / name).write_bytes(content)
    model = ImageClassifier.load(tmp_path)
    near, far = model.predict_features([[9, 8.5], [-50, 60]])
    assert (near[:2], far) == ((7, "b"), Prediction())
    with pytest.raises(BfalError, match="own features"):
        model.predict(b"")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", lambda text: text.replace(b'"version": 1', b'"version": 2'), "upgrade bfal"),
        ("model.json", lambda text: text[:40], "damaged"),
        ("model.json", lambda text: b"[]", "damaged"),
        ("model.json", lambda text: text.replace(b'"id": 2', b'"id": 1'), "other classes"),
        ("model.json", lambda text: text.replace(b"8px-v", b"9px-v"), "other features"),
        ("classifier.safetensors", lambda data: data[:-1] + b"?", "damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_named(home, tmp_path, name, change, message):
    directory = shutil.copytree(home / "model", tmp_path / "model")
    (directory / name).write_bytes(change((directory / name).read_bytes()))
    with pytest.raises(BfalError, match=message):
        run_bfal("predict", directory, home / "files", "-o", tmp_path / "labels.csv")
    assert not (tmp_path / "labels.csv").exists()


def test_a_model_of_format_1_still_loads():
    model = ImageClassifier.load(Path(__file__).with_name("model-1"))
    make_pattern_image(1, seed=99).save(file := io.BytesIO(), "PNG")
    assert model.predict(file.getvalue())[:2] == (2, "dogs")


def test_predict_accepts_pil_images_arrays_and_lists(home, tmp_path):
    model = ImageClassifier.load(home / "model")
    image = make_pattern_image(1, 100)
    image.save(tmp_path / "new.png")
    expected = model.predict(tmp_path / "new.png")
    assert expected.class_name == "dogs"
    pixels = np.asarray(image)
    inputs = [image, image.convert("RGBA"), pixels, pixels[:, :, 0], pixels[:, :, :1]]
    assert model.predict(inputs) == [expected] * len(inputs)
    rescaled = model.predict((pixels / 255, pixels.astype(np.uint16) * 200, image.convert("CMYK")))
    assert [prediction.class_name for prediction in rescaled] == ["dogs"] * 3
    assert model.predict([]) == []
    for invalid in (pixels[None], pixels.transpose(2, 0, 1), None):
        with pytest.raises(BfalError, match="got shape"):
            model.predict(invalid)


def test_a_fit_is_reused_only_for_equal_features_labels_and_scales():
    features = np.random.default_rng(0).random((6, 4), np.float32)
    arguments = [features, np.arange(6) % 2, np.ones(4, np.float32)]
    for index in range(len(arguments)):
        classifier = fit_classifier(*arguments)
        assert fit_classifier(*map(np.copy, arguments)) is classifier
        arguments[index] = arguments[index] + 1
        assert fit_classifier(*arguments) is not classifier

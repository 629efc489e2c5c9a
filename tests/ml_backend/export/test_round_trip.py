"""Each exported file is read correctly by another project, whose task ids differ."""

import numpy as np
import pytest

from bfal_core import Label, Learner
from ml_backend.export.image_dataset import write_image_dataset
from ml_backend.images.urls import build_local_url
from ml_backend.pool.class_catalogue import read_catalogue
from ml_backend.pool.labels import get_directory_labels, read_labels
from ml_backend.pool.name_index import ImageNameIndex
from ml_backend.pool.own_features import match_feature_rows, read_feature_blocks, read_own_features
from tests.offline import serve_patterns

CLASS_NAMES = ["=1+1", "NA", "(unnamed) class 3"]
FIRST_PATHS = ["-4nQx.png", "1.png", "old/1.png"]
PATHS = FIRST_PATHS + [f"kind {index % 3}/{index + 1}.png" for index in range(3, 12)]
NEW_TASK_IDS = range(len(PATHS), 0, -1)
NEW_IMAGES = [
    (task_id, build_local_url(f"photos/batch/{path}"), None)
    for task_id, path in zip(NEW_TASK_IDS, PATHS, strict=True)
]
ROUTES = {
    "urls.csv": "export",
    "paths.csv": "export?paths=true&split=50/50",
    "labels.jsonl": "export?format=jsonl",
    "tasks.json": "export?format=label-studio",
    "template.xml": "export/template",
    "features.npz": "export?format=features",
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    with serve_patterns(directory, each=4, names=FIRST_PATHS) as api:
        for class_id in (1, 2):
            api.request_json("PATCH", f"classes/{class_id}", name=CLASS_NAMES[class_id - 1])
        for name, route in ROUTES.items():
            (directory / name).write_bytes(api.get(route).content)
    return directory


@pytest.mark.parametrize("name", ["urls.csv", "paths.csv", "labels.jsonl", "tasks.json"])
def test_labels_go_to_the_same_images(exports, name):
    expected = {task_id: CLASS_NAMES[index % 3] for index, task_id in enumerate(NEW_TASK_IDS)}
    assert read_labels(exports / name, NEW_IMAGES) == expected


def test_an_unnamed_class_is_imported_as_one_class_without_a_name(exports):
    names = list(read_labels(exports / "paths.csv", NEW_IMAGES).values())
    log = {row: Label(row, name, "file") for row, name in enumerate(names)}
    classes = Learner(np.eye(len(names)), log=log).classes()
    assert [(each.name, len(each.members)) for each in classes] == [
        ("=1+1", 4),
        ("NA", 4),
        (None, 4),
    ]


def test_the_directory_of_an_unnamed_class_names_no_class_until_it_is_renamed(tmp_path):
    labels = [
        {"task_id": class_id, "image": "a.png", "class_id": class_id, "class_name": name}
        for class_id, name in enumerate(["class 9", None, None], 1)
    ]
    write_image_dataset(tmp_path, labels, lambda ids: [(b"", ".png")] * len(ids))
    (tmp_path / "class 3").rename(tmp_path / "lynx")
    paths = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("*/*"))
    images = [(i, build_local_url(f"photos/{path}"), None) for i, path in enumerate(paths)]
    imported = get_directory_labels(images, tmp_path)
    assert list(imported.values()) == ["(unnamed) class 2", "class 9", "lynx"]


def test_features_go_to_the_same_images(exports):
    path = exports / "features.npz"
    assert np.load(path)["names"].tolist() == PATHS
    assert read_feature_blocks(path) == np.load(path)["features"].shape[1:]
    rows, unmatched = match_feature_rows(path, read_own_features(path), ImageNameIndex(NEW_IMAGES))
    assert (rows, unmatched) == ({task_id: row for row, task_id in enumerate(NEW_TASK_IDS)}, [])


@pytest.mark.parametrize("name", ["paths.csv", "labels.jsonl", "template.xml"])
def test_class_names_are_a_catalogue(exports, name):
    assert [entry.name for entry in read_catalogue(exports / name)][:2] == CLASS_NAMES[:2]

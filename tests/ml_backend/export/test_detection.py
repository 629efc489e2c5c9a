"""COCO and YOLO exports of regions, and their predictions."""

import io
import json
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from PIL import Image

from ml_backend.errors import BfalError
from ml_backend.export.detection import iter_detection_photos, stream_coco, stream_yolo
from ml_backend.export.labels import LabelFilter, LabelLookup
from ml_backend.export.template import NO_PARENTS
from ml_backend.export.write_back import predict_task
from ml_backend.images.shapes import Shape
from ml_backend.images.urls import build_local_url
from ml_backend.local.box_files import find_boxes
from ml_backend.local.boxes import prepare_template
from ml_backend.local.source import SOURCE_TEMPLATE
from ml_backend.pool.name_index import make_path_getter
from ml_backend.pool.regions import Region
from ml_backend.studio.class_tags import parse_region_tags
from tests.regions import TEMPLATE, make_box

CLASS_NAMES = ["Cat", "no"]
PHOTO_SIZE = (200, 100)


def make_regions(urls, labels=None, splits=None, junk=()):
    """Return two boxes for each of `urls`, of classes 0 and 1 unless `labels` says otherwise."""
    regions = []
    for row in range(2 * len(urls)):
        box = make_box(f"box {row}", 10 + 40 * (row % 2), 20, 30, 50)
        shape = Shape.from_result_value("rectangle", box["value"])
        url = urls[row // 2]
        regions.append(Region(row, row // 2 + 1, box["id"], url, shape, box, row, PHOTO_SIZE))
    is_confirmed = np.ones(len(regions), bool)
    snapshot = SimpleNamespace(
        labels=np.array(labels or [0, 1] * len(urls)),
        confidence=np.ones(len(regions)),
        confirmed=is_confirmed,
        checked=is_confirmed,
        classes=[SimpleNamespace(id=index, name=name) for index, name in enumerate(CLASS_NAMES)],
        imported_labels={},
        junk=set(junk),
    )
    return regions, LabelLookup(snapshot, splits and np.repeat(splits, 2))


def encode_blank_photo(_url):
    Image.new("RGB", PHOTO_SIZE).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def export_photos(stream, urls, *arguments, **region_options):
    photos = iter_detection_photos(*make_regions(urls, **region_options), LabelFilter())
    get_path = make_path_getter([(0, url, None) for url in urls], is_local_pool=True)
    return b"".join(stream(filter(None, photos), CLASS_NAMES, get_path, *arguments))


def export_yolo(
    paths,
    fetch_photo=encode_blank_photo,
    parents=NO_PARENTS,
    unnamed=(),
    copies=1,
    **region_options,
):
    """Return the archive. Each run of `copies` consecutive photos are near duplicates."""
    groups = np.arange(2 * len(paths)) // (2 * copies)
    urls = [path if path.startswith("/") else build_local_url(f"photos/{path}") for path in paths]
    content = export_photos(
        stream_yolo, urls, fetch_photo, groups.copy, parents, unnamed, **region_options
    )
    return zipfile.ZipFile(io.BytesIO(content))


@pytest.mark.parametrize(
    ("paths", "splits", "stems", "directories"),
    [
        (["10:20:30.jpg", "-4nQx.jpg"], None, ["10:20:30", "-4nQx"], ["train.txt", "val.txt"]),
        (["a.jpg", "A.png"], None, ["a", "A-2"], ["train.txt", "val.txt"]),
        (["images/train/a.jpg", "images/val/a.jpg"], None, ["train/a", "val/a"], None),
        (["train/images/a.jpg", "val/images/a.jpg"], None, ["train/a", "val/a"], None),
        (["images/a.jpg", "b.jpg"], [0, 2], ["train/a", "test/b"], ["images/train", "images/test"]),
    ],
)
def test_each_yolo_photo_has_its_labels_at_the_same_path(paths, splits, stems, directories):
    archive = export_yolo(paths, splits=splits)
    expected = {name for stem in stems for name in (f"images/{stem}.jpg", f"labels/{stem}.txt")}
    expected |= {name for name in directories or () if name.endswith(".txt")}
    assert set(archive.namelist()) == expected | {"classes.txt", "data.yaml"}
    first_line = archive.read(f"labels/{stems[0]}.txt").splitlines()[0]
    assert first_line == b"0 0.250000 0.450000 0.300000 0.500000"
    config = yaml.safe_load(archive.read("data.yaml"))
    assert [config["train"], config["val"]] == (directories or ["images/train", "images/val"])
    assert config["names"] == CLASS_NAMES


def read_photo_lists(photo_count, copies=1):
    archive = export_yolo([f"{number}.jpg" for number in range(photo_count)], copies=copies)
    return [set(archive.read(name).decode().splitlines()) for name in ("train.txt", "val.txt")]


@pytest.mark.parametrize("photo_count", [2, 30])
def test_an_unsplit_yolo_export_validates_on_no_training_photo(photo_count):
    train, validation = read_photo_lists(photo_count)
    assert 0 < len(validation) <= len(train)
    assert train ^ validation == {f"./images/{number}.jpg" for number in range(photo_count)}


def test_an_unsplit_yolo_export_keeps_near_duplicates_together():
    train, validation = (
        {int(Path(path).stem) // 3 for path in paths} for paths in read_photo_lists(30, copies=3)
    )
    assert train and validation and train.isdisjoint(validation)


def test_a_yolo_validation_photo_stays_one_when_photos_are_added():
    assert read_photo_lists(30)[1] < read_photo_lists(60)[1]


@pytest.mark.parametrize("export_format", ["yolo", "coco"])
def test_an_export_is_imported_with_the_same_boxes(tmp_path, export_format):
    paths = ["images/train/a.jpg", "images/val/a.jpg"]
    parents = {"Cat": "yes"}
    archive = export_yolo(paths, parents=parents, unnamed=["no"])
    if export_format == "yolo":
        archive.extractall(tmp_path)
    else:
        archive.extractall(tmp_path, paths)
        urls = [build_local_url(f"photos/{path}") for path in paths]
        (tmp_path / "coco.json").write_bytes(export_photos(stream_coco, urls, parents, ["no"]))
    boxes = find_boxes(tmp_path, paths)
    for path in paths:
        imported = [(box.label, box.value["x"], box.value["height"]) for box in boxes[path]]
        assert imported == [("Cat", 10, 50), ("(unnamed) no", 50, 50)]
        assert [box.parent for box in boxes[path]] == ["yes", None]
    studio = SimpleNamespace(get_label_config=lambda _: SOURCE_TEMPLATE, update_project=Mock())
    prepare_template(studio, 1, boxes)
    assert (
        parse_region_tags(studio.update_project.call_args.kwargs["label_config"]).parents == parents
    )


def test_a_photo_that_cannot_be_fetched_is_listed():
    def fail_to_fetch(_url):
        raise BfalError("HTTP 404")

    assert export_yolo(["a.jpg"], fail_to_fetch).read("missing.txt") == b"images/a: HTTP 404\n"


def test_coco_has_distinct_names_and_no_photo_with_an_unlabelled_object():
    urls = [f"/data/upload/3/0000000{number}-a.jpg" for number in range(3)]
    coco = json.loads(export_photos(stream_coco, urls, labels=[0, 1, 0, -1, 0, -1], junk=[5]))
    assert [image["file_name"] for image in coco["images"]] == ["00000000-a.jpg", "00000002-a.jpg"]
    assert [annotation["id"] for annotation in coco["annotations"]] == [0, 1, 4]
    assert coco["annotations"][0]["bbox"] == [20, 20, 60, 50]
    assert coco["annotations"][0]["segmentation"] == [[20, 20, 80, 20, 80, 70, 20, 70]]


def test_a_prediction_has_every_box_even_if_the_template_lacks_its_class():
    regions, lookup = make_regions(["a.jpg"])
    pool = SimpleNamespace(regions=SimpleNamespace(get_task_regions=lambda _: regions))
    prediction, rejected = predict_task(pool, 1, parse_region_tags(TEMPLATE), lookup, LabelFilter())
    labels = [result["value"].get("rectanglelabels") or [] for result in prediction["result"]]
    assert (labels, [label.class_name for label in rejected]) == ([["c1"], []], ["no"])

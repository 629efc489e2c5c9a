"""Exports as their consumers read them. These tests need the extra `loaders`."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from ml_backend.export.detection import stream_coco
from ml_backend.export.image_dataset import write_image_dataset
from ml_backend.images.decode import decode_image, encode_for_training
from tests.ml_backend.export.test_detection import (
    CLASS_NAMES,
    PHOTO_SIZE,
    export_photos,
    export_yolo,
)

CLASS_BY_SPLIT = {"train": "__background__", "test": "test"}


@pytest.fixture(autouse=True)
def disable_network_and_user_settings(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "YOLO_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))


def encode_difficult_files():
    """Return files of one size that loaders skip or misread, by name."""
    ramp = np.tile(np.linspace(0, 1, PHOTO_SIZE[0]), (PHOTO_SIZE[1], 1))
    image = Image.fromarray((255 * ramp).astype(np.uint8)).convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    deep_image = Image.fromarray((4000 * ramp).astype(np.uint16))
    variants = {
        "plain.jpg": (image, "JPEG", {}),
        "rotated.jpg": (image.transpose(Image.Transpose.ROTATE_90), "JPEG", {"exif": exif}),
        "deep.png": (deep_image, "PNG", {}),
        "deep.tif": (deep_image, "TIFF", {}),
        "phone.heic": (image, "HEIF", {}),
        "web.avif": (image, "AVIF", {}),
        "palette.gif": (image, "GIF", {}),
        "scan.jp2": (image, "JPEG2000", {}),
    }
    files = {}
    for name, (source, image_format, options) in variants.items():
        source.save(buffer := io.BytesIO(), image_format, **options)
        files[f"{len(files)}-{name}"] = buffer.getvalue()
    return files


def assert_same_pixels(loaded, content):
    expected = np.asarray(decode_image(content, 10_000).image, float)
    assert np.shape(loaded) == expected.shape and np.abs(loaded - expected).mean() < 2


@pytest.fixture
def class_directories(tmp_path):
    """Write every file into each split, and return the files' contents in order."""
    files = encode_difficult_files()
    contents = list(files.values())
    records = [
        {"task_id": index, "image": name, "class_id": 1, "class_name": class_name, "split": split}
        for split, class_name in CLASS_BY_SPLIT.items()
        for index, name in enumerate(files)
    ]
    write_image_dataset(
        tmp_path / "set", records, lambda ids: [encode_for_training(contents[i]) for i in ids]
    )
    return contents


def test_torchvision_loads_every_image_as_bfal_decodes_it(tmp_path, class_directories):
    torchvision = pytest.importorskip("torchvision")
    for class_index, split in enumerate(CLASS_BY_SPLIT):
        dataset = torchvision.datasets.ImageFolder(tmp_path / "set" / split, allow_empty=True)
        for (image, target), content in zip(dataset, class_directories, strict=True):
            assert target == class_index
            assert_same_pixels(np.asarray(image), content)


def test_hugging_face_loads_every_image_as_bfal_decodes_it(tmp_path, class_directories):
    datasets = pytest.importorskip("datasets")
    data_files = {split: f"{tmp_path}/set/{split}/**" for split in CLASS_BY_SPLIT}
    loaded = datasets.load_dataset(
        "imagefolder", data_files=data_files, drop_labels=False, cache_dir=tmp_path / "hf"
    )
    for class_index, split in enumerate(CLASS_BY_SPLIT):
        for record, content in zip(loaded[split], class_directories, strict=True):
            assert record["label"] == class_index
            assert_same_pixels(np.asarray(record["image"].convert("RGB")), content)


@pytest.mark.parametrize("splits", [None, [0, 0, 0, 0, 0, 0, 2, 2]], ids=["imported", "bfal"])
def test_ultralytics_loads_every_photo_with_its_boxes(tmp_path, splits):
    data_utils = pytest.importorskip("ultralytics.data.utils")
    from ultralytics.data import YOLODataset

    contents = list(encode_difficult_files().values())
    paths = [f"images/{'train' if n < 6 else 'val'}/-10:20:{n}.jpg" for n in range(len(contents))]
    archive = export_yolo(paths, lambda url: contents[int(url[-5])], splits=splits)
    archive.extractall(tmp_path / "set")
    config = data_utils.check_det_dataset(str(tmp_path / "set/data.yaml"), autodownload=False)
    assert list(config["names"].values()) == CLASS_NAMES
    for split, expected in (("train", contents[:6]), ("val", contents[6:])):
        dataset = YOLODataset(img_path=config[split], data=config, augment=False, imgsz=200)
        assert len(dataset) == len(expected)
        for index, label in enumerate(dataset.labels):
            assert label["cls"].ravel().tolist() == [0, 1]
            assert np.allclose(label["bboxes"], [[0.25, 0.45, 0.3, 0.5], [0.65, 0.45, 0.3, 0.5]])
            assert_same_pixels(dataset.load_image(index)[0][..., ::-1], expected[index])


def test_pycocotools_converts_every_annotation_to_its_mask(tmp_path):
    coco_module = pytest.importorskip("pycocotools.coco")
    (tmp_path / "coco.json").write_bytes(export_photos(stream_coco, ["https://example.org/a.jpg"]))
    coco = coco_module.COCO(tmp_path / "coco.json")
    assert [coco.cats[a["category_id"]]["name"] for a in coco.anns.values()] == CLASS_NAMES
    for annotation in coco.anns.values():
        left, top, width, height = map(round, annotation["bbox"])
        mask = coco.annToMask(annotation)
        assert mask.sum() == mask[top : top + height, left : left + width].sum() == 60 * 50

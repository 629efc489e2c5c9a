import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from ml_backend.errors import BfalError
from ml_backend.images.decode import decode_image
from ml_backend.images.shapes import crop_region
from ml_backend.local.box_files import find_boxes
from tests.images import encode_image, make_orientation_exif

PHOTO = "images/train/a.jpg"
PHOTOS = {PHOTO, "b.png"}
BOX = {"x": 10, "y": 20, "width": 30, "height": 40, "rotation": 0}
YOLO_BOX = "0 .25 .4 .3 .4"
IMAGE = {"id": 0, "file_name": "a.jpg", "width": 200, "height": 50}
COCO = {
    "images": [IMAGE, IMAGE | {"id": 1, "file_name": "lost.jpg"}],
    "categories": [{"id": 3, "name": "Cat"}],
    "annotations": [
        {"id": 9 + n, "image_id": n, "category_id": 3, "bbox": [20, 10, 60, 20]} for n in (0, 1)
    ],
}


def read_boxes(directory, files, photos=PHOTOS, **options):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content) if isinstance(content, dict) else content
        (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return find_boxes(directory, photos, **options)


def make_coco(*annotations, image=IMAGE, **fields):
    entries = [COCO["annotations"][0] | annotation for annotation in annotations or [{}]]
    return COCO | {"images": [image], "annotations": entries} | fields


def make_photo(file_format="JPEG", orientation=1, size=(200, 50)):
    photo = Image.new("RGB", size)
    return encode_image(photo, file_format, exif=make_orientation_exif(orientation))


@pytest.mark.parametrize(
    "files",
    [
        {"boxes.json": COCO, "other.json": "[1, 2"},
        {"annotations/instances.json": COCO},
        {"images/train/_annotations.coco.json": COCO},
        {"images/train/a.txt": "\ufeff1 0.25 0.4 0.3 0.4\r\n\r\n", "classes.txt": "Dog\nCat\n"},
        {"labels/train/a.txt": "1 .25 .4 .3 .4 0.93", "data.yaml": "names:\n  0: Dog\n  1: Cat"},
        {"labels/train/a.txt": YOLO_BOX, "coco8.yml": "names: [Cat]", "args.yaml": "epochs: ["},
        {"images/train/a.txt": YOLO_BOX, "images/train/_darknet.labels": "Cat"},
        {"c.json": make_coco(image=IMAGE | {"id": "0", "file_name": "images\\train\\A.JPG"})},
        {"c.json": make_coco({"bbox": ["20", "10.0", "60", "20"]})},
        {"c.json": make_coco({"bbox": [], "segmentation": [[20, 10, 80, 10, 50, 30]]})},
        {"c.json": make_coco({"bbox": None, "bbox_relative": [0.1, 0.2, 0.3, 0.4]})},
        {"c.json": make_coco(image={"id": 0, "file_name": "a.jpg"}), PHOTO: make_photo()},
        {"c.json": make_coco({}, {"bbox": None}, {"iscrowd": 1}, {"ignore": 1})},
        {
            "c.json": make_coco(
                {"iscrowd": 1, "segmentation": {"counts": []}, "attributes": {"occluded": False}}
            )
        },
        {
            "annotations/instances_train.json": COCO,
            "annotations/person_keypoints_train.json": make_coco({"bbox": [1, 1, 5, 5]}),
            "annotations/stuff_train.json": make_coco({"bbox": [1, 1, 5, 5]}),
            "annotations/captions_train.json": make_coco({"bbox": None, "caption": "A cat"}),
        },
        {"boxes.json": COCO, "boxes copy.json": COCO},
        {
            "images/train/a.txt": YOLO_BOX,
            "classes.txt": "Cat",
            "out.json": make_coco({"bbox": [1, 1, 5, 5]}, info={"description": "Made with bfal"}),
        },
    ],
)
def test_common_layouts_and_dialects(tmp_path, files):
    ((photo, (box,)),) = read_boxes(tmp_path, files).items()
    assert (photo, box.label, box.value) == (PHOTO, "Cat", BOX)


def test_coco_files_resolve_names_in_their_own_subset(tmp_path):
    files = {"annotations/instances_val.json": COCO, "images/train/c.json": make_coco({"id": 5})}
    boxes = read_boxes(tmp_path, files, {PHOTO, "images/val/a.jpg", "images/train/lost.jpg"})
    assert {photo: box.id for photo, (box,) in boxes.items()} == {
        PHOTO: "5",
        "images/val/a.jpg": "9",
    }


def test_label_studios_server_paths_are_resolved(tmp_path):
    coco = make_coco(image=IMAGE | {"file_name": "../../media/upload/3/1f-a.jpg"})
    assert list(read_boxes(tmp_path, {"result.json": coco}, {"images/1f-a.jpg", "x.jpg"})) == [
        "images/1f-a.jpg"
    ]


def test_the_boxes_of_several_coco_files_add_up(tmp_path):
    files = {"cats.json": COCO, "more.json": make_coco({"bbox": [100, 5, 9, 9], "track_id": 0})}
    first, second = read_boxes(tmp_path, files)[PHOTO]
    assert first.id != second.id
    assert (first.track_id, second.track_id) == (None, "0")


@pytest.mark.parametrize("rotation", [0, 30, 90])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_a_coco_box_in_stored_pixels_covers_its_object(tmp_path, orientation, rotation):
    photo = Image.new("RGB", (300, 200))
    ImageDraw.Draw(photo).rectangle((50, 60, 149, 99), "white")
    photo = photo.rotate(-rotation, center=(100, 80))
    data = encode_image(photo, "JPEG", quality=95, exif=make_orientation_exif(orientation))
    annotation = {"bbox": [50, 60, 100, 40], "attributes": {"rotation": rotation}}
    coco = make_coco(annotation, image=IMAGE | {"width": 300, "height": 200})
    (box,) = read_boxes(tmp_path, {"c.json": coco, PHOTO: data})[PHOTO]
    crop = crop_region(decode_image(data, 200).image, box.shape)
    assert sorted(crop.size) == pytest.approx([40, 100], abs=1)
    assert np.mean(crop) > 235


@pytest.mark.parametrize(
    ("photo", "expected"),
    [
        (make_photo("JPEG", 6, (50, 200)), BOX),
        # The file applies an orientation that the editor does not.
        (make_photo("WEBP", 6, (50, 200)), BOX | {"x": 20, "y": 60, "width": 40, "height": 30}),
        (make_photo("TIFF", 6, (50, 200)), BOX),
        (make_photo("TIFF", 6), BOX | {"x": 40, "y": 10, "width": 40, "height": 30}),
        (make_photo(size=(100, 25)), BOX),
    ],
    ids=range(5),
)
def test_the_declared_size_tells_whether_exif_was_applied(tmp_path, photo, expected):
    assert read_boxes(tmp_path, {"c.json": COCO, PHOTO: photo})[PHOTO][0].value == expected


def test_a_file_that_ignores_exif_does_so_for_upside_down_photos_too(tmp_path):
    coco = COCO | {"images": [IMAGE, IMAGE | {"id": 1, "file_name": "b.png"}]}
    files = {"c.json": coco, "a.jpg": make_photo(orientation=6), "b.png": make_photo("PNG", 3)}
    boxes = read_boxes(tmp_path, files, {"a.jpg", "b.png"})
    assert boxes["b.png"][0].value == BOX | {"x": 60, "y": 40}


def test_boxes_on_a_photo_that_was_rotated_afterwards_are_skipped(tmp_path, caplog):
    files = {"c.json": COCO, PHOTO: make_photo(size=(50, 200)), "b.txt": YOLO_BOX}
    assert list(read_boxes(tmp_path, files)) == ["b.png"]
    assert "50 x 200 pixels" in caplog.text


@pytest.mark.parametrize(
    ("extra_columns", "config", "track_id"),
    [
        ("7", "", "7"),
        ("0.91 7", "", "7"),
        ("0.91 1", "", "1"),
        (".2 .3 2 .3 .5 2", "kpt_shape: [2, 3]", None),
        (".2 .3 2 0 0 0", "", None),
        (".2 .3 .3 .5", "kpt_shape: [2, 2]", None),
        (".2 .3 .9 .3 .5 .8 0.91 1", "kpt_shape: [2, 3]", "1"),
        (".2 .3 .9 " * 17, "", None),
        (".2 .3 .9 " * 17 + "0.91 12", "", "12"),
    ],
)
def test_tracker_and_pose_lines_are_boxes(tmp_path, extra_columns, config, track_id):
    lines = f"{YOLO_BOX} {extra_columns}\n" + f"0 .3 .4 .5 .6 {extra_columns}\n" * 4
    files = {"b.txt": lines, "data.yaml": f"names: [bee]\n{config}"}
    box = read_boxes(tmp_path, files)["b.png"][0]
    assert (box.value, box.track_id) == (BOX, track_id)


@pytest.mark.parametrize("extra_columns", ["", "0.9", "0.9 4"])
@pytest.mark.parametrize(
    "points",
    [
        [[10, 10], [50, 10], [30, 60]],
        [[0, 0], [100, 0], [100, 100], [0, 100]],
        [[40, 40], [41, 40], [50, 45], [50, 50], [45, 52], [40, 50], [39, 45]],
    ],
)
def test_a_line_of_points_is_a_polygon(tmp_path, points, extra_columns):
    line = " ".join(str(number / 100) for point in points for number in point)
    box = read_boxes(tmp_path, {"b.txt": f"0 {line} {extra_columns}\n" * 5})["b.png"][0]
    assert (box.kind, box.value["points"]) == ("polygon", points)


def test_yaml_class_names_are_text(tmp_path):
    lines = "".join(f"{index} .5 .5 .1 .1\n" for index in range(4))
    boxes = read_boxes(tmp_path, {"b.txt": lines, "data.yaml": "names: [no, 007, null, 1.10]"})
    assert [box.label for box in boxes["b.png"]] == ["no", "007", "null", "1.10"]


@pytest.mark.parametrize(
    ("typical_threshold", "min_confidence", "expected"),
    [(None, None, ["Object", "person"]), (0.8, None, ["Object"]), (0.8, 0.3, ["Object", "person"])],
)
def test_megadetector_output_is_thresholded(tmp_path, typical_threshold, min_confidence, expected):
    detections = [
        {"category": category, "conf": confidence, "bbox": [0.1, 0.2, 0.3, 0.4]}
        for category, confidence in (("1", 0.9), ("2", 0.5), ("1", 0.05), ("9", 0.9))
    ]
    metadata = {"typical_detection_threshold": typical_threshold} if typical_threshold else {}
    output = {
        "info": {"detector_metadata": metadata},
        "detection_categories": {"1": "animal", "2": "person"},
        "images": [{"file": PHOTO, "detections": detections}, {"file": "b.png", "failure": "I/O"}],
    }
    boxes = read_boxes(tmp_path, {"md.json": output}, min_confidence=min_confidence)
    assert [(box.label, box.value) for box in boxes.pop(PHOTO)] == [(n, BOX) for n in expected]
    assert not boxes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "found no boxes"),
        ({"b.txt": "0 .5 .5 .1 .1\n0 320 240 64 64"}, "b.txt, line 2"),
        ({"b.txt": "cat .5 .5 .1 .1"}, "line 1"),
        ({"b.txt": "0 .5 nan .1 .1"}, "line 1"),
        ({"b.txt": "0 .5 .5 .1 .1 1.57"}, "confidence"),
        ({"b.txt": YOLO_BOX, "data.yaml": "nc: 3"}, "`names`"),
        ({"b.txt": YOLO_BOX, "data.yaml": "names: [a]\nkpt_shape: [2, 3]"}, "11 columns, got 5"),
        ({"b.txt": YOLO_BOX, "a.yaml": "names: [a]", "b.yaml": "names: [b]"}, "different classes"),
        ({"b.txt": YOLO_BOX, "classes.txt": "Bär\nBör".encode("latin-1")}, "not UTF-8"),
        ({"c.json": json.dumps(COCO)[:-9]}, "not valid JSON"),
        ({"c.json": COCO | {"images": [{"id": 0}]}}, "has no 'file_name'"),
        ({"c.json": COCO | {"annotations": [{"image_id": 0, "bbox": [1]}]}}, "wrong value"),
        (
            {"c.json": COCO, "d.json": make_coco(categories=[{"id": 3, "name": "Dog"}])},
            "as 'Cat' and as 'Dog'",
        ),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(BfalError, match=message):
        read_boxes(tmp_path, files)

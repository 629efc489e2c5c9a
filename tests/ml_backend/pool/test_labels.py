import csv
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ml_backend.errors import BfalError
from ml_backend.images.urls import build_local_url
from ml_backend.pool.labels import get_directory_labels, read_labels
from ml_backend.pool.name_index import ImageNameIndex, make_path_getter
from tests.commands import run_bfal

PATHS = ["cats/1.jpg", "dogs/1.jpg", "dogs/old/Café 2.JPG", "loose.png", "a.png", "A.png"]
IMAGES = [
    (task_id, build_local_url(f"photos/{path}"), None) for task_id, path in enumerate(PATHS, 1)
]


def read_text_labels(directory, text):
    (directory / "labels.csv").write_bytes(text.encode(errors="surrogateescape"))
    return read_labels(directory / "labels.csv", IMAGES)


@pytest.mark.parametrize(
    ("name", "task_id"),
    [
        ("cats/1.jpg", 1),
        ("./dogs/1.jpg", 2),
        ("C:\\Users\\me\\Pictures\\dogs\\1.jpg", 2),
        ("/data/local-files/?d=photos/cats/1.jpg", 1),
        ("cafe\u0301 2.jpg", 3),
        ("loose", 4),
        ("A.png", 6),
        ("birds/1.jpg", None),
        ("Pictures/cats/1.jpg", 1),
        ("../Pictures/loose.png", 4),
        ("val/cats/1.jpg", None),
        ("/data/val/loose.png", None),
        ("2023/Pictures/loose.png", None),
        ("loose.jpg", None),
        ("", None),
    ],
)
def test_a_name_is_a_url_or_a_path_or_its_suffix(name, task_id):
    assert ImageNameIndex(IMAGES, Path("/data/Pictures")).find_task(name) == task_id


@pytest.mark.parametrize(
    ("on_disk", "uploaded"),
    [
        ("pets/my cat.png", "my_cat.png"),
        ("C:\\Tom & Jerry (2), #1.PNG", "Tom__Jerry_2_1.PNG"),
        ("cat (2)", "cat_2.png"),
        ("Café.png", "Cafe.png"),
        ("Cafe\u0301 (1).png", "Caf%C3%A9_1.png"),
        ('12" pizza.png', "1222_pizza.png"),
        ("long " * 30 + ".png", ("long_" * 14)[:70] + "_Zq81Xk0.png"),
    ],
)
def test_an_upload_is_found_by_the_name_it_had(on_disk, uploaded):
    files = enumerate(["other.png", uploaded], 4)
    names = ImageNameIndex(
        (task_id, f"/data/upload/3/c3df4d0e-{file}", None) for task_id, file in files
    )
    assert (names.find_task(on_disk), names.find_task("other (1).png")) == (5, None)


def test_rows_that_name_no_image_are_reported(tmp_path):
    (file := tmp_path / "labels.csv").write_text("image,label\nloose.png,cat\nlost.png,dog")
    warnings = []
    assert read_labels(file, IMAGES, warnings.append) == {4: "cat"}
    assert "'lost.png' on line 3" in warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "image,label\ncats/1.jpg,cat\ndogs/1.jpg,big dog\n",
        "\ufeffFile Name;Class\r\ncats/1.jpg;cat\r\n\r\n;\r\ndogs/1.jpg; big  dog \r\n",
        "Labels, March\n\nLABEL\tnote\tPath\ncat\tx\tcats/1.jpg\nbig dog\t\tdogs/1.jpg",
        "cats/1.jpg,cat\ndogs/1.jpg,big dog\n",
        "sep=;\ntask_id;class_name\n1;cat\n2.0;big dog\n3\n99;gone\n",
        'image, label\n"cats/1.jpg", "cat"\ndogs/1.jpg,big dog\ndogs/1.jpg,Big Dog\nnone.jpg,x\n',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read_text_labels(tmp_path, text) == {1: "cat", 2: "big dog"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\n1.jpg,cat\n", "line 2: '1.jpg' matches several images"),
        ("image,label\na.png,cat\na.png,dog\n", "line 3: 'a.png' is labelled both"),
        ('image,label\na.png,"cat\nA.png,dog\n', "check the quotes"),
        ("image,label\na.png,cat, tabby\n", "line 2: it has more cells"),
        ("image,label\nnone.jpg,cat\n", "no image 'none.jpg' on line 2"),
        ("task_id,label\nseven,cat\n", "not a task id"),
        ("image,label\na.png,caf\udce9\n", "line 2: .*UTF-8"),
        ("", "needs a column"),
        ("image,note\na.png,blurred", "needs a column"),
        ("image,label,Label\na.png,cat,dog", "line 1: the columns 'label' and 'Label'"),
        ("file,path,class\na.png,A.png,dog", "'file' and 'path' could both be `image`"),
        ("image,label\n/a/photos/a.png,cat\n/b/photos/A.png,dog", "line 3: .*different dir"),
    ],
)
def test_an_ambiguous_or_malformed_file_is_refused(tmp_path, text, message):
    with pytest.raises(BfalError, match=message):
        read_text_labels(tmp_path, text)


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.text(",;|\"'=<é0a", min_size=1), st.sampled_from(",;\t|"))
def test_any_label_is_read_as_it_was_written(tmp_path, label, separator):
    with (tmp_path / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("image", "label"), ("a.png", label)])
    assert read_labels(tmp_path / "labels.csv", IMAGES) == {5: label}


def test_spellings_of_a_label_are_one_class_but_single_letters_keep_their_case(tmp_path):
    text = "task,label\n1,cat\n2,CAT.\n3,cat\0\n5,a\n6,A\n"
    assert read_text_labels(tmp_path, text) == {1: "cat", 2: "cat", 3: "cat", 5: "a", 6: "A"}


def test_directory_names_are_labels():
    assert get_directory_labels(IMAGES) == {1: "cats", 2: "dogs", 3: "old"}
    with pytest.raises(BfalError, match="one directory"):
        get_directory_labels(IMAGES[3:])


def test_case_variants_of_a_directory_are_one_class():
    paths = enumerate(["Cat/1.jpg", "cat/2.jpg"], 1)
    images = [(task_id, build_local_url(path), None) for task_id, path in paths]
    assert get_directory_labels(images) == {1: "Cat", 2: "Cat"}


def test_the_path_takes_precedence_over_the_task_id(tmp_path):
    assert read_text_labels(tmp_path, "task_id,image,label\n1,loose.png,cat") == {4: "cat"}


def test_missing_values_are_no_class_and_equal_numbers_are_one(tmp_path):
    text = "task,label\n1,NA\n2,#N/A\n3,nan\n4,1.0\n5,1\n6,007\n"
    assert read_text_labels(tmp_path, text) == {4: "1", 5: "1", 6: "007"}


@pytest.mark.parametrize("prefix", ["", "/moved/", "C:\\set\\"])
def test_rows_of_a_sibling_directory_label_nothing(tmp_path, prefix):
    images = [(n, build_local_url(f"photos/{n}.jpg"), None) for n in (1, 2)]
    path = tmp_path / "labels.csv"
    path.write_text(f"image,label\n{prefix}train/1.jpg,cat\n{prefix}val/2.jpg,dog\n")
    assert read_labels(path, images, photo_directory=tmp_path / "train") == {1: "cat"}


def test_a_path_may_lead_through_a_link_but_not_to_another_existing_directory(tmp_path):
    for name in ("2023/train", "2024/train"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "latest").symlink_to("2024/train")
    images = [(n, build_local_url(f"photos/{n}.jpg"), None) for n in (1, 2)]
    path = tmp_path / "labels.csv"
    path.write_text(f"image,label\nlatest/1.jpg,cat\n{tmp_path}/2023/train/2.jpg,dog\n")
    assert read_labels(path, images, photo_directory=tmp_path / "2024/train") == {1: "cat"}


def test_two_directories_cannot_claim_one_upload(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("image,label\ntrain/2.jpg,cat\nval/2.jpg,cat\n")
    with pytest.raises(BfalError, match=r"line 3: .*different directories"):
        read_labels(path, [(1, "/data/upload/3/c3df4d0e-2.jpg", None)])


@pytest.mark.parametrize(
    "urls",
    [
        [build_local_url("photos/1.jpg"), build_local_url("photos/old/1.jpg")],
        ["/data/upload/3/c3df4d0e-a.jpg", "/data/upload/3/0123abcd-a.jpg"],
        ["https://example.org/image?id=1", "https://example.org/image?id=2"],
        ["data:image/png;base64,AAAA", "data:image/png;base64,BBBB"],
        ["s3://bucket/set/1.jpg", "s3://bucket/set/old/1.jpg"],
    ],
)
def test_every_exported_path_identifies_its_image(urls):
    images = [(task_id, url, None) for task_id, url in enumerate(urls, 1)]
    names = map(make_path_getter(images, is_local_pool=True), urls)
    assert list(map(ImageNameIndex(images).find_task, names)) == [1, 2]


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--labels", "image,label\nval/1.png,cat", "no image 'val/1.png' on line 2"),
        ("--classes", "product,photo\nKiwi,kiwi.jpg", "line 1: a table needs"),
        ("--features", "no arrays", "cannot read .* as arrays"),
    ],
)
def test_a_bad_file_is_refused_before_a_server_starts(tmp_path, monkeypatch, option, text, message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "train").mkdir()
    (tmp_path / "train/1.png").touch()
    (tmp_path / "input.csv").write_text(text)
    arguments = ("--data-dir", tmp_path / "data", option, tmp_path / "input.csv")
    with pytest.raises(BfalError, match=message):
        run_bfal("up", tmp_path / "train", *arguments)
    assert not (tmp_path / "data").exists()

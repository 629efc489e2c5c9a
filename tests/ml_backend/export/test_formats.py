"""The formats in which labels are exported."""

import csv
import io
import json
import re
from functools import partial
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ml_backend.errors import BfalError, ImageError
from ml_backend.export import originals
from ml_backend.export.image_dataset import sanitize_file_name, write_image_dataset
from ml_backend.export.labels import ImageLabel
from ml_backend.export.streaming import RECORDS_PER_CHUNK, stream_csv, stream_jsonl
from ml_backend.export.tasks import stream_tasks
from ml_backend.export.template import add_choices, make_template
from ml_backend.studio.client import StudioClient
from tests.offline import serve_patterns

quick_settings = settings(derandomize=True, deadline=None, max_examples=150)
special_text = st.text("=+-@;,\"'\t\r\n a./\\<>&$é") | st.text(
    st.characters(exclude_categories=["C"])
)


@quick_settings
@given(special_text)
@example('=HYPERLINK("x")')
@example("a;=1+1")
def test_no_cell_is_a_formula_whichever_separator_a_spreadsheet_assumes(name):
    text = b"".join(stream_csv(["id", "name"], [(1, name)])).decode("utf-8-sig")
    for separator in ",;":
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row)
    (row,) = csv.DictReader(io.StringIO(text, newline=""))
    assert row["name"].replace("'", "") == name.replace("'", "")
    assert row["name"] == name or re.search("[=+@\uff1d\uff0b\uff0d\uff20-]", name)


@quick_settings
@given(special_text)
def test_jsonl_keeps_text_exactly(name):
    (line,) = b"".join(stream_jsonl(["name"], [(name,)])).decode().splitlines()
    assert json.loads(line) == {"name": name}


@quick_settings
@given(special_text | st.text())
@example("..")
@example("NUL.txt")
@example("é" * 300)
def test_a_name_is_one_visible_path_component(text):
    name = sanitize_file_name(text)
    assert re.fullmatch(r'[^.\-/\\:*?"<>|\x00][^/\\:*?"<>|\x00]*', name)
    assert len(name.encode()) < 220 and not name.endswith((".", " "))
    assert name.split(".")[0].upper() not in ("NUL", "CON")


def test_class_directories_keep_classes_and_files_apart_and_overwrite_nothing(tmp_path):
    rows = [
        (1, "a/cat.jpg", 1, "a/b"),
        (2, "b/cat.jpg", 2, "a/b"),
        (3, "x.JPG", 3, "A:B"),
        (4, "", 4, None),
        (5, "host/photo.php", 5, "../../up"),
        (6, "junk.jpg", None, None),
        (7, "gone.jpg", 1, "a/b"),
    ]
    labels = [dict(zip(ImageLabel._fields, row, strict=False)) for row in rows]

    def fetch_image(task):
        if task == 7:
            return ImageError("it is gone")
        return b"%d" % task, ".jpg" if task <= 3 else ".png"

    fetch_images = partial(map, fetch_image)
    report = write_image_dataset(tmp_path / "out", labels, fetch_images)
    files = {
        str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()
    }
    assert files == {
        "out/a_b/cat.jpg": "1",
        "out/a_b/cat-2.jpg": "2",
        "out/A_B-3/x.JPG": "3",
        "out/class 4/_.png": "4",
        "out/_.._up/photo.png": "5",
    }
    assert (report.unlabelled_count, report.failures) == (1, ["task 7: it is gone"])
    with pytest.raises(BfalError, match="not an empty directory"):
        write_image_dataset(tmp_path / "out", labels, fetch_images)


@pytest.mark.parametrize("count", [0, 1, RECORDS_PER_CHUNK + 1])
def test_tasks_are_one_json_array(count):
    labels = [
        ImageLabel(task, "s3://bucket/a.jpg", 1, None, 0.5, "inferred") for task in range(count)
    ]
    tasks = json.loads(b"".join(stream_tasks(labels, 7)))
    assert [task["data"]["source_task"] for task in tasks] == list(range(count))
    assert all(task["data"]["image"].startswith("/projects/7/presign/") for task in tasks)
    assert not any("annotations" in task for task in tasks)


@quick_settings
@given(special_text.filter(bool))
def test_a_template_stores_the_name_and_reads_no_task_data(name):
    (choice,) = ElementTree.fromstring(make_template([name])).iter("Choice")
    assert choice.get("alias", choice.get("value")) == name
    assert not re.search(r"\$[\w\[{]", choice.get("value"))


@pytest.mark.parametrize(
    ("tag", "body"),
    [
        ("c", '<Choices name="c" toName="i"><Choice value="é"/></Choices>'),
        ("c", '<Choices name="c" toName="i" />'),
        (None, ""),
    ],
)
def test_extending_a_template_only_adds(tag, body):
    before = f"<View><!-- naïve </Choices> --><Image name='i' value='$image'/>{body}\n</View>"
    after = add_choices(before, tag, ["<new>"])
    (choices,) = ElementTree.fromstring(after).iter("Choices")
    assert choices.get("toName") == "i" and choices[-1].get("value") == "<new>"
    remaining = iter(after)
    assert all(letter in remaining for letter in before)


@pytest.mark.parametrize("use_threads", [False, True])
def test_originals_arrive_in_order_with_their_errors(use_threads):
    contents = [b"", b"\n{}\n", None, b"x" * 100_000, *(bytes([n]) for n in range(20))]

    def fetch_image(index):
        if contents[index] is None:
            raise BfalError("it is\ngone")
        return contents[index]

    body = b"".join(originals.stream_originals(range(len(contents)), fetch_image, use_threads))
    results = list(originals.read_originals(io.BytesIO(body), len(contents)))
    assert str(results.pop(2)) == "it is\ngone"
    assert results == [content for content in contents if content is not None]
    for length in (len(body) - 1, len(body) - 5):
        with pytest.raises(EOFError):
            list(originals.read_originals(io.BytesIO(body[:length]), len(contents)))


def test_every_split_has_a_directory_for_every_class(tmp_path):
    labels = [
        {"task_id": task, "image": "a.png", "class_id": task, "class_name": name, "split": split}
        for task, name, split in [(1, "cat", "train"), (2, "dog", "test")]
    ]
    write_image_dataset(tmp_path, labels, lambda ids: [(b"", ".png")] * len(ids))
    directories = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")}
    assert directories == {"train/cat", "train/dog", "test/cat", "test/dog"}


def test_without_a_named_class_the_advice_is_to_name_one(tmp_path, monkeypatch):
    template = '<View><Image name="photo" value="$image"/></View>'
    with serve_patterns(tmp_path) as api:
        monkeypatch.setattr(
            StudioClient, "get_project", lambda *_, **__: {"label_config": template}
        )
        reply = api.post("predictions", json={"extend_template": True})
    assert reply.status_code == 409 and "no class has a name yet" in reply.text

"""Labels from folders and from a file, while the files and the classes change."""

import copy
import os
import threading
from contextlib import closing

import pytest

from ml_backend.images.urls import build_local_url
from ml_backend.pool.image_table import SourceTask
from ml_backend.pool.listing import TaskListing
from ml_backend.pool.options import read_cached_digests
from ml_backend.project.label_reader import LabelReader
from ml_backend.project.polling import Activity
from ml_backend.project.session import RowMap
from ml_backend.settings import Options
from ml_backend.store import Store
from tests.e2e.helpers import wait_until
from tests.images import encode_numbered_image
from tests.ml_backend.pool.photos import Photos, decode_numbers
from tests.offline import SOURCE, make_pattern_image, serve_offline, serve_patterns


def get_class_names(api):
    return {task: row["class_name"] for task, row in api.get_labels().items()}


def swap_files(first, second):
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


def wait_for_labels(api, is_labelled):
    """Wait until the pool and then the labels have caught up, and `is_labelled()` holds."""

    def is_done():
        api.project.refresh_source()
        return is_labelled()

    wait_until("the labels", is_done)


def test_directory_labels_stay_with_a_renamed_class_and_follow_a_moved_file(tmp_path):
    photos = tmp_path / "files" / "photos"
    with serve_patterns(tmp_path, folder_labels=True) as api:
        wait_for_labels(api, lambda: api.request_json("GET", "status")["confirmed"] == 36)
        api.request_json("PATCH", f"classes/{api.get_class_id(1)}", name="cat")
    swap_files(photos / "kind 0" / "7.png", photos / "kind 0" / "10.png")
    swap_files(photos / "kind 1" / "8.png", photos / "kind 2" / "9.png")
    with serve_offline(tmp_path / "data", tmp_path / "files", folder_labels=True) as api:
        expected = {task: ("cat", "kind 1", "kind 2")[(task - 1) % 3] for task in range(1, 37)}
        wait_for_labels(
            api,
            lambda: (
                api.project.pool.get_row_for_task(8) is not None
                and get_class_names(api) == expected
            ),
        )
        wait_for_labels(api, lambda: len(api.project.store.log.list_labels("file")) == 36)
        assert get_class_names(api) == expected


def test_a_files_labels_keep_to_their_pictures_until_it_is_saved_again(tmp_path):
    photos = tmp_path / "files" / "photos"
    file = tmp_path / "labels.csv"
    file.write_text("image,label\n8.png,bee\nmissing.png,cat\n")

    def get_labelled_tasks():
        return [api.get_task_id(label.item) for label in api.project.store.log.list_labels("file")]

    with serve_patterns(tmp_path, labels=file) as api:
        wait_for_labels(api, lambda: get_class_names(api)[8] == "bee")
        assert "missing.png" in str(api.request_json("GET", "status")["problems"])
    swap_files(photos / "kind 1" / "8.png", photos / "kind 2" / "9.png")
    with serve_offline(tmp_path / "data", tmp_path / "files", labels=file) as api:
        wait_for_labels(api, lambda: api.request_json("GET", "status")["embedded"] == 36)
        revision = api.project.pool.revision
        wait_for_labels(api, lambda: (36, revision) in (api.project._labels._file_signature or ()))
        assert get_labelled_tasks() == [9]
        os.utime(file, (1, 1))
        wait_for_labels(api, lambda: get_labelled_tasks() == [8])


def test_labels_wait_for_the_images_that_came_while_bfal_was_off(tmp_path, monkeypatch, caplog):
    (file := tmp_path / "labels.csv").write_text("image,label\nnew.png,bee\n")
    listing = threading.Event()

    def sync_tasks(self):
        listing.wait()
        self._table.upsert_tasks([SourceTask(37, build_local_url("photos/new.png"), "2026-01-02")])
        return True

    (tmp_path / "files/photos").mkdir(parents=True)
    make_pattern_image(5, 0).save(tmp_path / "files/photos/new.png")
    monkeypatch.setattr(TaskListing, "sync_tasks", sync_tasks)
    with serve_patterns(tmp_path, labels=file) as api:
        assert api.project._labels._poll_labels() < 1 and not api.project.pool.is_caught_up
        listing.set()
        wait_for_labels(api, lambda: get_class_names(api).get(37) == "bee")
        wait_until("the pool", lambda: api.project.pool.is_caught_up)
        assert read_cached_digests(api.backend.settings, SOURCE) == api.project.pool.get_digests()
    assert "labels nothing" not in caplog.text


CHOICES_TEMPLATE = """<View><Image name="i" value="$image"/>
<Choices name="c" toName="i"><Choice value="cat"/><Choice value="dog"/></Choices></View>"""


class LabelledSource:
    """A pool and a label reader on a source project in memory. Pictures are numbers."""

    def __init__(self, directory, store):
        self.photos = Photos(directory)
        self.studio = self.photos.studio
        self.studio.template = CHOICES_TEMPLATE
        self.photos.add_numbered(3)
        self.pool = self.photos.embed_pool()
        self.store = store
        activity = Activity(lambda: 1)
        self.reader = LabelReader(self.studio, 1, store, self.pool, Options, activity, lambda: None)

    def set_choice(self, task_id, name):
        result = {"from_name": "c", "to_name": "i", "type": "choices", "value": {"choices": [name]}}
        annotations = [{"id": task_id, "result": [result]}] if name else []
        self.studio.update_task(task_id, annotations=annotations)

    def read_labels(self):
        self.reader._poll_labels()
        self.photos.embed_pool()
        rows = RowMap(self.pool, self.pool.row_count)
        numbers = decode_numbers(self.pool)
        labels = self.store.log.list_labels("choice")
        return sorted((numbers[rows.get_row(label.item)], label.name) for label in labels)


@pytest.fixture
def source(tmp_path):
    with closing(Store(tmp_path / "log.sqlite3")) as store:
        yield LabelledSource(tmp_path, store)


@pytest.mark.parametrize("name", ["cat", "dog", None])
def test_a_reused_task_id_neither_moves_nor_withdraws_a_label(source, name):
    source.set_choice(3, "cat")
    assert source.read_labels() == [(3, "cat")]
    source.studio.delete_tasks(3)
    assert source.photos.add("new.png", encode_numbered_image(9)) == 3
    source.set_choice(3, name)
    assert source.read_labels() == [(3, "cat"), (9, name)][: 2 if name else 1]


def test_a_restored_database_withdraws_no_label_and_a_deleted_annotation_does(source):
    source.set_choice(1, "cat")
    backup = copy.deepcopy(source.studio.stored)
    source.set_choice(1, None)
    source.studio._clock += 60
    source.set_choice(2, "dog")
    source.set_choice(3, "dog")
    assert source.read_labels() == [(2, "dog"), (3, "dog")]
    source.set_choice(3, None)
    assert source.read_labels() == [(2, "dog")]
    source.studio.stored = backup
    source.pool.sync_tasks()
    assert source.read_labels() == [(1, "cat"), (2, "dog")]

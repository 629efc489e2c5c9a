import json
import shutil
import zipfile
from contextlib import closing

import numpy as np
import pytest

from ml_backend.errors import BfalError
from ml_backend.pool.class_catalogue import read_catalogue
from ml_backend.pool.own_features import read_own_features
from ml_backend.settings import Options, Settings, build_extra_params, parse_extra_params
from ml_backend.store import MetadataKey, Store, data_dir, log
from ml_backend.store.backup import restore_backup, write_backup
from ml_backend.store.store import PROJECT_CREATED_AT
from tests.catalogues import write_catalogue
from tests.commands import run_bfal_without_write_access

RENAME = {"kind": "rename", "class_id": 1, "name": "cat"}
JUNK = {"kind": "junk", "rows": ["c"]}


@pytest.fixture
def directory(tmp_path):
    """A data directory whose project 2 has one edit."""
    with open_store(tmp_path / "data") as store:
        store.edits.add("rename", "", RENAME)
    return tmp_path / "data"


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "b.zip"


def open_store(directory, project=2):
    return closing(Store(data_dir.get_database_path(directory, project)))


def get_entries(path):
    with closing(Store(path)) as store:
        return [entry for _, entry in store.log.list_pending_entries()]


def test_a_restore_keeps_the_database_that_it_replaces(directory, backup):
    assert write_backup(directory, backup) == [2]
    with open_store(directory) as store:
        store.edits.add("junk", "", JUNK)
    with pytest.raises(BfalError, match="exists already"):
        write_backup(directory, backup)

    assert restore_backup(backup, directory).projects == [2]
    path = data_dir.get_database_path(directory, 2)
    (replaced,) = path.parent.glob("replaced-*.sqlite3")
    assert get_entries(path) == [RENAME]
    assert get_entries(replaced) == [RENAME, JUNK]


def test_a_restore_keeps_a_later_split(directory, backup):
    splits = MetadataKey("splits", None)
    write_backup(directory, backup)
    with open_store(directory) as store:
        store.set_metadata(splits, {"exported": "later"})
    restore_backup(backup, directory)
    with open_store(directory) as store:
        assert store.get_metadata(splits) == {"exported": "later"}


def test_a_project_moves_into_another_pair_project(directory, backup, tmp_path):
    with open_store(directory) as store:
        store.options.save({"source_project": 1, "budget": 50, "image_field": "old"})
        store.set_metadata(PROJECT_CREATED_AT, "earlier")
        store.set_metadata(MetadataKey("annotators", None), {"3": "Ada"})
        store.log.add("annotation", 1, log.make_answer_entry("a", "b", True, 3))
        store.log.add("annotation", 2, log.make_answer_entry("a", "c", True, None))
        store.log.add("edit", 2, {"kind": "weights", "weights": [["3", 0.5]]})
        store.log.add("choice", 7, log.make_label_entry("a", "cat", "choice"))
        store.log.add("choice", 8, log.make_label_entry("unread:8", "cat", "choice"))
    write_backup(directory, backup)
    other = tmp_path / "other"
    with pytest.raises(BfalError, match="has no pair project 9 yet"):
        restore_backup(backup, other, into_project=9)
    with open_store(other, 9) as store:
        store.options.save({"source_project": 8})
        store.set_metadata(PROJECT_CREATED_AT, "later")

    assert restore_backup(backup, other, into_project=9).projects == [9]
    with open_store(other, 9) as store:
        assert store.options.get_params() == {"source_project": 8, "budget": 50}
        assert store.get_metadata(PROJECT_CREATED_AT) == "later"
        assert store.get_metadata(MetadataKey("annotators", None)) == {"1000003": "Ada"}
        assert store.log.list_labels("choice") == []
    assert get_entries(data_dir.get_database_path(other, 9)) == [
        RENAME,
        log.make_answer_entry("a", "b", True, 1_000_003),
        log.make_answer_entry("a", "c", True, None),
        {"kind": "weights", "weights": [["1000003", 0.5]]},
        log.make_label_entry("a", "cat", "choice"),
    ]


def test_a_restore_replaces_a_corrupt_database(directory, backup):
    write_backup(directory, backup)
    path = data_dir.get_database_path(directory, 2)
    path.write_bytes(b"x" * 9999)
    restore_backup(backup, directory)
    assert get_entries(path) == [RENAME]


@pytest.mark.parametrize(
    "members",
    [
        None,
        {"notes.txt": "hello"},
        {"project-2.sqlite3": "x" * 999},
        {"project-2.sqlite3": ""},
        {"project-2.sqlite3": None, "manifest.json": json.dumps({"files": {"a.csv": "a.csv"}})},
    ],
)
def test_an_invalid_backup_changes_nothing(directory, backup, members):
    path = data_dir.get_database_path(directory, 2)
    backup.write_text("no zip")
    if members:
        with zipfile.ZipFile(backup, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, path.read_bytes() if content is None else content)
    with pytest.raises(BfalError, match=r"b\.zip"):
        restore_backup(backup, directory)
    assert get_entries(path) == [RENAME]
    assert not list(path.parent.glob("replaced-*"))


def test_the_files_of_options_are_restored_on_another_machine(directory, backup, tmp_path):
    (inputs := tmp_path / "inputs").mkdir()
    (inputs / "labels.csv").write_text("image,label\na.png,cat\n")
    np.save(inputs / "features.npy", np.eye(2))
    (inputs / "features.txt").write_text("a.png\nb.png\n")
    (inputs / "unrelated.txt").write_text("private")
    options = Options(
        labels=inputs / "labels.csv",
        features=inputs / "features.npy",
        classes=write_catalogue(inputs, {"cat": 1}),
    )
    params = build_extra_params(Settings(directory), 1, options)
    with open_store(directory) as store:
        store.options.save(params)
    photo = read_catalogue(options.classes)[0].photos[0].read_bytes()
    write_backup(directory, backup)
    assert not any("unrelated" in name for name in zipfile.ZipFile(backup).namelist())

    restore_backup(backup, directory)
    assert parse_extra_params(Settings(directory), params) == (1, options)

    shutil.rmtree(inputs)
    shutil.rmtree(directory)
    settings = Settings(tmp_path / "other")
    restore_backup(backup, settings.data_dir)
    _, restored = parse_extra_params(settings, params)
    assert restored.labels.read_text() == "image,label\na.png,cat\n"
    assert read_own_features(restored.features)[1] == ["a.png", "b.png"]
    assert read_catalogue(restored.classes)[0].photos[0].read_bytes() == photo
    assert build_extra_params(settings, 1, restored) == params


@pytest.mark.parametrize("is_open", [False, True])
def test_a_read_only_directory_can_be_backed_up(directory, backup, tmp_path, is_open):
    path = data_dir.get_database_path(directory, 2)
    with open_store(directory) as store:
        store.edits.add("junk", "", JUNK)
        if not is_open:
            store.close()
        run_bfal_without_write_access(directory, "backup", backup, "--data-dir", directory)
    assert get_entries(path) == [RENAME, JUNK]
    restore_backup(backup, tmp_path / "other")
    assert get_entries(data_dir.get_database_path(tmp_path / "other", 2)) == [RENAME, JUNK]

"""Projects that earlier releases wrote, compared with their reports. See format*/write.py."""

import ast
import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from ml_backend.errors import BfalError
from ml_backend.store import Store, data_dir, format1
from ml_backend.store.backup import restore_backup
from ml_backend.store.format1.upgrade import Converter
from ml_backend.store.store import PROJECT_CREATED_AT
from tests.e2e.helpers import wait_until
from tests.offline import PAIR, serve_offline

FORMAT_1 = "format1/project.zip"
FORMAT_2 = "format2/project.zip"


@pytest.fixture
def directory(tmp_path, request):
    shutil.unpack_archive(Path(__file__).parent / getattr(request, "param", FORMAT_1), tmp_path)
    return tmp_path


@contextmanager
def open_project(directory, **options):
    (labels,) = directory.glob("data/files/*labels.csv")
    with serve_offline(directory / "data", directory / "files", labels=labels, **options) as api:
        wait_until("the upgrade", lambda: len(api.project.get_snapshot().labels))
        wait_until("the files", lambda: api.project.pool.get_counts().waiting == 0)
        yield api


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def get_names(classes):
    return {each["id"]: each["name"] for each in classes if each["name"]}


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return [*connection.iterdump(), *connection.execute("PRAGMA user_version")]


def assert_matches_report(api, report):
    assert get_names(api.request_json("GET", "classes")) == get_names(report["classes"])
    labels = api.get_labels()
    assert len(labels) == len(report["export"])
    for old in report["export"]:
        new = labels[int(old["task_id"])]
        if old["source"] != "inferred":
            assert (new["class_id"], new["source"]) == (old["class_id"], old["source"]), old
    assert api.get_table("answers") == report["answers"]
    edits = zip(api.request_json("GET", "edits"), report["edits"], strict=True)
    assert all(old.items() <= new.items() for new, old in edits)
    audit = api.request_json("GET", "audit")
    assert all(audit[key] == value for key, value in report["audit"].items() if key != "duplicates")
    assert audit["measure"] == "purity"
    assert "This is not the accuracy" in api.get(f"{api.pages}audit").text
    history = [list(point) for point in api.project.store.get_class_count_history()]
    assert history[: len(report.get("history", []))] == report.get("history", [])


@pytest.mark.parametrize("source", ["data directory", "backup"])
def test_format_1_opens_completely_and_is_stable(directory, source):
    report = read_report(directory)
    if source == "backup":
        shutil.rmtree(directory / "data" / "projects")
        restore_backup(directory / "backup.zip", directory / "data")
    with open_project(directory) as api:
        assert_matches_report(api, report)
        class_ids = {each["id"] for each in api.request_json("GET", "classes")}
        assert class_ids == {each["id"] for each in report["classes"]}
        assert api.get(api.pages + "history").ok
        first_export = api.get_table()
        store = api.project.store
        stored = [*store.log.iter_applied_entries(), *store.pairs.iter_answers()]
        assert "task:" not in str([*stored, *store.audits.get_draws(1)])
    with open_project(directory) as api:
        assert api.get_table() == first_export


@pytest.mark.parametrize("directory", [FORMAT_2], indirect=True)
@pytest.mark.parametrize("source", ["data directory", "backup"])
def test_format_2_opens_completely(directory, source):
    report = read_report(directory)
    assert {answer["format"] for answer in report["answers"]} == {"pair", "lineup", "sheet"}
    if source == "backup":
        shutil.rmtree(directory / "data" / "projects")
        restore_backup(directory / "backup.zip", directory / "data")
    tasks = json.loads((directory / "tasks.json").read_text())
    with open_project(directory, model="pixels", resolution=14, pages="mixed") as api:
        assert_matches_report(api, report)
        assert api.request_json("GET", "status")["answers"] == report["status"]["answers"]
        waiting = {task.id for task in api.project.store.pairs.list_open_tasks()}
        assert waiting and waiting <= {task["id"] for task in tasks if not task["annotations"]}
        splits = {row["task_id"]: row["split"] for row in api.get_table(split="60/20/20")}
        assert splits == {row["task_id"]: row["split"] for row in report["split"]}
        (junk,) = (edit for edit in report["edits"] if edit["action"] == "junk")
        api.request_json("POST", f"edits/{junk['id']}/undo")
        assert api.get_class_id(120) == api.get_class_id(114)


@pytest.mark.parametrize("directory", ["format1/seed-2.zip"], indirect=True)
def test_contradictory_answers_and_edits_end_in_the_reported_classes(directory):
    with open_project(directory) as api:
        assert_matches_report(api, read_report(directory))


def test_edits_of_format_1_can_be_undone(directory):
    def undo_edit(text):
        (edit,) = (edit for edit in api.request_json("GET", "edits") if text in edit["summary"])
        return api.post(f"edits/{edit['id']}/undo")

    def get_name(class_id):
        return get_names(api.request_json("GET", "classes"))[class_id]

    with open_project(directory) as api:
        assert undo_edit("Merged “cat” and “dog”").ok
        assert (api.get_class_id(3), api.get_class_id(4), get_name(4)) == (3, 4, "dog")
        assert undo_edit("“first” “ant”").ok and undo_edit("“chosen” “renamed label”").ok
        assert (get_name(1), get_name(9)) == ("first", "chosen")
        assert undo_edit("as junk").ok and api.get_class_id(78) == api.get_class_id(8)
        assert undo_edit("new class of 1 image").ok and api.get_class_id(62) == 2
        assert undo_edit("new class of 2 images").status_code == 409
        assert undo_edit("“split off”").ok and undo_edit("new class of 2 images").ok
        assert api.get_class_id(57) == api.get_class_id(67) == api.get_class_id(7)
        # No id of format 1 is allocated again.
        assert api.request_json("POST", "classes", images=[71])["class_id"] > 15


def test_a_backup_of_format_1_is_not_moved_into_another_project(directory):
    with closing(Store(data_dir.get_database_path(directory / "new", PAIR))) as store:
        store.options.save({"source_project": 1})
        store.set_metadata(PROJECT_CREATED_AT, "another project")
    with pytest.raises(BfalError, match="identifies images by their tasks"):
        restore_backup(directory / "backup.zip", directory / "new", into_project=PAIR)


def test_a_failed_migration_changes_nothing(directory, monkeypatch):
    path = data_dir.get_database_path(directory / "data", PAIR)
    before = dump_database(path)
    monkeypatch.setattr(Converter, "build_log", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Store(path)
    assert dump_database(path) == before


@pytest.mark.parametrize(
    ("directory", "old_format"), [(FORMAT_1, 1), (FORMAT_2, 2)], indirect=["directory"]
)
def test_a_migration_first_copies_the_database(directory, old_format):
    path = data_dir.get_database_path(directory / "data", PAIR)
    before = dump_database(path)
    Store(path).close()
    assert dump_database(path) != before
    assert dump_database(path.with_name(f"log.format-{old_format}.sqlite3")) == before


def test_the_upgrade_from_format_1_imports_no_other_part_of_bfal():
    trees = (ast.parse(path.read_text()) for path in Path(format1.__file__).parent.glob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    own_modules = {module for module in modules if module.startswith(("bfal_core", "ml_backend"))}
    assert all(module.startswith(format1.__name__) for module in own_modules)

"""`bfal status` and `bfal export` against a running backend, and a stopped one."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ml_backend.cli import discovery, output
from ml_backend.cli.discovery import build_restart_command
from ml_backend.errors import BfalError
from ml_backend.json_objects import read_json_object
from ml_backend.project.pair_setup import PAIR_TITLE, SOURCE_TITLE
from ml_backend.store import data_dir
from ml_backend.web.api import exports
from tests.commands import run_bfal, run_bfal_without_write_access, write_up_connection
from tests.e2e.helpers import BFAL_COMMAND
from tests.offline import serve_mislabelled, serve_offline, serve_patterns


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The parent of default data directories, in which `serve_patterns` creates its own."""
    monkeypatch.setattr(discovery, "user_data_path", lambda _: tmp_path)
    monkeypatch.chdir(tmp_path)
    for variable in ("BFAL_DATA_DIR", "BFAL_URL", "BFAL_API_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path


def test_commands_find_the_running_server_and_show_how_to_restart_a_stopped_one(home):
    with pytest.raises(BfalError, match="no bfal is running: start `bfal up"):
        run_bfal("status")
    with serve_patterns(home) as api:
        # An earlier `bfal up` had the same port.
        (home / "old").mkdir()
        old = {"backend_url": api.url, "backend_token": "old", "folder": "/my photos"}
        (home / "old/connection.json").write_text(json.dumps(old))
        assert "Images   36, 6 confirmed" in run_bfal("status").stdout
        assert json.loads(run_bfal("status", "--json").stdout)["answers"] == 5
        assert run_bfal("export").stdout_bytes == api.get("export").content
        with pytest.raises(
            BfalError, match=r"no project yet.*\n  bfal up '/my photos' --port \d+$"
        ):
            run_bfal("export", "--data-dir", "/my photos")
        with pytest.raises(BfalError, match="no pair project 5, only 2"):
            run_bfal("export", "--project", 5)
        connection = data_dir.read_connection(home / "data")
        choice = (
            r"choose one with\n  --data-dir .* --project 2 +# pair project 2 for source project 1"
        )
        with (
            data_dir.publish_connection(home / "old", connection),
            pytest.raises(BfalError, match=choice),
        ):
            run_bfal("export")


def test_status_and_the_list_of_projects_show_titles(home):
    description = "pair project 2 'Yes or no: Cells' for source project 1 'Cells\\x1b'"
    with serve_patterns(home) as api:
        api.project.store.set_metadata(PAIR_TITLE, "Yes or no: Cells")
        api.project.store.set_metadata(SOURCE_TITLE, "Cells\x1b")
        assert description in run_bfal("status").stdout
        with pytest.raises(BfalError) as error:
            run_bfal("status", "--project", 1)
        assert description in str(error.value)


def test_a_copy_of_a_running_data_directory_is_exported_and_not_the_original(home):
    with serve_patterns(home) as api:
        api.request_json("PATCH", "classes/1", name="before")
    write_up_connection(home)
    expected = run_bfal("export").stdout
    shutil.copytree(home / "data", home / "copies/copy")
    with serve_offline(home / "data", home / "files") as api:
        api.request_json("PATCH", "classes/1", name="after")
        copied = data_dir.read_connection(home / "copies/copy") | {"backend_url": api.url}
        (home / "copies/copy/connection.json").write_text(json.dumps(copied))
        assert run_bfal("export", "--data-dir", "copies/copy").stdout == expected
        assert "after" in run_bfal("export", "--data-dir", "data").stdout


def test_no_request_goes_to_the_stored_port_of_a_stopped_server(home):
    with serve_patterns(home) as api:
        port = api.backend.settings.port
    write_up_connection(home)
    with socket.create_server(("127.0.0.1", port)) as other_program:
        assert "Start " in run_bfal("status").stdout
        other_program.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_program.accept()


def test_a_read_only_data_directory_can_be_exported(home):
    with serve_mislabelled(home, {10: "kind 1"}) as api:
        expected = api.get("export").content
    write_up_connection(home)
    arguments = ("export", "--data-dir", "data")
    assert run_bfal_without_write_access(home / "data", *arguments) == expected


def test_a_temporary_copy_repeats_a_stored_split_and_refuses_a_new_one(home, monkeypatch):
    with serve_patterns(home) as api:
        expected = api.get("export?split=80/20").content
    write_up_connection(home)
    monkeypatch.setattr(data_dir, "find_network_file_system", lambda path: path.name == "data")
    export = ("export", "--data-dir", home / "data", "--split")
    assert run_bfal(*export, "80/20").stdout_bytes == expected
    for arguments in (["50/50"], ["80/20", "--ask"]):
        with pytest.raises(BfalError, match="read-only or not on a local disk"):
            run_bfal(*export, *arguments)


def test_a_stopped_project_gives_what_it_gave_while_running(home):
    with serve_patterns(home) as api:
        api.request_json("PATCH", "classes/1", name="cats")
        api.request_json("POST", "junk", images=[9])
        labels = api.get("export?paths=true").content
        answers = api.get("answers").content
        status = api.request_json("GET", "status")
    write_up_connection(home)
    assert run_bfal("export", "--paths").stdout_bytes == labels
    assert run_bfal("export", "--answers", "--data-dir", "/photos").stdout_bytes == answers
    stopped = json.loads(run_bfal("status", "--json").stdout)
    counts = ("images", "embedded", "answers", "classes", "named", "confirmed")
    assert [stopped[name] for name in counts] == [status[name] for name in counts]
    assert (stopped["state"], stopped["headline"]) == ("paused", "Stopped")
    assert "Start    bfal up /photos --model pixels --port" in run_bfal("status").stdout
    run_bfal("export", "--format", "folders", "-o", "set")
    assert len(list(home.glob("set/cats/*.png"))) == 12
    with pytest.raises(BfalError, match="needs bfal running"):
        run_bfal("export", "--to-label-studio")

    shutil.rmtree(home / "data/pools")
    with pytest.raises(BfalError, match=r"not ready.*answers are kept"):
        run_bfal("export")


def test_commands_on_a_stopped_project_wait_for_each_other_but_not_for_a_server(home):
    with serve_patterns(home) as api:
        labels = api.get("export").content
    write_up_connection(home)
    with discovery.open_project(home / "data", None, None):
        command = [*BFAL_COMMAND, "export", "--data-dir", "data"]
        second = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert b"Waiting for another bfal command" in second.stderr.readline()
    assert (second.communicate()[0], second.returncode) == (labels, 0)
    with (
        data_dir.lock_directory(home / "data", exclusive=True),
        pytest.raises(BfalError, match="is starting"),
    ):
        run_bfal("export")


def test_reading_a_stopped_project_leaves_its_token_alone(home, monkeypatch):
    with serve_patterns(home) as api:
        token = api.token
    write_up_connection(home)
    monkeypatch.setenv("BFAL_API_TOKEN", "that of a bfal on another machine")
    run_bfal("status")
    assert read_json_object(home / "data/secrets.json")["api_token"] == token


def test_a_url_needs_the_token(home, monkeypatch):
    with serve_patterns(home / "elsewhere") as api:
        with pytest.raises(BfalError, match="BFAL_API_TOKEN"):
            run_bfal("status", "--url", api.url)
        monkeypatch.setenv("BFAL_API_TOKEN", "wrong")
        with pytest.raises(BfalError, match="not this bfal's token"):
            run_bfal("status", "--url", api.url)
        monkeypatch.setenv("BFAL_API_TOKEN", api.token)
        assert api.token not in run_bfal("status", "--url", api.url).output


def test_an_output_file_is_written_atomically(home, monkeypatch):
    def iter_truncated_body(*_):
        yield b"half"
        raise RuntimeError

    with serve_patterns(home) as api:
        run_bfal("export", "-o", "out/labels.JSONL", "--source", "confirmed")
        expected = api.get("export?format=jsonl&source=confirmed").content
        with pytest.raises(BfalError, match="add --overwrite"):
            run_bfal("export", "-o", "out/labels.JSONL")
        with pytest.raises(BfalError, match="gives no format"):
            run_bfal("export", "-o", "out/labels.xlsx")
        monkeypatch.setitem(exports.TABLE_WRITERS, "jsonl", iter_truncated_body)
        with pytest.raises(BfalError, match="no complete response"):
            run_bfal("export", "-o", "out/labels.JSONL", "--overwrite")
    assert [path.read_bytes() for path in (home / "out").iterdir()] == [expected]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no unnamed files")
def test_a_file_has_no_name_while_it_is_being_downloaded(tmp_path):
    def iter_chunks():
        yield b"half"
        assert list(tmp_path.iterdir()) == []

    output.write_to_file(iter_chunks(), tmp_path / "labels.csv", overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["labels.csv"]


def test_the_confidence_filter_keeps_images_without_a_class_that_are_asked_for(home):
    with serve_patterns(home) as api:
        api.request_json("POST", "junk", images=[9])
        asked = api.get_table(min_confidence=0.5, source=["inferred", "none"])
        assert [row["task_id"] for row in asked if row["source"] == "none"] == ["9"]
        assert "none" not in {row["source"] for row in api.get_table(min_confidence=0.5)}


def test_export_writes_one_directory_per_class(home):
    with serve_patterns(home) as api:
        api.request_json("PATCH", "classes/1", name="../cats")
        api.request_json("POST", "junk", images=[4])
        run_bfal("export", "--format", "folders", "-o", "set", "--source", "confirmed")
        api.request_json("POST", "classes/1/images", images=[7])
        with pytest.raises(BfalError, match="not an empty directory"):
            run_bfal("export", "--format", "folders", "-o", "set")
    files = sorted(str(path.relative_to(home / "set")) for path in home.glob("set/*/*"))
    assert files == [
        "_cats/1.png",
        "class 2/2.png",
        "class 2/5.png",
        "class 3/3.png",
        "class 3/6.png",
    ]
    assert (home / "set/_cats/1.png").read_bytes() == (
        home / "files/photos/kind 0/1.png"
    ).read_bytes()


def test_status_loads_nothing_heavy(home):
    script = """
import sys
from ml_backend.cli.main import build_app
build_app()(["status", "--data-dir", "data"], standalone_mode=False)
assert not {"numpy", "requests", "fastapi"} & set(sys.modules)
"""
    with serve_patterns(home):
        assert b"Answers" in subprocess.check_output([sys.executable, "-c", script])


def test_the_restart_command_has_only_non_default_settings():
    def build_command(data_dir, port=9090, **settings):
        connection = {"backend_url": f"http://127.0.0.1:{port}", "host": "127.0.0.1"} | settings
        return build_restart_command(Path(data_dir), connection, Path("/usual"))

    up = {"folder": "/my photos", "studio_url": "http://127.0.0.1:8080", "document_root": "/r"}
    assert build_command("/usual/a", **up) == "bfal up '/my photos'"
    assert (
        build_command("/usual/demo", **up | {"folder": "/usual/demo/digits", "model": "pixels"})
        == "bfal up"
    )
    assert build_command(
        "/b", 9190, **up | {"studio_url": "http://127.0.0.1:8180", "host": "0.0.0.0"}
    ) == ("bfal up '/my photos' --host 0.0.0.0 --port 9190 --studio-port 8180 --data-dir /b")
    assert build_command("/usual/server", public_url="http://127.0.0.1:9090") == "bfal serve"
    assert (
        build_command("/usual/server", public_url="http://bfal.test")
        == "bfal serve --public-url http://bfal.test"
    )


def test_the_confidence_filter_leaves_out_a_suspect_import_until_it_is_checked(home):
    def get_confident_tasks():
        return {int(row["task_id"]) for row in api.get_table(min_confidence=0.5)}

    with serve_mislabelled(home, {10: "kind 1"}) as api:
        assert get_confident_tasks() == set(range(1, 61)) - {10}
        api.request_json("POST", f"classes/{api.get_class_id(10)}/images", images=[10])
        assert 10 in get_confident_tasks()

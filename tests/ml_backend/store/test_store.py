import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from ml_backend.errors import BfalError
from ml_backend.settings import Settings
from ml_backend.store import MetadataKey, Store, UnknownEditError, data_dir, log
from ml_backend.store.migrations import FORMAT

RENAME = {"kind": "rename", "class_id": 1, "name": "cat"}
JUNK = {"kind": "junk", "rows": ["c"]}


@pytest.fixture
def path(tmp_path):
    return data_dir.get_database_path(tmp_path / "data", 2)


@pytest.fixture
def store(path):
    with closing(Store(path)) as store:
        yield store


def get_entries(store):
    return [entry for _, entry in store.log.list_pending_entries()]


def test_the_log_keeps_the_learners_order_and_tells_it_what_was_withdrawn(store):
    first, second = (log.make_answer_entry("a", sample, True, 1) for sample in "bc")
    store.log.replace_entries("annotation", 1, [first, second])
    (one, _), (two, _) = store.log.list_pending_entries()
    completed = first | {"format": "pair"}
    store.log.save_changes(
        [log.LogChange(two, second), log.LogChange("model:1", JUNK), log.LogChange(one, completed)]
    )
    store.log.replace_entries("annotation", 1, [first])
    assert (store.log.list_pending_entries(), store.log.list_pending_withdrawals()) == ([], [two])
    store.log.save_changes([log.LogChange(two, None)])
    assert list(store.log.iter_applied_entries()) == [("model:1", JUNK), (one, completed)]


def test_an_undone_edit_stays_in_the_history(store):
    edit = store.edits.add("rename", "a to b", RENAME)
    for _ in range(2):
        store.edits.undo_edits([edit.id])
        assert (store.edits.list_changed_since(1), store.edits.get_revision()) == (
            [edit._replace(undone=True)],
            2,
        )
    assert get_entries(store) == []
    for unknown in (edit.id + 1, 2**70):
        with pytest.raises(UnknownEditError):
            store.edits.get(unknown)


def test_a_failed_transaction_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), store.transaction():
        store.edits.add("rename", "", RENAME)
        raise ZeroDivisionError
    assert (store.edits.list_latest(), get_entries(store)) == ([], [])


def test_a_newer_format_is_refused_untouched(store, path):
    store.close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    with pytest.raises(BfalError, match=f"has format {FORMAT + 1}"):
        Store(path)
    assert path.read_bytes() == before


def test_a_data_directory_takes_one_bfal_at_a_time(tmp_path):
    with data_dir.lock_directory(tmp_path), data_dir.lock_directory(tmp_path):
        second = data_dir.lock_directory(tmp_path, exclusive=True)
        with pytest.raises(BfalError, match="another bfal is using"):
            second.__enter__()
    with data_dir.lock_directory(tmp_path, exclusive=True):
        pass


def test_secrets_are_random_private_and_kept(tmp_path):
    first, again, other = (data_dir.load_secrets(Settings(tmp_path / name)) for name in "aab")
    assert first == again
    assert len({first.api_token, first.webhook_secret, other.api_token}) == 3
    assert (tmp_path / "a" / "secrets.json").stat().st_mode & 0o777 == 0o600


def test_metadata_has_its_default_until_it_is_set(store):
    key = MetadataKey("names", [])
    store.get_metadata(key).append("not stored")
    assert store.get_metadata(key) == []
    store.set_metadata(key, ["cat"])
    assert store.get_metadata(key) == ["cat"]


@pytest.mark.parametrize("file_system", ["nfs4", "cifs", "fuse.sshfs"])
def test_a_data_directory_on_a_network_file_system_is_refused(tmp_path, monkeypatch, file_system):
    mounts = {"/": "ext4", tmp_path / "share": file_system, tmp_path / "share/disk": "xfs"}
    partitions = [SimpleNamespace(mountpoint=str(at), fstype=kind) for at, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    (tmp_path / "link").symlink_to(tmp_path / "share")
    for name in ("share/data", "link/data"):
        with pytest.raises(BfalError, match=r"network file system .* on a local disk"):
            data_dir.create_directory(tmp_path / name)
    assert not (tmp_path / "share").exists()
    for name in ("share-not/data", "share/disk/data"):
        data_dir.create_directory(tmp_path / name)
        assert (tmp_path / name).is_dir()

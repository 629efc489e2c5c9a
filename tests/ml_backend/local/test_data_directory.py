from pathlib import Path

import pytest

from ml_backend.errors import BfalError
from ml_backend.local.data_directory import apply_stored_model, bind_data_dir, get_default_data_dir
from ml_backend.settings import Settings
from ml_backend.store.data_dir import get_database_path, publish_connection


def test_each_image_directory_has_its_own_data_directory():
    directories = [None, Path("/a/photos"), Path("/b/photos"), Path("/a/demo"), Path("/a/写真")]
    assert len({get_default_data_dir(directory) for directory in directories}) == len(directories)


def test_a_data_directory_keeps_its_owner_and_image_directory(tmp_path):
    owner = bind_data_dir(tmp_path, Path("/photos"))
    assert bind_data_dir(tmp_path, Path("/photos")) == owner
    assert owner.password not in repr(owner)
    for other in (None, Path("/other")):
        with pytest.raises(BfalError, match="was made for /photos"):
            bind_data_dir(tmp_path, other)


def test_data_directory_of_bfal_serve_is_refused(tmp_path):
    get_database_path(tmp_path, 2).parent.mkdir(parents=True)
    get_database_path(tmp_path, 2).touch()
    with pytest.raises(BfalError, match="bfal serve"):
        bind_data_dir(tmp_path, None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("pixels", 16)),
        ({"model": "pixels"}, ("pixels", 16)),
        ({"resolution": 32}, ("pixels", 32)),
        ({"model": "default"}, ("default", None)),
    ],
)
def test_a_restart_keeps_the_model_and_resolution_that_no_flag_changes(tmp_path, flags, expected):
    with publish_connection(tmp_path, {"model": "pixels", "resolution": 16}):
        settings = apply_stored_model(Settings(data_dir=tmp_path, **flags))
    assert (settings.model, settings.resolution) == expected


def test_a_model_directory_is_stored_as_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "encoder").mkdir()
    settings = apply_stored_model(Settings(data_dir=tmp_path, model="encoder"))
    assert settings.model == str(tmp_path.resolve() / "encoder")

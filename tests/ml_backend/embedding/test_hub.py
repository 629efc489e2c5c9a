import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from ml_backend.errors import BfalError
from tests.models import describe_tower, make_siglip_weights, run_fake_hub


@pytest.fixture
def hub(own_cache, monkeypatch):
    monkeypatch.setattr("ml_backend.embedding.hub.CHUNK_BYTES", 16_384)
    with run_fake_hub(monkeypatch) as hub:
        hub.tower = describe_tower(hub.file, "vision_model")
        hub.header_bytes = 8 + int.from_bytes(hub.file[:8], "little")
        yield hub


def is_the_image_tower(path):
    expected = {
        name: tensor for name, tensor in make_siglip_weights().items() if name.startswith("vision")
    }
    actual = load_file(path)
    return actual.keys() == expected.keys() and all(
        np.array_equal(actual[k], expected[k]) for k in actual
    )


def test_only_the_tower_is_fetched_and_only_once(hub):
    assert hub.tower.path is None
    assert list(hub.tower.iter_download())[-1] == hub.tower.size
    assert is_the_image_tower(hub.tower.download_weights())
    assert hub.sent_bytes == hub.header_bytes + hub.tower.size < len(hub.file)


def test_mirror_that_ignores_range_requests(hub):
    hub.status = 200
    assert is_the_image_tower(hub.tower.download_weights())


def test_mirror_that_requires_a_token(hub, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(BfalError, match=r"401.*HF_TOKEN"):
        hub.tower.download_weights()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert is_the_image_tower(hub.tower.download_weights())


def test_a_broken_download_resumes(hub):
    hub.max_bytes = 3 * 16_384
    with pytest.raises(BfalError, match="cannot download tiny/siglip"):
        hub.tower.download_weights()
    assert hub.tower.path is None
    hub.max_bytes = None
    assert is_the_image_tower(hub.tower.download_weights())
    assert hub.sent_bytes == 2 * hub.header_bytes + hub.tower.size


def test_a_damaged_download_is_not_kept(hub):
    good = hub.file
    hub.file = good[:-4] + b"oops"
    with pytest.raises(BfalError, match="damaged"):
        hub.tower.download_weights()
    hub.file = good
    assert is_the_image_tower(hub.tower.download_weights())


def test_concurrent_downloads_fetch_once(hub):
    first = hub.tower.iter_download()
    second = hub.tower.iter_download()
    next(first), next(second)
    list(first), list(second)
    assert hub.sent_bytes == hub.header_bytes + hub.tower.size


def test_errors_name_the_status_offline_mode_and_free_space(hub, monkeypatch):
    hub.status = 503
    with pytest.raises(BfalError, match="status 503"):
        hub.tower.download_weights()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(BfalError, match="HF_HUB_OFFLINE"):
        hub.tower.download_weights()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e6))
    with pytest.raises(BfalError, match=r"needs 500 MB in .*, which has 3 MB"):
        hub.tower.download_weights()

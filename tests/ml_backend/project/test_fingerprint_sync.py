"""A project of format 2 is upgraded, and then all its photos are saved again with a tag."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from ml_backend.pool import Pool
from ml_backend.project.fingerprint_sync import restore_fingerprints
from ml_backend.store import Store, data_dir
from tests.e2e.helpers import wait_until
from tests.images import add_png_text
from tests.ml_backend.pool.fake_studio import FakeStudio
from tests.ml_backend.pool.photos import InlineWorkers
from tests.offline import PAIR, SOURCE, serve_offline

ARCHIVE = Path(__file__).parents[1] / "store/format2/project.zip"
OPTIONS = {"model": "pixels", "resolution": 14}


def get_state(api):
    """Return each image's confirmed class, and its split."""
    wait_until("the features", lambda: api.project.pool.is_final)
    rows = api.get_table(split="60/20/20")
    return [(row["source"] == "confirmed" and row["class_id"], row["split"]) for row in rows]


@pytest.mark.parametrize("is_cache_lost", [False, True])
def test_tagged_photos_keep_their_answers(tmp_path, is_cache_lost):

    shutil.unpack_archive(ARCHIVE, tmp_path)
    data = tmp_path / "data"
    files = tmp_path / "files"
    with serve_offline(data, files, **OPTIONS) as api:
        pool = api.project.pool
        wait_until("the learner", lambda: len(api.project.get_snapshot().labels))
        expected = get_state(api)
        items = set(pool.get_digests().values())
        urls = [url for _, url, _ in pool.iter_images()]
        wait_until("the copy", lambda: items <= dict(api.project.store.iter_fingerprints()).keys())

    for path in files.glob("photos/*.png"):
        add_png_text(path)
    if is_cache_lost:
        shutil.rmtree(data / "pools")
        studio = FakeStudio()
        studio.add(*urls)
        pool = Pool(data / "pools" / str(SOURCE), studio, SOURCE, document_root=files, **OPTIONS)
        with closing(Store(data_dir.get_database_path(data, PAIR))) as store:
            restore_fingerprints(store, pool)
        list(pool.embed_all(InlineWorkers()))

    with serve_offline(data, files, **OPTIONS) as api:
        wait_until("the files", lambda: set(api.project.pool.get_digests().values()) == items)
        wait_until("the labels", lambda: get_state(api) == expected)
    assert sum(bool(class_id) for class_id, _ in expected) > 20

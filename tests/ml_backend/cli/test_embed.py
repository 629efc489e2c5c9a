"""`bfal embed` fills the cache that the project's server will read."""

import json

import pytest

from ml_backend.pool.options import build_pool
from ml_backend.project import connect
from ml_backend.settings import Options, Settings
from tests.commands import run_bfal
from tests.images import encode_numbered_image
from tests.ml_backend.pool.photos import InlineWorkers, Photos
from tests.regions import TEMPLATE, make_annotation, make_box


@pytest.mark.parametrize("options", [{}, {"regions": True}, {"model": "pixels", "resolution": 16}])
def test_embed_uses_the_servers_model_and_the_projects_options(tmp_path, monkeypatch, options):
    photos = Photos(tmp_path)
    photos.studio.template = TEMPLATE
    photos.studio.update_task(
        photos.add("1.png", encode_numbered_image(1)),
        annotations=[make_annotation(1, make_box("a", 0, 0, 50, 50))],
    )
    server = {"model": "pixels", "resolution": 14, "document_root": photos.root}
    connection = server | {"backend_url": "http://127.0.0.1:9090", "studio_url": photos.studio.url}
    (tmp_path / "connection.json").write_text(json.dumps(connection, default=str))
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "token")
    monkeypatch.setattr("ml_backend.studio.client.StudioClient", lambda *_: photos.studio)
    monkeypatch.setattr("ml_backend.embedding.workers.LocalWorkers", InlineWorkers)
    recorded = {2: options | {"source_project": 1}}
    monkeypatch.setattr(connect, "find_pair_project_options", lambda *_: recorded)

    run_bfal("embed", "--source-project", 1, "--data-dir", tmp_path)
    assert (
        build_pool(Settings(tmp_path, **server), photos.studio, 1, Options(**options)).row_count
        == 1
    )

"""Predictions for more tasks than SQLite takes variables in a query."""

import time
from contextlib import contextmanager

import numpy as np

from ml_backend.project import Backend
from ml_backend.settings import Options, Settings
from ml_backend.studio import projects
from ml_backend.studio.predictions import FAST_IMPORT_FLAG, SLOW_IMPORT_MESSAGE
from ml_backend.web.server import serve_in_thread
from tests.e2e.helpers import find_free_port, make_choice_result, wait_until
from tests.e2e.proxy import Proxy
from tests.e2e.team import COLOURS, SOURCE_TEMPLATE
from tests.offline import ApiClient
from tests.slow.servers import run_stock_studio

TIMEOUT_SECONDS = 3 * 3600


@contextmanager
def run_labelled_project(directory, task_count, **variables):
    """Run bfal on `task_count` tasks of four colours, 100 of them labelled, behind a proxy."""
    with (
        run_stock_studio("1.23.2", directory / "studio", **variables) as server,
        Proxy(server.url, timeout=90) as proxy,
    ):
        studio = server.client
        source = studio.create_project(title="Many", label_config=SOURCE_TEMPLATE)
        tasks = []
        while len(tasks) < task_count:
            names = range(len(tasks), min(len(tasks) + 10_000, task_count))
            tasks += studio.import_tasks(source, [{"image": f"data:,{n}"} for n in names])
        for number, task in enumerate(tasks[:100]):
            result = make_choice_result(COLOURS[number % 4], "colour", "photo")
            studio.post(f"/api/tasks/{task}/annotations/", json={"result": result})
        noise = np.random.default_rng(0).normal(0, 0.1, (task_count, 8))
        features = np.eye(8)[np.arange(task_count) % 4] + noise
        np.savez(directory / "features.npz", features=features, task_ids=tasks)
        options = Options(features=directory / "features.npz", budget=0, new_classes=False)
        settings = Settings(
            data_dir=directory / "data",
            studio_url=proxy.url,
            studio_token=server.owner.token,
            port=find_free_port(),
        )
        with Backend(settings) as backend, serve_in_thread(backend):
            pair = projects.ensure_pair_project(studio, source)
            project = backend.open_project(pair, source, options)
            wait_until(
                "the features", lambda: project.pool.row_count == task_count, TIMEOUT_SECONDS
            )
            wait_until(
                "the labels",
                lambda: (project.get_snapshot().labels >= 0).sum() == task_count,
                TIMEOUT_SECONDS,
            )
            yield ApiClient(backend, pair), studio, source, proxy


def write_predictions(api, **body):
    response = api.request_json("POST", "predictions", min_confidence=0.0, **body)
    while (progress := api.request_json("GET", "predictions"))["state"] == "running":
        time.sleep(1)
    assert progress["error"] is None
    return response["note"], progress["written"]


def count_stored_predictions(studio, source):
    return studio.get("/api/tasks/", params={"project": source, "page_size": 1})[
        "total_predictions"
    ]


def test_200_000_in_bulk(tmp_path):
    flag = {FAST_IMPORT_FLAG: "true"}
    with run_labelled_project(tmp_path, 200_000, **flag) as (api, studio, source, proxy):
        started = time.monotonic()
        assert write_predictions(api) == (None, 200_000)
        print(f"{time.monotonic() - started:.0f} s; the longest request took {proxy.longest:.1f} s")
        assert count_stored_predictions(studio, source) == 200_000
        assert proxy.longest < 30


def test_one_at_a_time_where_an_import_would_fail(tmp_path):
    with run_labelled_project(tmp_path, 35_000) as (api, studio, source, proxy):
        assert write_predictions(api, source=["confirmed"]) == (SLOW_IMPORT_MESSAGE, 100)
        assert count_stored_predictions(studio, source) == 100
        assert proxy.longest < 30

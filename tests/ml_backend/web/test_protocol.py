"""The routes that Label Studio calls, with a Label Studio that is down."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from ml_backend.errors import BfalError
from ml_backend.project import Backend, Project
from ml_backend.settings import Options, Settings
from ml_backend.studio.callbacks import SECRET_HEADER
from ml_backend.web import protocol
from ml_backend.web.server import create_app, serve_in_thread
from tests.e2e.helpers import find_free_port, wait_until
from tests.e2e.proxy import Proxy
from tests.ml_backend.project.payloads import make_annotation, make_saved_event, make_task
from tests.offline import ApiClient

READER_COUNT = 40  # the size of the web framework's thread pool
ROUTES = ("/setup", "/predict", "/webhook")
EVENT = make_saved_event(make_task(1), make_annotation(1)) | {"project": {"id": 2}}


@pytest.fixture
def backend(tmp_path):
    with Proxy("") as studio:
        studio.down = True
        settings = Settings(tmp_path, studio.url, "token", port=find_free_port(), model="pixels")
        with Backend(settings) as backend:
            backend.open_project(2, 1, Options())
            yield backend


@pytest.fixture
def client(backend):
    return TestClient(create_app(backend), headers={SECRET_HEADER: backend.settings.webhook_secret})


def test_only_health_is_open_and_the_api_token_is_no_secret(backend):
    anonymous = TestClient(create_app(backend))
    token = backend.settings.api_token
    assert anonymous.get("/health").json() == {"status": "UP"}
    attempts = [{}, {"auth": ("bfal", token)}, {"auth": ("bfal", "é")}]
    attempts += [{"headers": {"Authorization": value}} for value in (f"Bearer {token}", "Basic a")]
    for route in ROUTES:
        assert {anonymous.post(route, json=EVENT, **how).status_code for how in attempts} == {401}
    assert backend.get_project(2).get_status().answers == 0
    anonymous.post("/webhook", json=EVENT, auth=("anybody", backend.settings.webhook_secret))
    assert backend.get_project(2).get_status().answers == 1


@pytest.mark.parametrize("route", ROUTES)
def test_bad_bodies_are_refused(client, route, monkeypatch):
    for body in (b"", b"\xff", b"[]", b"{}", b'{"project": "x", "tasks": []}', b"[" * 10**5):
        assert client.post(route, content=body).status_code == 400
    monkeypatch.setattr(protocol, "MAX_BODY_BYTES", 10)
    monkeypatch.setattr(protocol, "MAX_PREDICT_BODY_BYTES", 10)
    assert client.post(route, json=EVENT).status_code == 413


def test_a_chunked_body_of_very_many_values_is_refused(client):
    chunks = iter([b"[", b"{}," * 1_500_000, b"{}]"])
    assert client.post("/webhook", content=chunks).status_code == 413


def test_blocked_reads_do_not_delay_the_webhook_or_setup(backend, monkeypatch):
    blocked_reads = []
    release = threading.Event()
    get_status = Project.get_status

    def get_status_when_released(*arguments):
        blocked_reads.append(threading.get_ident())
        release.wait()
        return get_status(*arguments)

    monkeypatch.setattr(Project, "get_status", get_status_when_released)
    with (
        serve_in_thread(backend),
        ApiClient(backend) as api,
        ThreadPoolExecutor(READER_COUNT) as readers,
    ):
        try:
            reads = [readers.submit(api.get, "status") for _ in range(READER_COUNT)]
            wait_until("all reads to block", lambda: len(blocked_reads) == READER_COUNT)
            headers = {SECRET_HEADER: backend.settings.webhook_secret}
            for route in ("/webhook", "/setup"):
                assert api.post(api.url + route, json=EVENT, headers=headers, timeout=60).ok
            assert api.project.count_answers() == 1
        finally:
            release.set()
        assert all(read.result().ok for read in reads)


def test_a_wrong_model_password_is_logged(backend, caplog):
    reply = TestClient(create_app(backend)).post("/setup", json={}, auth=("bfal", "hunter2"))
    assert reply.status_code == 401
    assert "wrong password" in caplog.text and "hunter2" not in caplog.text


def test_a_damaged_event_stores_nothing(client, backend):
    for damage in (
        {"task": None},
        {"annotation": {"id": 1}},
        {"annotation": make_annotation(2**70)},
    ):
        assert client.post("/webhook", json=EVENT | damage).status_code == 400
    assert client.post("/webhook", json=EVENT | {"project": {"id": 99}}).status_code == 200
    assert backend.get_project(2).store.pairs.get_task_ids() == set()


def test_pairs_get_no_prediction(client):
    reply = client.post("/predict", json={"project": "2.17", "tasks": [make_task(1), make_task(2)]})
    assert reply.json() == {"results": [{"result": []}, {"result": []}]}


def test_setup_cannot_move_answers_to_another_source_project(client, backend):
    client.post("/webhook", json=EVENT)
    reply = client.post("/setup", json={"project": "2.17", "extra_params": {"source_project": 5}})
    assert "are about source project 1" in reply.json()["detail"]
    assert backend.get_project(2).source_project == 1


def test_a_busy_port_gets_one_line(backend):
    with (
        serve_in_thread(backend),
        pytest.raises(BfalError, match="is in use: choose another with --port"),
    ):
        serve_in_thread(backend).__enter__()

"""Requests to a scripted Label Studio: retries, errors, imports and predictions."""

import json
from contextlib import contextmanager

import jwt
import pytest

from ml_backend.errors import BfalError
from ml_backend.studio import callbacks, session
from ml_backend.studio.client import StudioClient, StudioError
from ml_backend.studio.predictions import PredictionClient
from tests.e2e.proxy import Proxy


@pytest.mark.parametrize("url", ["", "localhost:8080", "ftp://studio", "http://", "http://[::1"])
def test_invalid_url_is_refused(url):
    with pytest.raises(BfalError, match="URL"):
        StudioClient(url, "token")


@pytest.mark.parametrize("token", ["", " ", "to\nken", "tök"])
def test_a_token_that_cannot_go_in_a_header_is_refused(token):
    with pytest.raises(BfalError, match="token"):
        StudioClient("http://localhost", token)


def test_token_whitespace_is_stripped():
    assert StudioClient("http://localhost", " abc\n").get_auth_headers() == {
        "Authorization": "Token abc"
    }


@contextmanager
def run_scripted_server(*responses):
    """Yield a client whose server returns each (status, JSON, *headers), and the request log."""
    with Proxy("") as server:
        script = (
            (status, headers, json.dumps(body).encode()) for status, body, *headers in responses
        )
        server.rule = lambda *_: next(script)
        yield StudioClient(server.url, "token"), server.seen


def test_an_import_is_repeated_after_a_429_and_waited_for_in_the_background(monkeypatch):
    monkeypatch.setattr(session, "INITIAL_RETRY_DELAY_SECONDS", 0.01)
    with run_scripted_server(
        (429, {}),
        (429, {}, ("Retry-After", "0")),
        (201, {"import": 7}),
        (200, {"status": "in_progress"}),
        (200, {"status": "completed", "task_ids": [4]}),
    ) as (studio, requests):
        assert studio.import_tasks(1, [{"image": "caf\udce9"}]) == [4]
    assert [method for method, *_ in requests] == ["POST"] * 3 + ["GET"] * 2
    assert requests[-1][1] == "/api/projects/1/imports/7/"


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([(429, {}, ("Retry-After", "3600"))], "limits requests"),
        ([(503, {"detail": "restarting"})], "restarting"),
        ([(201, {"import": 7}), (200, {"status": "failed", "error": "no room"})], "no room"),
    ],
)
def test_an_import_that_fails_says_why_and_is_not_repeated(responses, message):
    with (
        run_scripted_server(*responses) as (studio, requests),
        pytest.raises(StudioError, match=message),
    ):
        studio.import_tasks(1, [{}])
    assert len(requests) == len(responses)


def test_an_expired_personal_token_is_named():
    with pytest.raises(StudioError, match=r"refused the token.*expired"):
        token = jwt.encode({"exp": 1}, jwt.Key.load("k" * 32, "HS256"))
        StudioClient("http://localhost", token).get_auth_headers()


def test_deleting_no_tasks_does_not_delete_all():
    with run_scripted_server() as (studio, requests):
        studio.run_action(1, "delete_tasks", [])
    assert requests == []


def test_backend_registration_is_retried_after_a_setup_timeout():
    timeout = (400, {"validation_errors": "not a valid ML backend. Reason: Read timed out."})
    with run_scripted_server((200, []), timeout, (201, {"id": 1})) as (studio, requests):
        callbacks.ensure_ml_backend(studio, 2, "http://127.0.0.1:9090", "secret", {})
    assert [method for method, *_ in requests] == ["GET", "POST", "POST"]


def test_silently_dropped_predictions_raise():
    with run_scripted_server((200, {"total": 2}), (201, {"created": 1})) as (studio, _):
        stored = PredictionClient(studio, 1)
        with pytest.raises(BfalError, match="dropped 1 of 2"):
            stored.add_predictions([{"task": 1, "result": []}, {"task": 2, "result": []}])

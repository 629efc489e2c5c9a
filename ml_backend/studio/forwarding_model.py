"""A stateless model for label-studio-ml's server, which forwards requests to `bfal serve`.

`label-studio-ml init` copies this file into the user's own environment, so it imports nothing of
bfal and runs on older Python versions too. That server checks no credentials, so this model never
signs a caller's data with bfal's secret: requests are forwarded with the caller's credentials, and
an event only makes bfal poll Label Studio.
"""

import os
from typing import Any

import requests
from flask import has_request_context, request
from label_studio_ml.model import LabelStudioMLBase

TIMEOUT_SECONDS = 100


class BfalModel(LabelStudioMLBase):  # type: ignore[misc]
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # The server creates a model for each /setup, but does not pass it the extra parameters.
        if has_request_context() and request.path == "/setup":
            _forward_request()

    def predict(self, tasks: list[Any], **kwargs: Any) -> Any:
        """Return bfal's predictions for the tasks of the current request."""
        return _forward_request()["results"]

    def process_event(self, event: str, data: Any, job_id: str, additional_params: Any) -> Any:
        """Make bfal poll the event's project. Unlike `fit`, this is called for deletions too."""
        body = {"action": "LOOK", "project": {"id": data["project"]["id"]}}
        _post_to_bfal("/webhook", json=body, auth=("bfal", _get_variable("BFAL_WEBHOOK_SECRET")))
        return {}


def _forward_request() -> Any:
    headers = {"Authorization": request.headers.get("Authorization")}
    return _post_to_bfal(request.path, json=request.json, headers=headers)


def _post_to_bfal(path: str, **options: Any) -> Any:
    url = _get_variable("BFAL_URL").rstrip("/") + path
    response = requests.post(url, timeout=TIMEOUT_SECONDS, **options)
    if not response.ok:
        raise RuntimeError(f"POST {url} returned HTTP {response.status_code}: {response.text}")
    return response.json()


def _get_variable(name: str) -> str:
    if not os.environ.get(name):
        raise RuntimeError(f"set the environment variable {name} for label-studio-ml's server")
    return os.environ[name]

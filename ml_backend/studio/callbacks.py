"""Register bfal with Label Studio, which calls it through a webhook and as an ML backend."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.studio.client import StudioClient, StudioError, dump_model
from ml_backend.studio.projects import diff_fields

SECRET_HEADER = "X-Bfal-Secret"
BASIC_AUTH_USER = "bfal"
MODEL_TITLE = "bfal"
MAX_REGISTRATION_ATTEMPTS = 5
# TASKS_CREATED is omitted: bfal's own imports would call back while their request is still open.
WEBHOOK_ACTIONS = (
    "ANNOTATION_CREATED",
    "ANNOTATIONS_CREATED",
    "ANNOTATION_UPDATED",
    "ANNOTATIONS_DELETED",
    "TASKS_DELETED",
)
POLLING_ADVICE = (
    "Label Studio refuses backends on private addresses, so bfal polls for answers. For webhooks, "
    "start it with USE_DEFAULT_BANNED_SUBNETS=false and with USER_ADDITIONAL_BANNED_SUBNETS set "
    "to the private ranges without bfal's address, and connect again. ML_BLOCK_LOCAL_IP=false with "
    "SSRF_PROTECTION_ENABLED=false works too, but opens every private address to every user."
)


class BlockedAddressError(BfalError):
    """Label Studio's SSRF protection refuses the backend's address. Polling still works."""


def build_webhook_settings(backend_url: str, secret: str) -> Json:
    """Return the fields that bfal's webhook must have."""
    return {
        "url": f"{backend_url.rstrip('/')}/webhook",
        "headers": {SECRET_HEADER: secret},
        "actions": sorted(WEBHOOK_ACTIONS),
        "send_for_all_actions": False,
        "send_payload": True,
        "is_active": True,
    }


def find_webhook(studio: StudioClient, pair_project: int, url: str) -> Json | None:
    """Return the project's webhook to `url`, else one that has bfal's secret header, else None."""
    webhooks = studio.call_sdk(lambda sdk: sdk.webhooks.list(project=pair_project))
    matches = [webhook for webhook in webhooks if webhook.url == url]
    matches += [webhook for webhook in webhooks if SECRET_HEADER in (webhook.headers or {})]
    if not matches:
        return None
    return dump_model(matches[0]) | {"actions": sorted(matches[0].actions or [])}


def ensure_webhook(studio: StudioClient, pair_project: int, backend_url: str, secret: str) -> None:
    """Create the webhook, or update the existing one, such as Label Studio's for an ML backend."""
    expected = build_webhook_settings(backend_url, secret)
    url = expected["url"]
    webhook = find_webhook(studio, pair_project, url)
    if webhook is None:
        _register_url(
            studio, url, lambda sdk: sdk.webhooks.create(project=pair_project, **expected)
        )
    elif diff_fields(webhook, expected):
        # Send all fields, since a PATCH without `actions` empties them.
        _register_url(studio, url, lambda sdk: sdk.webhooks.update(webhook["id"], **expected))


def is_blocked(studio: StudioClient, url: str) -> bool:
    """Return whether Label Studio's SSRF protection refuses `url`, without creating anything."""
    try:
        # Label Studio validates the URL first, and then rejects the invalid action.
        _register_url(studio, url, lambda sdk: sdk.webhooks.create(url=url, actions=["none"]))
    except BfalError as error:
        return isinstance(error, BlockedAddressError)
    return False


def list_ml_backends(studio: StudioClient, project: int) -> list[Json]:
    """List the project's ML backends. Label Studio calls /health and /setup on each of them."""
    backends = studio.call_sdk(lambda sdk: sdk.ml.list(project=project))
    return [dump_model(backend) for backend in backends]


def find_ml_backend(studio: StudioClient, project: int, backend_url: str) -> Json | None:
    """Return the ML backend at `backend_url`, else the one titled MODEL_TITLE, else None."""
    backends = list_ml_backends(studio, project)
    url = backend_url.rstrip("/")
    matches = [backend for backend in backends if backend["url"].rstrip("/") == url]
    matches += [backend for backend in backends if backend["title"] == MODEL_TITLE]
    return matches[0] if matches else None


def ensure_ml_backend(
    studio: StudioClient, project: int, backend_url: str, secret: str, options: Mapping[str, Any]
) -> None:
    """Create or update bfal as the project's ML backend, with `options` as its extra params.

    bfal must be running. Call `ensure_webhook` first, or Label Studio adds one with no secret.
    """
    expected = {
        "project": project,
        "title": MODEL_TITLE,
        "url": backend_url.rstrip("/"),
        "auth_method": "BASIC_AUTH",
        "basic_auth_user": BASIC_AUTH_USER,
        # A string, which is what Label Studio's own form shows and edits.
        "extra_params": json.dumps(dict(options), sort_keys=True),
    }
    body = expected | {"basic_auth_pass": secret}
    backend = find_ml_backend(studio, project, backend_url)
    if backend is None:
        _register_url(studio, backend_url, lambda sdk: sdk.ml.create(**body))
    elif diff_fields(backend, expected | {"state": "CO"}):  # CO is "Connected"
        _register_url(studio, backend_url, lambda sdk: sdk.ml.update(backend["id"], **body))


def _register_url(studio: StudioClient, url: str, request: Callable[[Any], object]) -> None:
    """Make the SDK call `request`, which registers `url`, and explain a rejection of that URL."""
    for attempt in range(1, MAX_REGISTRATION_ATTEMPTS + 1):
        try:
            studio.call_sdk(request)
        except StudioError as error:
            if "reserved network address" in str(error):
                raise BlockedAddressError(POLLING_ADVICE) from None
            if "valid URL" in str(error):
                raise BfalError(
                    f"Label Studio refuses the address {url}: its host needs a dot and no "
                    "underscore, as in http://bfal.internal:9090"
                ) from None
            # Label Studio validates a backend with timeouts of 1 to 3 s, and then saves nothing.
            is_slow_backend = error.status == 400 and "Read timed out" in str(error)
            if not is_slow_backend or attempt == MAX_REGISTRATION_ATTEMPTS:
                raise
        else:
            return

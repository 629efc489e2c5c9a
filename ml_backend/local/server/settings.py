"""Label Studio Community's Django settings, with the changes that have no environment variable."""

import os
from importlib import import_module
from typing import Any


def _load_settings(module: str) -> dict[str, Any]:
    return {name: value for name, value in vars(import_module(module)).items() if name.isupper()}


# Django reads this module while Label Studio's own is still loading, so export the base first.
_base = _load_settings("core.settings.base")
# On import Label Studio pings Redis on localhost, although Community never uses it.
for _queue in _base["RQ_QUEUES"].values():
    _queue.clear()
    _queue["URL"] = f"unix://{os.devnull}"
globals().update(_base)

_settings = _load_settings("label_studio.core.settings.label_studio")
_settings["MIDDLEWARE"] = [
    "ml_backend.local.server.middleware.restrict_requests",
    "ml_backend.local.server.middleware.add_scripts",
    "ml_backend.local.server.middleware.cache_copies",
    *_settings["MIDDLEWARE"],
    # Last, because it needs the authenticated user.
    "ml_backend.local.server.middleware.add_routes",
]
_settings["CORS_ALLOW_ALL_ORIGINS"] = False
# Browsers share cookies between ports, and another Label Studio here must not log the user out.
_settings["SESSION_COOKIE_NAME"] = os.environ["BFAL_SESSION_COOKIE"]
# The request log would contain invite links.
_settings["LOGGING"]["loggers"]["django.server"] = {"handlers": [], "level": "CRITICAL"}

_database = _settings["DATABASES"]["default"]
_database["CONN_MAX_AGE"] = None
if _database["ENGINE"].endswith("sqlite3"):
    # bfal and annotators write concurrently. Writers then queue, instead of retrying after 1 s.
    _database["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 60,
    }
globals().update(_settings)

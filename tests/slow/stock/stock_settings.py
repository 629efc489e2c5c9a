"""Label Studio's stock settings, of any version, without its requests to other machines."""

import os
import sqlite3
from importlib import import_module


def _load_settings(module):
    return {name: value for name, value in vars(import_module(module)).items() if name.isupper()}


# Django reads this module while Label Studio's own is still loading, so the base comes first.
import_module("core.settings.base").LATEST_VERSION_CHECK = False
_base = _load_settings("core.settings.base")
for _queue in _base["RQ_QUEUES"].values():
    _queue.clear()
    _queue["URL"] = f"unix://{os.devnull}"
globals().update(_base)
globals().update(_load_settings("label_studio.core.settings.label_studio"))
globals()["MIDDLEWARE"].insert(0, "stock_settings.block_tips")


def block_tips(get_response):
    from django.conf import settings
    from django.http import JsonResponse

    # With another edition name, the same code imports tasks in the background. If this were set
    # earlier, Label Studio would try to import that edition's packages.
    settings.VERSION_EDITION = os.environ.get("EDITION", "Community")

    def handle_request(request):
        is_tip_request = "/heidi-tips" in request.path
        return JsonResponse({}, status=404) if is_tip_request else get_response(request)

    return handle_request


def _limit_variables(connection, **_):
    """Apply SQLite's default limit on query variables, which Debian's build raises."""
    if connection.vendor == "sqlite":
        connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32_766)


import_module("django.db.backends.signals").connection_created.connect(_limit_variables)

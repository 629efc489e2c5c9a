from unittest.mock import Mock

import pytest

from ml_backend.errors import BfalError
from ml_backend.project import connect
from ml_backend.settings import Settings
from ml_backend.studio.client import StudioError


def test_a_refused_setup_call_names_the_project(monkeypatch):
    refusal = StudioError("it doesn't look like a valid ML backend. Reason: 401 Client Error", 400)
    monkeypatch.setattr(connect.callbacks, "ensure_webhook", Mock())
    monkeypatch.setattr(connect.callbacks, "ensure_ml_backend", Mock(side_effect=refusal))
    with pytest.raises(BfalError, match="refused project 2"):
        connect.register_backend(Mock(), Settings(), 2, {})

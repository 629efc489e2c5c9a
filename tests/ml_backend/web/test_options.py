"""Changing the options `pages` and `target` of a running project."""

import pytest

from ml_backend.settings import parse_extra_params
from tests.offline import serve_patterns


def test_a_change_is_stored_and_keeps_the_other_options(tmp_path):
    with serve_patterns(tmp_path, budget=500) as api:
        assert api.request_json("GET", "options") == {"pages": "pairs", "target": None}
        api.request_json("PATCH", "options", pages="mixed")
        for _ in range(2):
            options = api.request_json("PATCH", "options", target=0.975)
            assert options == {"pages": "mixed", "target": 0.975}
        params = api.project.store.options.require_params()
        _, stored = parse_extra_params(api.backend.settings, params)
        assert (stored.pages, stored.target, stored.budget) == ("mixed", 0.975, 500)
        overview = api.get(api.pages).text
        assert 'value="mixed" checked' in overview
        assert 'value="97.5"' in overview
        assert api.request_json("PATCH", "options", target=None)["target"] is None


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [({"target": 95}, 422, "target"), ({"pages": "mixed"}, 409, "asks only pairs")],
)
def test_an_invalid_change_is_refused(tmp_path, body, status, cause):
    with serve_patterns(tmp_path, strategy="random") as api:
        reply = api.patch("options", json=body)
        assert reply.status_code == status
        assert cause in reply.json()["detail"]
        assert api.request_json("GET", "options") == {"pages": "pairs", "target": None}

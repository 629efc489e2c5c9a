"""A division, requested checks and changed options, with a real Label Studio."""

from ml_backend.studio.projects import read_recorded_options
from tests.e2e.conftest import local_studio  # noqa: F401
from tests.e2e.helpers import wait_until
from tests.e2e.team import Team, shorten_poll_intervals
from tests.offline import ApiClient


def test_a_division_checks_and_options_reach_label_studio(local_studio, tmp_path, monkeypatch):  # noqa: F811
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=40)
    team.connect()
    team.add_webhook()
    red, green = team.images[0::4], team.images[1::4]
    with team.serve_in_process() as backend:
        team.wait_for_task()
        api = ApiClient(backend, team.pair)
        class_id = api.get_class_id(red[0])
        api.request_json("POST", f"classes/{class_id}/images", images=red + green)
        edit = api.request_json("POST", f"classes/{class_id}/divide", parts=[green[:2]])
        [new_id] = edit["class_ids"]
        api.request_json("POST", f"classes/{new_id}/checks", count=3)

        def answer_until_checked():
            team.answer_pairs()
            return api.request_json("GET", "quality")[-1]["checks"] >= 3

        wait_until("the checks", answer_until_checked)
        assert set(map(api.get_class_id, green)) == {new_id}

        api.request_json("PATCH", "options", pages="mixed", target=0.9)
        wait_until("the template", lambda: team.project.shows_pages)
        wait_until(
            "the record",
            lambda: read_recorded_options(team.studio.get_project(team.pair)).get("target"),
        )
    with team.serve_in_process():
        team.wait_for_task()
        assert (team.project.options.pages, team.project.options.target) == ("mixed", 0.9)

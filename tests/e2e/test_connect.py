"""`bfal connect` and `bfal doctor`, on a Label Studio that takes webhooks and on a stock one."""

import json
import secrets
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import jwt
import pytest
from typer.testing import CliRunner

import label_config
from ml_backend.cli.main import build_app
from ml_backend.errors import BfalError
from ml_backend.local.studio import LocalStudio
from ml_backend.project import Backend
from ml_backend.studio import callbacks, projects
from ml_backend.studio.client import StudioClient
from ml_backend.web.server import serve_in_thread
from tests.e2e.helpers import (
    find_free_port,
    get_next_task,
    log_in,
    make_choice_result,
    wait_for_pair,
    wait_until,
)
from tests.e2e.proxy import Proxy
from tests.e2e.team import SOURCE_TEMPLATE, Team, shorten_poll_intervals


def run_bfal(team, command, *arguments):
    settings = team.settings
    environment = {
        "LABEL_STUDIO_URL": settings.studio_url,
        "LABEL_STUDIO_API_KEY": settings.studio_token,
        "BFAL_DATA_DIR": str(settings.data_dir),
        "BFAL_PORT": str(settings.port),
    }
    arguments = [command, "--source-project", team.source, *arguments]
    return CliRunner().invoke(
        build_app(), list(map(str, arguments)), env=environment, catch_exceptions=False
    )


def run_connect(team, *arguments):
    output = run_bfal(team, "connect", "--features", team.features, *arguments).output
    team.pair = projects.find_pair_project(team.studio, team.source)
    return output


def run_doctor(team):
    """Return the failures and warnings of `bfal doctor` by subject, and its exit status."""
    result = run_bfal(team, "doctor")
    lines = [line.split(": ", 1) for line in result.output.splitlines() if line[:2] != "ok"]
    return {subject.split()[-1]: text for subject, text in lines}, result.exit_code


@pytest.fixture(autouse=True)
def skip_waiting_for_server(monkeypatch):
    monkeypatch.setattr("ml_backend.project.connect.SERVER_START_TIMEOUT_SECONDS", 0)


@pytest.fixture
def team(local_studio, proxy, tmp_path):
    team = Team(local_studio, tmp_path, images=20, studio_url=proxy.url)
    # Without discovery, which would open the projects of other tests.
    with Backend(team.settings) as team.backend, serve_in_thread(team.backend):
        yield team


def test_reconnecting_changes_only_the_given_options(team, proxy):
    assert "poll" not in run_connect(team, "--instruction", 'By "colour"\n', "--budget", 50)
    assert team.wait_for_task()["data"]["instruction"] == 'By "colour"\n'
    assert callbacks.list_ml_backends(team.studio, team.pair)[0]["state"] == "CO"

    proxy.seen.clear()
    run_connect(team)
    writes = [(method, path) for method, path, *_ in proxy.seen if method != "GET"]
    assert [write for write in writes if "/import" not in write[1]] == []

    run_connect(team, "--budget", 60, "--picker")
    options = team.project.options
    assert (options.instruction, options.budget) == ('By "colour"\n', 60)
    assert "picked_class" in team.studio.get_project(team.pair)["label_config"]

    team.studio.update_project(team.pair, description="In our own words.")
    assert "project" not in run_doctor(team)[0]
    pair = team.pair
    run_connect(team, "--unset", "budget")
    assert team.pair == pair
    options = team.project.options
    assert (options.instruction, options.budget) == ('By "colour"\n', None)


def test_picker_can_be_removed_after_use(team, local_studio, page):
    run_connect(team, "--picker")
    picked = {"from_name": "picked_class", "to_name": "query", "type": "taxonomy"}
    result = [*make_choice_result("no"), picked | {"value": {"taxonomy": [["red"]]}}]
    team.studio.post(
        f"/api/tasks/{team.wait_for_task()['id']}/annotations/", json={"result": result}
    )
    run_connect(team, "--no-picker")
    owner = local_studio.owner
    log_in(
        page, projects.make_labeling_url(local_studio.url, team.pair), owner.email, owner.password
    )
    wait_for_pair(page)
    assert page.locator(".lsf-taxonomy:visible, [name=typed_class]:visible").count() == 0
    page.keyboard.press("y")
    wait_until("the answer", lambda: "yes" in [a[2] for a in team.get_studio_answers().values()])


def test_invalid_option_is_named_and_changes_nothing(team, tmp_path):
    with pytest.raises(BfalError, match="queue_depth must be from 1"):
        run_connect(team, "--queue-depth", 0)
    with pytest.raises(BfalError, match="has no project 999999"):
        run_connect(team, "--source-project", 999999)
    assert projects.find_pair_project(team.studio, team.source) is None
    run_connect(team)
    before = projects.find_pair_projects(team.studio)[team.pair]
    (labels := tmp_path / "labels.csv").write_text("image,label\nelsewhere.jpg,cat\n")
    for flag, value, message in [
        ("--source-project", team.pair, "is a pair project"),
        ("--image-field", "photo", "no image in 'photo'. Their fields are image"),
        ("--label-tag", "color", "one of colour, none"),
        ("--labels", labels, "labels nothing"),
        ("--features", labels, "cannot read"),
        ("--unset", "budgt", "try budget"),
    ]:
        with pytest.raises(BfalError, match=message):
            run_connect(team, flag, value)
    assert projects.find_pair_projects(team.studio)[team.pair] == before


def test_template_with_two_choices_tags_requires_label_tag(team):
    quality = '<Choices name="quality" toName="photo"><Choice value="sharp"/></Choices></View>'
    template = SOURCE_TEMPLATE.replace("</View>", quality)
    team.studio.update_project(team.source, label_config=template)
    with pytest.raises(BfalError, match="set label_tag to one of colour, quality, none"):
        run_connect(team)
    assert projects.find_pair_project(team.studio, team.source) is None
    run_connect(team, "--label-tag", "colour")
    assert team.project.options.label_tag == "colour"


def test_connect_waits_for_a_server_that_is_starting(local_studio, tmp_path, monkeypatch):
    team = Team(local_studio, tmp_path, images=8)
    monkeypatch.setattr("ml_backend.project.connect.SERVER_START_TIMEOUT_SECONDS", 120)
    with ExitStack() as stack:
        team.backend = stack.enter_context(Backend(team.settings))
        # The server starts only once `bfal connect` has failed to reach it.
        clock = SimpleNamespace(
            monotonic=time.monotonic,
            sleep=lambda _: stack.enter_context(serve_in_thread(team.backend)),
        )
        monkeypatch.setattr("ml_backend.project.connect.time", clock)
        assert "cannot reach bfal" not in run_connect(team)
        assert callbacks.list_ml_backends(team.studio, team.pair)[0]["state"] == "CO"


def test_deleted_source_project_empties_the_queue_and_keeps_the_labels(team):
    run_connect(team)
    team.answer_pairs(2)
    team.assert_answers_equal(2)
    team.studio.delete(f"/api/projects/{team.source}/")
    team.project.refresh_source()
    wait_until("the pause", lambda: team.project.get_status().state == "paused")
    wait_until("an empty queue", lambda: get_next_task(team.studio, team.pair) is None)
    status = team.project.get_status()
    assert "no longer has the source project" in status.next_step
    assert (status.answers, status.images) == (2, 20)


def test_only_a_pair_project_is_ever_changed(team):
    studio = team.studio
    other = studio.create_project(title="Other", label_config=SOURCE_TEMPLATE)
    pair = studio.create_project(title="Pairs", label_config=label_config.load_template())
    # A description that was copied along with bfal's line in it.
    studio.update_project(team.source, description=f'bfal: {{"source_project": {other}}}')
    before = [studio.get_project(project) for project in (team.source, other, pair)]
    for target, source, message in [
        (team.source, team.source, "its own source"),
        (team.source, other, "not a pair project"),
        (other, team.source, "not a pair project"),
        (pair, 999999, "has no project 999999"),
    ]:
        with pytest.raises(BfalError, match=message):
            projects.repair_pair_project(studio, target, source)
    assert [studio.get_project(project) for project in (team.source, other, pair)] == before
    studio.update_project(team.source, description="")


def test_doctor_reports_each_fault_with_a_working_fix(team):
    assert "bfal connect --source-project" in run_doctor(team)[0]["project"]
    run_connect(team)
    team.wait_for_task()
    assert run_doctor(team) == ({}, 0)

    [hook] = team.studio.get("/api/webhooks/", params={"project": team.pair})
    team.studio.patch(f"/api/webhooks/{hook['id']}/", json={"is_active": False})
    [model] = callbacks.list_ml_backends(team.studio, team.pair)
    team.studio.delete(f"/api/ml/{model['id']}")
    template = team.studio.get_project(team.pair)["label_config"]
    broken_fields = {
        "label_config": template.replace('"unsure"', '"maybe"'),
        "maximum_annotations": 2,
    }
    team.studio.patch(f"/api/projects/{team.pair}/", json=broken_fields)
    team.studio.patch(f"/api/tasks/{team.images[0]}/", json={"data": {"image": "data:,text"}})

    failures, status = run_doctor(team)
    assert status == 1
    assert failures.keys() - {"labeling"} == {"template", "settings", "webhook", "model", "images"}
    assert "maximum_annotations should be 1" in failures["settings"]
    assert f"task {team.images[0]}" in failures["images"]
    assert "--no-picker" in failures["template"]
    run_connect(team, "--no-picker")
    assert run_doctor(team)[0].keys() - {"labeling"} == {"images"}

    team.settings = replace(team.settings, port=find_free_port())
    failures, status = run_doctor(team)
    assert "start `bfal serve`" in failures["bfal"]
    assert "cannot reach bfal" in run_connect(team)
    team.settings = replace(team.settings, studio_token="wrong")
    assert "refused the token" in run_doctor(team)[0]["token"]


def test_a_stock_server_under_a_sub_path_with_a_personal_token(local_studio, tmp_path, monkeypatch):
    shorten_poll_intervals(monkeypatch)
    port = find_free_port()
    key = secrets.token_hex()
    with Proxy(f"http://127.0.0.1:{port}", "/tools/studio") as reverse_proxy:
        stock_variables = {
            "USE_DEFAULT_BANNED_SUBNETS": "true",
            "USER_ADDITIONAL_BANNED_SUBNETS": "",
        }
        stock_variables |= {"HOST": reverse_proxy.url, "SECRET_KEY": key}
        server = LocalStudio(
            tmp_path / "studio", local_studio.owner, port, environment=stock_variables
        )
        with server:
            server.wait_until_ready()
            token = server.client.post("/api/token/")["token"]
            server.client.post("/api/jwt/settings", json={"legacy_api_tokens_enabled": False})
            server.client = StudioClient(reverse_proxy.url + "/", token)
            team = Team(server, tmp_path, images=20, studio_url=reverse_proxy.url)
            team.settings = replace(team.settings, studio_token=token)

            [advice] = [line for line in run_connect(team).splitlines() if "poll" in line]
            assert "USE_DEFAULT_BANNED_SUBNETS=false" in advice
            assert "SSRF_PROTECTION_ENABLED=false works too, but opens" in advice
            with team.serve_in_process() as backend:
                team.answer_pairs(3)
                invalidate_access_token(backend.studio, key)
                team.answer_pairs(3)
                team.assert_answers_equal(6)
                wait_until("pairs", lambda: team.project.get_status().waiting)
                failures, status = run_doctor(team)
            assert (failures["webhook"], status) == (advice, 0)
            assert team.studio.get("/api/webhooks/", params={"project": team.pair}) == []
    assert all(token not in json.dumps(headers) for _, _, headers, _ in reverse_proxy.seen)


def invalidate_access_token(studio, key):
    """Replace the client's access token with one that the server rejects."""
    valid_key, invalid_key = (jwt.Key.load(secret, "HS256") for secret in (key, key[::-1]))
    claims = jwt.decode(studio.get_auth_headers()["Authorization"].split()[1], valid_key, ["HS256"])
    # The SDK checks only the expiry time, so it keeps using a token with another signature.
    tokens = studio._get_sdk()._client_wrapper._tokens_client
    tokens._set_access_token(jwt.encode(claims, invalid_key))

import pytest

from ml_backend.studio import client
from ml_backend.studio.client import ANNOTATION_FIELDS, StudioClient, StudioError
from tests.e2e.helpers import find_free_port, make_choice_result
from tests.e2e.proxy import DROP_REPLY, Proxy

CONFIG = """<View><Text name="query" value="$text"/>
<Choices name="same" toName="query"><Choice value="yes"/></Choices></View>"""


@pytest.fixture
def project(studio):
    return studio.post("/api/projects/", json={"title": "Texts", "label_config": CONFIG})["id"]


def add_tasks(studio, project, count):
    return studio.import_tasks(project, [{"text": str(number)} for number in range(count)])


def get_ids(tasks):
    return [task["id"] for task in tasks]


def test_paging_misses_no_task_when_one_is_deleted_meanwhile(studio, project):
    ids = add_tasks(studio, project, 7)
    tasks = studio.iter_tasks(project, page_size=3)
    listed = [next(tasks)]
    studio.delete(f"/api/tasks/{ids[0]}/")
    listed += tasks
    assert get_ids(listed) == ids
    assert [task["data"]["text"] for task in listed] == list("0123456")
    assert studio.count_tasks(project) == 6


def test_filters(studio, project, monkeypatch):
    monkeypatch.setattr(client, "IDS_PER_REQUEST", 2)
    assert list(studio.iter_tasks(project)) == []
    ids = add_tasks(studio, project, 6)
    studio.post(f"/api/tasks/{ids[2]}/annotations/", json={"result": make_choice_result("yes")})

    [answered] = studio.iter_tasks(project, include=ANNOTATION_FIELDS, annotated=True)
    assert answered["annotations"][0]["result"] == make_choice_result("yes")
    assert get_ids(studio.iter_tasks(project, updated_since=answered["updated_at"])) == [ids[2]]
    assert get_ids(studio.iter_tasks(project, after_id=ids[3])) == ids[4:]
    assert get_ids(studio.iter_tasks(project, ids=ids[4::-2])) == ids[::2]
    assert get_ids(studio.iter_tasks(project, ids=[])) == []


def test_updated_since_accepts_a_whole_second(studio, project):
    ids = add_tasks(studio, project, 2)
    for timestamp in ("2020-01-01T00:00:00Z", "2020-01-01T02:00:00+02:00"):
        assert get_ids(studio.iter_tasks(project, updated_since=timestamp)) == ids


def test_project_fields_equal_the_json_response(studio, project):
    expected = studio.get(f"/api/projects/{project}/")
    actual = studio.get_project(project)
    for field in ("created_at", "label_config", "parsed_label_config", "skip_queue", "title"):
        assert actual[field] == expected[field]


def test_a_post_whose_reply_is_lost_is_not_repeated(studio, local_studio, proxy, project):
    proxy.rule = lambda *_: DROP_REPLY
    with pytest.raises(StudioError, match="no reply") as error_info:
        add_tasks(StudioClient(proxy.url, local_studio.owner.token), project, 1)
    assert error_info.value.status is None
    assert studio.count_tasks(project) == 1


def test_a_wrong_token_or_address_is_named_and_the_token_is_not(local_studio):
    with pytest.raises(StudioError, match="refused the token") as error_info:
        StudioClient(local_studio.url, "wrongsecret").get("/api/projects/")
    assert "wrongsecret" not in str(error_info.value)
    with pytest.raises(StudioError, match="no reply"):
        StudioClient(f"http://127.0.0.1:{find_free_port()}", "token").get("/api/projects/")
    with (
        Proxy(local_studio.url, "/studio") as proxy,
        pytest.raises(StudioError, match="is that Label Studio's URL"),
    ):
        StudioClient(proxy.url.removesuffix("/studio"), "token").get("/api/projects/")


def test_listing_does_not_run_the_teams_model(studio, project):
    with Proxy("") as model:
        model.rule = lambda *_: (200, [], b'{"model_version": "1", "results": []}')
        studio.post("/api/ml/", json={"project": project, "url": model.url, "title": "Theirs"})
        studio.update_project(project, evaluate_predictions_automatically=True)
        add_tasks(studio, project, 2)
        assert len(list(studio.iter_tasks(project))) == studio.get_last_change(project)[0] == 2
        assert "/predict" not in [path for _, path, *_ in model.seen]
        studio.get("/api/tasks/", params={"project": project})
        assert "/predict" in [path for _, path, *_ in model.seen]

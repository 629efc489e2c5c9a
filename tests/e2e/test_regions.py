"""From a team's detection project to labeled boxes, in the editor and in every export."""

import io
import json
import zipfile
from dataclasses import replace

import pytest
from label_studio_sdk.converter.imports.coco import convert_coco_to_ls
from label_studio_sdk.converter.imports.yolo import convert_yolo_to_ls

from ml_backend.errors import BfalError
from ml_backend.project.connect import prepare_pair_project
from ml_backend.settings import Options
from tests.e2e.helpers import log_in, submit_answer, wait_until
from tests.e2e.team import Team, shorten_poll_intervals
from tests.offline import ApiClient, make_pattern_image
from tests.regions import TEMPLATE, get_editor_labels, iter_shelf_photos, make_box

CLASS_NAMES = ["Cat", "Dog", "Emu"]
# What Label Studio stores for each label of the template.
STORED_LABELS = {"Cat": "c1", "Dog": "Dog", "Emu": "Emu"}


@pytest.fixture
def team(local_studio, tmp_path, monkeypatch):
    """A team whose source project has the region template, and no tasks."""
    shorten_poll_intervals(monkeypatch)
    # An export waits for a moved box to be embedded, which must not depend on the machine's speed.
    monkeypatch.setattr("ml_backend.export.labels.PENDING_TIMEOUT_SECONDS", 120)
    team = Team(local_studio, tmp_path, images=1)
    team.settings = replace(team.settings, model="pixels")
    team.source = team.studio.create_project(title="Shelves", label_config=TEMPLATE)
    return team


def upload_shelves(team, class_count, rows):
    """Upload two photos of four columns, and yield each task's id and its [(box, class name)]."""
    products = [
        (CLASS_NAMES[n % class_count], make_pattern_image(n % class_count, n).resize((64, 64), 0))
        for n in range(8 * rows)
    ]
    for number, (photo, boxes) in enumerate(iter_shelf_photos(products, columns=4, rows=rows)):
        upload = {"file": (f"shelf{number}.jpg", photo)}
        team.studio.post(f"/api/projects/{team.source}/import", files=upload)
        yield max(task["id"] for task in team.studio.iter_tasks(team.source)), boxes


def connect_project(team, **options):
    source = (team.studio, team.settings, team.source)
    team.pair, _ = prepare_pair_project(*source, Options(**options), {"regions"}, None)


def write_back(api):
    """Write the predictions, and return the final progress."""
    api.request_json("POST", "predictions", extend_template=True)
    wait_until("the end", lambda: api.request_json("GET", "predictions")["state"] != "running")
    return api.request_json("GET", "predictions")


def open_bfal_prediction(page, team, task):
    """Select bfal's prediction for `task` in the editor, and return its tab."""
    page.goto(f"{team.studio.url}/projects/{team.source}/data?task={task}")
    tab = page.locator(".lsf-annotation-button", has_text="bfal").first
    tab.click()
    return tab


def read_converted_boxes(path):
    """Return [(label, x, y, width, height)] from the output of Label Studio's own converters."""
    tasks = json.loads(path.read_text())
    values = [r["value"] for task in tasks for r in task["annotations"][0]["result"]]
    # Each box also comes as a polygon, from its COCO `segmentation`.
    values = [value for value in values if "rectanglelabels" in value]
    fields = ("x", "y", "width", "height")
    return sorted((v["rectanglelabels"][0], *(round(v[f], 1) for f in fields)) for v in values)


def test_boxes_are_sorted_written_back_and_exported(team, local_studio, page, tmp_path, capsys):
    studio = team.studio
    # Both are keyed by (task id, region id). One box is labeled, and the others say "Object".
    truth = {}
    positions = {}
    unused_labels = {"Cat": "c1"}
    for task, boxes in upload_shelves(team, class_count=3, rows=3):
        result = []
        for index, (box, class_name) in enumerate(boxes):
            result.append(make_box(f"r{index}", *box, unused_labels.pop(class_name, "Object")))
            truth[task, f"r{index}"] = class_name
            positions[task, f"r{index}"] = box
        studio.post(f"/api/tasks/{task}/annotations/", json={"result": result})
    connect_project(team)
    assert "--regions" in capsys.readouterr().err
    connect_project(team, regions=True)
    annotated = list(studio.iter_tasks(team.source, include=("annotations", "result")))

    with team.serve_in_process() as backend:
        wait_until("the label", lambda: any(info.name == "Cat" for info in team.project.classes))
        api = ApiClient(backend, team.pair)
        for _ in range(4):
            pair = team.wait_for_task()
            data = pair["data"]
            query, sample = (
                truth[data[f"{s}_task"], data[f"{s}_region"]] for s in ("query", "sample")
            )
            submit_answer(studio, pair["id"], "yes" if query == sample else "no")
        wait_until("the answers", lambda: api.request_json("GET", "status")["answers"] == 4)
        assert api.get_table("answers")[-1]["query_region"] == data["query_region"]
        assert api.request_json("GET", "status")["images"] == 24
        for summary in api.request_json("GET", "classes"):
            first = api.request_json("GET", f"classes/{summary['id']}/images")[0]
            name = truth[first["task_id"], first["region_id"]]
            api.request_json("PATCH", f"classes/{summary['id']}", name=name)
            assert api.get(f"images/{first['image_id']}/thumbnail?large=true").ok
        rows = api.get_table()
        assert {(int(r["task_id"]), r["region_id"]): r["class_name"] for r in rows} == truth

        api.request_json("POST", "audit", size=3)

        def list_audit_pairs():
            return [t["data"] for t in studio.iter_tasks(team.pair) if t["data"]["kind"] == "audit"]

        # The audit's pairs are sent as the queue gets room for them.
        answers = 4
        while not list_audit_pairs():
            submit_answer(studio, team.wait_for_task()["id"], "unsure")
            answers += 1
        data = list_audit_pairs()[0]
        assert (data["query_task"], data["query_region"]) in truth
        # An answer between the two writes would change the confidence.
        wait_until("the answers", lambda: api.request_json("GET", "status")["answers"] == answers)

        for written in (2, 0):
            progress = write_back(api)
            assert (progress["written"], progress["left_out"], progress["error"]) == (
                written,
                0,
                None,
            )
        coco, yolo = (api.get("export", params={"format": f}).content for f in ("coco", "yolo"))
        tasks = api.request_json("GET", "export?format=label-studio")
        template = api.get("export/template").text
        with pytest.raises(BfalError, match="answers are about regions"):
            connect_project(team, regions=False)
    assert list(studio.iter_tasks(team.source, include=("annotations", "result"))) == annotated

    expected = sorted((truth[key], *(round(n, 1) for n in box)) for key, box in positions.items())
    converted = tmp_path / "converted.json"
    (tmp_path / "coco.json").write_bytes(coco)
    convert_coco_to_ls(str(tmp_path / "coco.json"), str(converted))
    assert read_converted_boxes(converted) == expected
    zipfile.ZipFile(io.BytesIO(yolo)).extractall(tmp_path / "yolo")
    convert_yolo_to_ls(str(tmp_path / "yolo"), str(converted), image_dims=(1040, 780))
    assert read_converted_boxes(converted) == expected
    copy = studio.create_project(title="Sorted", label_config=template)
    assert studio.post(f"/api/projects/{copy}/import", json=tasks)["task_count"] == 2

    last_task = annotated[-1]["id"]
    log_in(page, studio.url, local_studio.owner.email, local_studio.owner.password)
    open_bfal_prediction(page, team, last_task)
    wait_until("the prediction", lambda: "Object" not in str(get_editor_labels(page)))
    editor_regions = get_editor_labels(page)
    for (task, region), box in positions.items():
        if task == last_task:
            assert editor_regions[region] == pytest.approx(
                [STORED_LABELS[truth[task, region]], *box]
            )


def correct_prediction(page, team, task):
    """Duplicate bfal's prediction, delete r0, move r1 down, relabel r2, and submit.

    Returns the submitted regions, as `get_editor_labels` does.
    """
    open_bfal_prediction(page, team, task).locator(".lsf-annotation-button__trigger").click()
    page.get_by_text("Duplicate Annotation").click()
    page.wait_for_function("() => Htx.annotationStore.selected.parent_prediction")
    regions = get_editor_labels(page)
    photo = page.locator(".konvajs-content").bounding_box()

    def get_center(region_id, offset_y=0):
        _, x, y, width, height = regions[region_id]
        return (
            photo["x"] + photo["width"] * (x + width / 2) / 100,
            photo["y"] + photo["height"] * (y + height / 2 + offset_y) / 100,
        )

    def select_region(region_id):
        page.mouse.click(*get_center(region_id))
        selected = "Htx.annotationStore.selected.selectedRegions[0]?.cleanId"
        page.wait_for_function(f"() => {selected} === '{region_id}'")

    select_region("r0")
    page.keyboard.press("Backspace")
    wait_until("the deletion", lambda: "r0" not in get_editor_labels(page))
    page.mouse.move(*get_center("r1"))
    page.mouse.down()
    page.mouse.move(*get_center("r1", offset_y=50), steps=5)
    page.mouse.up()
    wait_until("the move", lambda: get_editor_labels(page)["r1"][2] > 40)
    select_region("r2")
    other_label = "Cat" if regions["r2"][0] == "Dog" else "Dog"
    page.locator(".lsf-label", has_text=other_label).first.click()
    wait_until("the new label", lambda: get_editor_labels(page)["r2"][0] != regions["r2"][0])
    corrected = get_editor_labels(page)
    with page.expect_response(lambda response: "/annotations" in response.url and response.ok):
        page.get_by_role("button", name="Submit").first.click()
    return corrected


def export_regions(api, task):
    """Return a task's regions in the COCO export, in the form of `get_editor_labels`."""
    coco = api.get("export", params={"format": "coco"}).json()
    images = {image["id"]: image for image in coco["images"]}
    assert task in images, api.get_table()
    image = images[task]
    sides = [image["width"], image["height"]] * 2
    labels = {category["id"]: STORED_LABELS[category["name"]] for category in coco["categories"]}
    return {
        entry["region_id"]: [
            labels[entry["category_id"]],
            *(100 * pixels / side for pixels, side in zip(entry["bbox"], sides, strict=True)),
        ]
        for entry in coco["annotations"]
        if entry["image_id"] == task
    }


def test_corrections_to_a_written_back_prediction_reach_the_export(team, local_studio, page):
    (drawn_task, drawn), (detected_task, detected) = upload_shelves(team, class_count=2, rows=2)
    # Only the top row has boxes, so that one can be moved onto the bottom row.
    result = [
        make_box(f"r{i}", *box, STORED_LABELS[name]) for i, (box, name) in enumerate(drawn[:4])
    ]
    team.studio.post(f"/api/tasks/{drawn_task}/annotations/", json={"result": result})
    result = [make_box(f"r{i}", *box, "Object") for i, (box, _) in enumerate(detected[:4])]
    prediction = {"task": detected_task, "result": result, "model_version": "detector"}
    team.studio.post("/api/predictions/", json=prediction)
    connect_project(team, regions=True)
    log_in(page, team.studio.url, local_studio.owner.email, local_studio.owner.password)

    with team.serve_in_process() as backend:
        wait_until("the labels", lambda: len(team.project.classes) == 2)
        api = ApiClient(backend, team.pair)
        wait_until("the classes", lambda: sum(bool(r["class_name"]) for r in api.get_table()) == 8)
        assert write_back(api)["written"] == 2
        expected = {}
        for task in (drawn_task, detected_task):
            corrected = correct_prediction(page, team, task)
            assert corrected.keys() == {"r1", "r2", "r3"}
            expected[task] = {
                id: pytest.approx(region, abs=0.1) for id, region in corrected.items()
            }
            assert export_regions(api, task) == expected[task]
        assert write_back(api)["written"] == 2
        assert {task: export_regions(api, task) for task in expected} == expected

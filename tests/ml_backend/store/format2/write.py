"""Write a project of generated images in format 2, with the reports of the bfal that wrote it.

Run it in a checkout of dbc57b5, whose modules it imports:

    cd CHECKOUT && PYTHONPATH=. python PATH/TO/write.py OUTPUT.zip

A simulated annotator answers pairs, lineups and sheets correctly in a real `bfal up`. Each kind of
edit is made through the API, an audit is partly answered, and a split is exported. The archive has
`data/` without secrets and Label Studio, `files/` (the document root), `backup.zip`, `report.json`
and `tasks.json` (the pair project's tasks with their annotations).
"""

import csv
import io
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.e2e.running_up import Up

from ml_backend.store.backup import write_backup
from tests.e2e.helpers import next_task, wait_for
from tests.e2e.pages import result, true_choices
from tests.offline import pattern

CLASS_COUNT = 6
IMAGE_COUNT = 120
TRUE_CLASSES = {task_id: (task_id - 1) % CLASS_COUNT for task_id in range(1, IMAGE_COUNT + 1)}


def read_table(up, route):
    return list(csv.DictReader(io.StringIO(up.api(route).content.decode("utf-8-sig"))))


def get_class_id(up, task_id):
    rows = read_table(up, "export")
    return next(int(row["class_id"]) for row in rows if row["task_id"] == str(task_id))


def answer_pages(up, page_count):
    for _ in range(page_count):
        task = wait_for("a page", lambda: next_task(up.studio, up.pair))
        body = {"result": result(*true_choices(task["data"], TRUE_CLASSES)), "lead_time": 2}
        up.studio.post(f"/api/tasks/{task['id']}/annotations/", json=body)
        time.sleep(0.5)


def make_edits(up):
    for task_id, name in ((1, "ant"), (2, "bee"), (3, "käfer"), (2, "mistake")):
        up.api(f"classes/{get_class_id(up, task_id)}", "PATCH", name=name)
    up.api(f"edits/{up.api('edits').json()[0]['id']}/undo", "POST")
    up.api(f"classes/{get_class_id(up, 1)}/images", "POST", images=[7, 13])
    up.api("classes", "POST", images=[10, 16])
    up.api(f"classes/{get_class_id(up, 4)}/merge", "POST", other=get_class_id(up, 10))
    up.api("classes", "POST", images=[119])
    up.api("junk", "POST", images=[120])


def write_project(scratch, output):
    (photos := scratch / "photos").mkdir()
    for task_id, class_index in TRUE_CLASSES.items():
        pattern(class_index, task_id).save(photos / f"{task_id:03}.png")
    (labels := scratch / "labels.csv").write_text("image,label\n006.png,listed\n012.png,listed\n")
    flags = ["--model", "pixels", "--resolution", "14", "--pages", "mixed", "--labels", labels]
    with Up(scratch / "data", photos, *flags) as up:
        answer_pages(up, 9)
        make_edits(up)
        answer_pages(up, 2)
        up.api("audit", "POST", size=10)
        answer_pages(up, 8)
        split = read_table(up, "export?split=60/20/20")
        time.sleep(5)
        report = {route: up.api(route).json() for route in ("classes", "edits", "audit", "status")}
        report |= {route: read_table(up, route) for route in ("export", "answers")}
        report["split"] = split
        tasks = up.studio.get(f"/api/projects/{up.pair}/export", params={"download_all_tasks": 1})
    (output / "report.json").write_text(json.dumps(report, indent=1))
    (output / "tasks.json").write_text(json.dumps(tasks, indent=1))
    write_backup(scratch / "data", output / "backup.zip")
    for name in ("projects", "pools", "files"):
        shutil.copytree(scratch / "data" / name, output / "data" / name)
    shutil.copytree(photos, output / "files" / "photos")


with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as output:
    write_project(Path(scratch), Path(output))
    shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", output)

"""Write a project of synthetic pictures in format 1, and what its bfal reported.

Run it with a checkout of 77ff277, whose modules it imports:

    cd CHECKOUT && PYTHONPATH=. python PATH/TO/write.py OUTPUT.zip [SEED]

A simulated annotator answers the learner's questions truthfully. In between, every kind of edit
is made through the HTTP API, some are undone, labels come from all three sources, and an audit is
half answered. The report is taken after a restart. A seed adds random edits and wrong answers:
project.zip has none, and seed-2.zip has seed 2.
"""

import json
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from ml_backend.loop.record import record_event, record_task

from ml_backend.store.backup import write_backup
from ml_backend.studio.pairs import Pair, pair_data
from tests.offline import add_answers, patterns, serving

KINDS = 10
EACH = 8
SEED = int(sys.argv[2]) if sys.argv[2:] else 0
RANDOM = random.Random(SEED)


def get_images_of_kind(kind):
    return list(range(kind + 1, KINDS * EACH + 1, KINDS))


def get_true_choice(query, sample):
    wrong = SEED and RANDOM.random() < 0.05
    return "yes" if ((query - sample) % KINDS == 0) != wrong else "no"


def answer_questions(api, count, annotator):
    for _ in range(count):
        if question := api.project.call(lambda learner: learner.ask()):
            pair = [api.project.pool.task_id(row) for row in (question.query, question.sample)]
            add_answers(api.project.store, [(*pair, get_true_choice(*pair))], annotator)


def pick_class(api, query, sample, name):
    store = api.project.store
    now = "2026-01-02T00:00:00+00:00"
    task = max(store.pairs.task_ids()) + 1
    result = [
        {"from_name": "same", "value": {"choices": ["no"]}},
        {"from_name": "typed_class", "value": {"text": [name]}},
    ]
    annotation = {
        "id": task,
        "result": result,
        "completed_by": 1,
        "created_at": now,
        "updated_at": now,
    }
    data = pair_data(Pair(str(task), query, sample), "", "")
    record_task(
        store, {"id": task, "data": data, "annotations": [annotation]}, store.pairs.revision()
    )


def rename_class(api, image, name):
    api.ok("PATCH", f"classes/{api.class_of(image)}", name=name)


def undo_last(api):
    api.ok("POST", f"edits/{api.ok('GET', 'edits')[0]['id']}/undo")


def edit_at_random(api):
    images = RANDOM.sample(range(1, KINDS * EACH + 1), RANDOM.randint(1, 3))
    first, second = RANDOM.sample([c.id for c in api.project.snapshot().classes], 2)
    method, route, body = RANDOM.choice(
        [
            ("PATCH", f"classes/{first}", {"name": f"name {RANDOM.randrange(99)}"}),
            ("POST", f"classes/{first}/merge", {"other": second}),
            ("POST", f"classes/{first}/images", {"images": images}),
            ("POST", "classes", {"images": images}),
            ("POST", f"edits/{RANDOM.randint(1, 15)}/undo", None),
        ]
    )
    api.request(method, route, json=body)


def run_session(api):
    store = api.project.store
    while not store.log.labels("file"):
        time.sleep(0.1)
    for image in get_images_of_kind(8)[:2]:
        store.put_choice(image, "chosen")
    answer_questions(api, 25, annotator=1)
    add_answers(store, [(71, 2, "unsure"), (72, 2, "yes")], annotator=2)
    deleted = {"id": max(store.pairs.task_ids())}
    record_event(store, {"action": "ANNOTATIONS_DELETED", "annotations": [deleted]})
    for image, name in ((1, "first"), (1, "ant"), (2, "bee"), (3, "cat"), (4, "dog")):
        rename_class(api, image, name)
    rename_class(api, 9, "renamed label")
    rename_class(api, 2, "mistake")
    undo_last(api)
    api.ok("POST", f"classes/{api.class_of(1)}/merge", other=api.class_of(2))
    undo_last(api)
    api.ok("POST", f"classes/{api.class_of(3)}/merge", other=api.class_of(4))
    api.ok("POST", f"classes/{api.class_of(1)}/images", images=get_images_of_kind(0)[4:6])
    api.ok("POST", f"classes/{api.class_of(1)}/images", images=[15])
    # Format 1 gave a class another id when its first image was moved out.
    api.ok("POST", f"classes/{api.class_of(1)}/images", images=[6])
    api.ok("POST", "classes", images=get_images_of_kind(6)[5:7])
    rename_class(api, get_images_of_kind(6)[5], "split off")
    api.ok("POST", "classes", images=[62])
    api.ok("POST", "junk", images=[78, 68])
    pick_class(api, 52, 1, "bee")
    pick_class(api, 58, 1, "typed")
    for _ in range(8 if SEED else 0):
        edit_at_random(api)
        answer_questions(api, 2, annotator=2)
    answer_questions(api, 5, annotator=2)
    api.ok("POST", "audit", size=12)
    asked = [(draw.image, draw.sample) for draw in store.audits.unasked()][:5]
    add_answers(store, [(*pair, get_true_choice(*pair)) for pair in asked])


with tempfile.TemporaryDirectory() as scratch:
    directory = Path(scratch)
    (labels := directory / "data" / "files" / "labels.csv").parent.mkdir(parents=True)
    labels.write_text("task_id,label\n10,listed\n20,listed\n")
    with patterns(directory, KINDS, EACH, labels=labels) as api:
        run_session(api)
        api.ok("GET", "status")
    with serving(directory / "data", directory / "files", labels=labels) as api:
        report = {route: api.ok("GET", route) for route in ("classes", "edits", "audit", "status")}
        report |= {"export": api.table(), "answers": api.table("answers")}
        report["history"] = api.project.store.history()
    (directory / "report.json").write_text(json.dumps(report, indent=1))
    write_backup(directory / "data", directory / "backup.zip")
    for name in ("secrets.json", "connection.json"):
        (directory / "data" / name).unlink()
    shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", directory)

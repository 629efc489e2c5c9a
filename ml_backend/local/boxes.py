"""Write a directory's boxes to its source project as predictions, which annotations override."""

import hashlib
from collections.abc import Mapping
from itertools import batched, chain
from pathlib import Path

from ml_backend.atomic_write import write_atomic
from ml_backend.export.template import add_choices, make_region_template
from ml_backend.images.urls import PHOTOS_DIRECTORY, parse_local_path
from ml_backend.json_objects import Json
from ml_backend.local.box_files import Box
from ml_backend.local.source import SOURCE_TEMPLATE
from ml_backend.pool.regions import TASK_PAGE_SIZE
from ml_backend.studio.class_tags import parse_region_tags
from ml_backend.studio.client import StudioClient
from ml_backend.studio.predictions import FILE_VERSION, PredictionClient

Boxes = Mapping[str, list[Box]]


def prepare_template(studio: StudioClient, project: int, boxes: Boxes) -> None:
    """Add the labels of `boxes` to the template: Label Studio drops predictions with other ones."""
    original = studio.get_label_config(project)
    template = original
    if template == SOURCE_TEMPLATE:
        template = make_region_template([], ("Rectangle", "Polygon"))
    parents = {box.label: box.parent for box in chain.from_iterable(boxes.values()) if box.parent}
    for control, tag in parse_region_tags(template).class_tags.items():
        labels = {box.label for box in chain.from_iterable(boxes.values()) if box.kind == control}
        if tag and (missing := sorted(labels - set(tag.choices or ()))):
            template = add_choices(template, tag.name, missing, parents=parents)
    if template != original:
        studio.update_project(project, label_config=template)


def update_boxes(
    studio: StudioClient, project: int, boxes: Boxes, digest_path: Path, tasks_changed: bool
) -> None:
    """Add, update and delete predictions so that the project's tasks have exactly `boxes`.

    `digest_path` records the last boxes written. If they are the same, and `tasks_changed` is
    false, the project is not read.
    """
    digest = hashlib.sha256(ascii(sorted(boxes.items())).encode()).hexdigest()
    if not tasks_changed and digest_path.exists() and digest_path.read_text() == digest:
        return
    digest_path.unlink(missing_ok=True)
    client = PredictionClient(studio, project)
    include = ("data", "predictions", "model_version", "result")
    tasks = studio.iter_tasks(project, include=include, page_size=TASK_PAGE_SIZE)
    for page in batched(tasks, TASK_PAGE_SIZE):
        additions = []
        for task in page:
            path = parse_local_path(str(task["data"].get("image"))) or ""
            photo = path.removeprefix(f"{PHOTOS_DIRECTORY}/")
            results = [_build_result(box) for box in boxes.get(photo, ())]
            stored = [p for p in task["predictions"] if p["model_version"] == FILE_VERSION]
            if stored and not results:
                client.delete_prediction(stored[0]["id"])
            elif stored and stored[0]["result"] != results:
                client.update_prediction(stored[0]["id"], {"result": results})
            elif results and not stored:
                prediction = {"task": task["id"], "result": results, "model_version": FILE_VERSION}
                additions.append(prediction)
        client.add_predictions(additions)
    write_atomic(digest_path, digest.encode())


def _build_result(box: Box) -> Json:
    result_type = f"{box.kind}labels"
    result: Json = {
        "id": box.id,
        "from_name": box.kind,
        "to_name": "image",
        "type": result_type,
        "value": box.value | {result_type: [box.label]},
    }
    if box.photo_size:
        result["original_width"], result["original_height"] = box.photo_size
    if box.track_id is not None:
        result["meta"] = {"track_id": box.track_id}
    return result

"""Labels as tasks for a new Label Studio project, which uses a template of `template.py`."""

from collections.abc import Iterable, Iterator

from ml_backend.export.labels import ImageLabel, Photo, get_photo_metadata, get_photo_split
from ml_backend.export.streaming import stream_json_array
from ml_backend.export.tables import IMPORT_COLUMNS
from ml_backend.export.template import CHOICES_TAG
from ml_backend.export.write_back import make_prediction
from ml_backend.images.urls import get_studio_path, is_web
from ml_backend.json_objects import Json
from ml_backend.studio.class_tags import BFAL_RESULT_MARKER
from ml_backend.studio.predictions import MODEL_VERSION


def stream_tasks(labels: Iterable[ImageLabel], source_project: int) -> Iterator[bytes]:
    """Encode a task for each image, with a confirmed label as an annotation, else a prediction."""
    return stream_json_array(_make_image_task(label, source_project) for label in labels)


def stream_region_tasks(photos: Iterable[Photo], source_project: int) -> Iterator[bytes]:
    """Encode a task for each photo: annotated if all its labels are confirmed, else predicted."""
    tasks = (_make_photo_task(photo, source_project) for photo in photos)
    return stream_json_array(tasks, chunk_size=1)


def _make_image_task(label: ImageLabel, source_project: int) -> Json:
    data = _make_task_data(label, label.split, source_project) | {"source": label.source}
    if label.imported_as:
        data |= {column: getattr(label, column) for column in IMPORT_COLUMNS}
    if label.parent_name:
        data["parent_name"] = label.parent_name
    if label.unlabelled_reason:
        data["unlabelled_reason"] = label.unlabelled_reason
    prediction = make_prediction(label, CHOICES_TAG)
    if prediction is None:
        return {"data": data}
    if label.source != "confirmed":
        return {"data": data, "predictions": [prediction]}
    # The id would otherwise mark the result as an unreviewed prediction of bfal's.
    results = [result | {"id": "confirmed"} for result in prediction["result"]]
    return {"data": data, "annotations": [{"result": results}]}


def _make_photo_task(photo: Photo, source_project: int) -> Json:
    results = []
    for region, label in photo:
        if label.class_id is not None:
            kind = region.shape.kind
            result = region.result | {"from_name": kind, "to_name": "image", "id": region.id}
            result["type"] = f"{kind}labels"
            result["value"] = region.result["value"] | {f"{kind}labels": [label.display_name]}
            result.pop("item_index", None)  # the new task has a single image
            results.append(result)
    photo_label = photo[0][1]._replace(metadata=get_photo_metadata(photo))
    task: Json = {"data": _make_task_data(photo_label, get_photo_split(photo), source_project)}
    if all(label.source == "confirmed" for _, label in photo):
        task["annotations"] = [{"result": results}]
    elif results:
        marked_results = [result | {BFAL_RESULT_MARKER: True} for result in results]
        task["predictions"] = [{"result": marked_results, "model_version": MODEL_VERSION}]
    return task


def _make_task_data(label: ImageLabel, split: str | None, source_project: int) -> Json:
    url = label.image
    # A cloud URI resolves only in the project that has the storage, but its link does in any.
    if not is_web(url):
        url = get_studio_path(url, source_project) or url
    data: Json = {"image": url, "source_task": label.task_id} | ({"split": split} if split else {})
    return data | {column: value for column, value in label.metadata.items() if value}

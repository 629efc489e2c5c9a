"""Write labels to the source project as predictions, one for each task, if they have changed.

Annotations and other models' predictions are never modified.
"""

import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from statistics import fmean
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from ml_backend.errors import BfalError
from ml_backend.export.labels import ImageLabel, LabelFilter, LabelLookup, wait_for_pending_regions
from ml_backend.export.template import Parents, add_class_choices, add_region_labels
from ml_backend.json_objects import Json
from ml_backend.pool import Pool
from ml_backend.project import Project
from ml_backend.review.classes import ClassOverview, get_class_overview
from ml_backend.review.errors import ConflictError
from ml_backend.review.parents import get_class_parents, get_parents_by_label
from ml_backend.studio.class_tags import (
    NO_TAG,
    ClassTag,
    RegionTags,
    fetch_region_tags,
    find_class_tag,
)
from ml_backend.studio.predictions import MODEL_VERSION, SLOW_IMPORT_MESSAGE, PredictionClient

logger = logging.getLogger(__name__)

Tag = ClassTag | RegionTags

MAX_TASKS = 200_000
# Tasks to compare and write before reading more: with bulk import, and without it or with regions.
BULK_BATCH_SIZE = 5000
SLOW_BATCH_SIZE = 50
# Every answer shifts all confidences slightly, which does not justify rewriting them all.
SCORE_TOLERANCE = 0.02
_FIELDS = ("total_annotations", "predictions", "model_version", "result", "score")


class TaskPrediction(NamedTuple):
    """`rejected_labels` are those whose class the template has no choice for."""

    prediction: Json | None
    rejected_labels: list[ImageLabel]


def make_prediction(label: ImageLabel, tag: ClassTag) -> Json | None:
    """Return the prediction of `label`, or None without a class that `tag` has a choice for."""
    result = tag.make_result(label.display_name, label.parent_name)
    if label.class_id is None or result is None:
        return None
    return {"result": result, "score": label.confidence, "model_version": MODEL_VERSION}


def find_tag(project: Project) -> Tag | None:
    """Fetch the source template, and return the control or controls that hold the class."""
    find = fetch_region_tags if project.pool.regions else find_class_tag
    options = project.options
    return find(project.studio, project.source_project, options.label_tag, options.image_field)


def predict_task(
    pool: Pool, task_id: int, tag: Tag, lookup: LabelLookup, label_filter: LabelFilter
) -> TaskPrediction:
    """Build the prediction of a source task from its labels that pass `label_filter`."""
    if isinstance(tag, ClassTag):
        label = lookup.get_label(task_id, "", pool.get_row_for_task(task_id))
        if label.class_id is None or not label_filter.accepts_label(label):
            return TaskPrediction(None, [])
        prediction = make_prediction(label, tag)
        return TaskPrediction(prediction, [] if prediction else [label])
    results = []
    scores = []
    rejected_labels = []
    for region in pool.regions.get_task_regions(task_id) if pool.regions else ():
        label = lookup.get_label(task_id, "", region.row)
        labelled_results = None
        if label.class_id is not None and label_filter.accepts_label(label):
            labelled_results = tag.build_results(region.id, region.result, label.display_name)
            if not labelled_results:
                rejected_labels.append(label)
        if labelled_results:
            results += [result | {"score": label.confidence} for result in labelled_results]
            scores.append(label.confidence)
        else:
            # An annotation made from this prediction replaces all of the task's boxes.
            results.append(tag.build_unlabeled_result(region.id, region.result))
    if not scores:
        return TaskPrediction(None, rejected_labels)
    score = round(fmean(scores), 4)
    prediction = {"result": results, "score": score, "model_version": MODEL_VERSION}
    return TaskPrediction(prediction, rejected_labels)


def predict_tasks(project: Project, task_ids: Sequence[int]) -> list[Json | list[Json]]:
    """Return each task's prediction, or an empty list, for which Label Studio will ask again."""
    tag = find_tag(project)
    snapshot = project.get_snapshot()
    lookup = LabelLookup(snapshot, parents=get_class_parents(project, snapshot))
    return [
        (tag and predict_task(project.pool, task_id, tag, lookup, LabelFilter()).prediction) or []
        for task_id in task_ids
    ]


@dataclass
class WriteProgress:
    """The state of a write-back. `checked` of the `tasks` have been compared so far."""

    state: Literal["running", "done", "failed"] = "running"
    tasks: int = 0
    checked: int = 0
    written: int = 0
    unchanged: int = 0
    removed: int = 0  # predictions for images that no longer have a label to write
    left_out: int = 0  # images whose class the template has no choice for
    missing_choices: list[str] = field(default_factory=list)
    note: str | None = None  # why it is slow, or why the editor will not show the predictions
    error: str | None = None


_latest_progress = WeakKeyDictionary[Project, WriteProgress]()
_start_lock = threading.Lock()


def get_progress(project: Project) -> WriteProgress | None:
    """Return the progress of the project's latest write-back in this process, if there was one."""
    return _latest_progress.get(project)


def start_write_back(
    project: Project, label_filter: LabelFilter, extend_template: bool, where: Sequence[str] = ()
) -> WriteProgress:
    """Check that predictions can be written, and start writing them in a background thread.

    With `where`, only tasks with an image or a region that passes those conditions are changed.

    Raises:
        ConflictError: if the project is too large, a write-back is running, or the template has a
            choice for no class.
    """
    task_count = project.pool.task_count
    if task_count > MAX_TASKS:
        raise ConflictError(
            f"predictions can be written to {MAX_TASKS:,} tasks at most, not {task_count:,}: add "
            "bfal as the source project's model, or export the labels as a file"
        )
    wait_for_pending_regions(project)
    task_ids = _find_matching_tasks(project, where) if where else None
    with _start_lock:
        # Concurrent jobs would each add a prediction to a task that has none.
        for other, progress in _latest_progress.items():
            if progress.state == "running" and other.source_project == project.source_project:
                raise ConflictError("predictions are being written already: wait for that to end")
        overview = get_class_overview(project)
        snapshot = overview.snapshot
        lookup = LabelLookup(snapshot, parents=get_class_parents(project, snapshot))
        parents = get_parents_by_label(overview, lookup.parents)
        tag, missing_choices = _prepare_template(project, overview, parents, extend_template)
        job = _WriteBackJob(project, tag, lookup, label_filter, task_ids)
        job.progress.missing_choices = missing_choices
        _latest_progress[project] = job.progress
    threading.Thread(target=job.run, name="writing predictions", daemon=True).start()
    return job.progress


def _find_matching_tasks(project: Project, where: Sequence[str]) -> set[int]:
    table = project.metadata.get_table()
    image_ids = table.image_ids[table.match_conditions(where)].tolist()
    return {project.pool.get_origin(image_id)[0] for image_id in image_ids}


def _prepare_template(
    project: Project, overview: ClassOverview, parents: Parents, extend_template: bool
) -> tuple[Tag, list[str]]:
    """Return the control to write to, and the class names that it has no choice for."""
    if not overview.summaries:
        raise ConflictError("no image has a class yet")
    if project.options.label_tag == NO_TAG:
        raise ConflictError(
            f"label_tag is {NO_TAG!r}: set it to the tag that should hold the class"
        )
    tag = find_tag(project)
    # Placeholders such as "class 12" are not added to a template.
    names = sorted({summary.name for summary in overview.summaries.values() if summary.name})
    if extend_template and _add_class_names(project, tag, names, parents):
        tag = find_tag(project)
    labels = {summary.label for summary in overview.summaries.values()}
    missing = sorted(label for label in labels if tag is None or not tag.accepts_name(label))
    if tag is None or len(missing) == len(labels):
        if not names:
            raise ConflictError("no class has a name yet: name some on the review page first")
        raise ConflictError(
            f"the template of source project {project.source_project} has a choice for none of the "
            "classes: name them as the template does, or name them freely and let bfal extend the "
            "template"
        )
    return tag, missing


def _add_class_names(project: Project, tag: Tag | None, names: list[str], parents: Parents) -> bool:
    """Add the missing `names` to the source template, and return whether it changed."""
    template = extended = project.studio.get_label_config(project.source_project)
    if isinstance(tag, RegionTags):
        extended = add_region_labels(template, tag, names, parents) if names else template
    elif missing := [name for name in names if tag is None or not tag.accepts_name(name)]:
        extended = add_class_choices(template, tag, missing, parents)
    if extended != template:
        project.studio.update_project(project.source_project, label_config=extended)
    return extended != template


class _WriteBackJob:
    def __init__(
        self,
        project: Project,
        tag: Tag,
        lookup: LabelLookup,
        label_filter: LabelFilter,
        task_ids: Collection[int] | None,
    ) -> None:
        self._task_ids = task_ids
        self._project = project
        self._tag = tag
        self._lookup = lookup
        self._label_filter = label_filter
        # The value of each class that the template has a choice for, as in a result.
        self._class_values = [
            result["value"]
            for class_ in lookup.snapshot.classes
            if class_.name and isinstance(tag, ClassTag)
            for result in tag.make_result(class_.name) or ()
        ]
        self._client = PredictionClient(project.studio, project.source_project)
        self.progress = WriteProgress(
            tasks=project.pool.task_count if task_ids is None else len(task_ids)
        )
        self.progress.note = None if self._client.has_bulk_import else SLOW_IMPORT_MESSAGE

    def run(self) -> None:
        """Write all tasks in batches, and record the outcome in `progress`."""
        progress = self.progress
        is_bulk = self._client.has_bulk_import and not self._project.pool.regions
        batch_size = BULK_BATCH_SIZE if is_bulk else SLOW_BATCH_SIZE
        try:
            tasks = self._iter_tasks(min(batch_size, 1000))
            if (task_ids := self._task_ids) is not None:
                tasks = (task for task in tasks if task["id"] in task_ids)
            for batch in batched(tasks, batch_size):
                self._write_batch(batch)
            progress.checked = progress.tasks  # Photos without regions are skipped.
            if progress.written or progress.unchanged:
                progress.note = self._client.select_model_version(MODEL_VERSION)
        except Exception as error:
            is_unexpected = not isinstance(error, BfalError)
            logger.warning("writing predictions failed: %s", error, exc_info=is_unexpected)
            progress.error = str(error)
            progress.state = "failed"
        else:
            progress.state = "done"

    def _iter_tasks(self, page_size: int) -> Iterator[Json]:
        """Yield the tasks that have a prediction of bfal's, and then the pool's other tasks.

        Only the former are read from Label Studio, where a read costs more than an import.
        """
        project = self._project
        pool = project.pool
        listed_ids = set()
        for task in project.studio.iter_tasks(
            project.source_project,
            include=_FIELDS,
            model_version=MODEL_VERSION,
            page_size=page_size,
        ):
            listed_ids.add(task["id"])
            yield task
        pool.sync_tasks()  # One deleted task would fail its whole import request.
        if pool.regions:
            task_ids = {region.task_id for region in pool.regions.iter_regions()}
        else:
            task_ids = {task_id for task_id, _, _ in pool.iter_images()}
        for task_id in sorted(task_ids - listed_ids):
            yield {"id": task_id, "predictions": [], "total_annotations": 0}

    def _write_batch(self, tasks: tuple[Json, ...]) -> None:
        pool = self._project.pool
        new_predictions = []
        task_ids_to_clear = []
        for task in tasks:
            prediction, rejected_labels = predict_task(
                pool, task["id"], self._tag, self._lookup, self._label_filter
            )
            stored = [p for p in task["predictions"] if p["model_version"] == MODEL_VERSION]
            self.progress.left_out += len(rejected_labels)
            if stored and rejected_labels and self._has_former_name(stored[0], rejected_labels[0]):
                continue
            prediction = prediction and {"task": task["id"]} | prediction
            # Clearing a task also deletes other models' predictions, and unlinks its annotations.
            can_clear = not task["total_annotations"] and len(stored) == len(task["predictions"])
            if prediction and len(stored) == 1 and _is_equivalent(stored[0], prediction):
                self.progress.unchanged += 1
            elif stored and not (can_clear and self._client.has_bulk_import):
                self._replace_predictions(stored, prediction)
            else:
                if stored:
                    task_ids_to_clear.append(task["id"])
                if prediction:
                    new_predictions.append(prediction)
                elif stored:
                    self.progress.removed += 1
        # In this order, an interruption leaves predictions missing rather than duplicated.
        self._client.clear_tasks(task_ids_to_clear)
        self._client.add_predictions(new_predictions)
        self.progress.written += len(new_predictions)
        self.progress.checked += len(tasks)

    def _has_former_name(self, prediction: Json, label: ImageLabel) -> bool:
        """Return whether an image's `prediction` has the name that its class had before a rename.

        A name that another class has now is a wrong label. A photo's boxes never keep a name, since
        the other boxes may have changed.
        """
        if not (isinstance(self._tag, ClassTag) and label.class_name):
            return False
        return not any(result["value"] in self._class_values for result in prediction["result"])

    def _replace_predictions(self, stored: list[Json], prediction: Json | None) -> None:
        """Update the first of the `stored` predictions to `prediction`, and delete the rest."""
        if prediction:
            self._client.update_prediction(stored[0]["id"], prediction)
            self.progress.written += 1
        else:
            self.progress.removed += 1
        for stale in stored[1:] if prediction else stored:
            self._client.delete_prediction(stale["id"])


def _is_equivalent(stored: Json, prediction: Json) -> bool:
    """Return whether two predictions differ only in scores, by at most SCORE_TOLERANCE overall."""
    is_close = abs((stored["score"] or 0) - prediction["score"]) <= SCORE_TOLERANCE
    stored_results = [result | {"score": 0} for result in stored["result"]]
    return bool(is_close and stored_results == [r | {"score": 0} for r in prediction["result"]])

"""Record Label Studio's tasks and annotations in the store, and their answers in the log.

Webhooks and polls both end here. Recording is idempotent, and reports may arrive in any order. The
log is the record: only deleting or editing an annotation withdraws an answer. A deleted task, a
restored Label Studio database and a reused id only unlink the stored rows.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import cast

from bfal_core import Question
from bfal_core.log import Format
from bfal_core.questions.pages import read_page_answers
from bfal_core.questions.question import Page
from ml_backend.json_objects import Json
from ml_backend.sqlite import MAX_INTEGER
from ml_backend.store import Store
from ml_backend.store.log import make_answer_entry, make_label_entry
from ml_backend.store.pairs import Annotation, StoredAnnotation, StoredTask
from ml_backend.studio.formats import FORMATS
from ml_backend.studio.pairs import (
    CHOICES,
    PairTask,
    Reply,
    Verdict,
    parse_class_name,
    parse_pair_task,
    parse_reply,
    parse_withdrawal_reason,
)

logger = logging.getLogger(__name__)

VOID = "void"
WITHDRAW_ACTION = "withdraw"
# Deletions that follow each other within this time are one edit in History.
MAX_DELETION_GAP_SECONDS = 10.0
# Saving a new annotation can set its two timestamps this far apart.
MIN_EDIT_DELAY_SECONDS = 1.0

_LETTER_BY_ANSWER = {True: "y", False: "n", None: "u"}
_ANSWER_BY_LETTER = {"y": True, "n": False}


def record_event(store: Store, event: Json) -> bool:
    """Record a webhook event, and return whether its action concerns tasks or annotations."""
    with store.transaction():
        match event:
            case {"action": "ANNOTATION_CREATED" | "ANNOTATION_UPDATED"}:
                _record_pushed_annotation(store, event["task"], event["annotation"])
            case {"action": "ANNOTATIONS_CREATED"}:
                tasks = {task["id"]: task for task in event["task"]}
                for annotation in event["annotation"]:
                    _record_pushed_annotation(store, tasks[annotation["task"]], annotation)
            case {"action": "ANNOTATIONS_DELETED"}:
                for annotation in event["annotations"]:
                    _record_deletion(store, int(annotation["id"]))
            case {"action": "TASKS_DELETED"}:
                unlink_tasks(store, [int(task["id"]) for task in event["tasks"]])
            case _:
                return False
    return True


def record_task(store: Store, payload: Json, since_revision: int) -> bool:
    """Reconcile the store with a polled task, and return whether an annotation changed.

    Args:
        payload: the task with all its annotations. A task that is stored may lack `data`.
        since_revision: `store.pairs.get_revision()` from before the request. What a webhook has
            recorded after that is newer than the poll.
    """
    with store.transaction():
        initial_revision = store.pairs.get_revision()
        if "data" in payload:
            page = parse_pair_task(payload["data"])
            link_task(store, payload["id"], page, parse_withdrawal_reason(payload))
        task = store.pairs.get_task(payload["id"])
        if task is None:
            return False
        _reconcile_annotations(store, task, payload, since_revision)
        is_served = payload.get("is_labeled") is False and not payload["annotations"]
        if is_served and not any(a.is_linked for a in store.pairs.list_annotations(task.key)):
            store.pairs.request_close(task.key)
        return store.pairs.get_revision() != initial_revision


def link_task(
    store: Store, task_id: int, page: PairTask | None, withdrawal_reason: str | None = None
) -> None:
    """Record that `task_id` holds `page`, which is None for a task that bfal did not create.

    Edits to a task's data are ignored, since a browser that has it open shows the original.
    """
    if page and max(abs(page.query), abs(page.sample)) > MAX_INTEGER:
        page = None  # No source task has such an id, and SQLite could not store it.
    previous = store.pairs.get_task(task_id)
    if (previous and previous.page.id) != (page and page.id):
        unlink_tasks(store, [task_id])
        if previous is not None:
            store.pairs.reused_task_id_count += 1
    store.pairs.add_task(task_id, page, withdrawal_reason)
    # An ordinary pair of the same images is no audit: its answer may have produced the label.
    task = store.pairs.get_task(task_id) if page and page.kind == "audit" else None
    if task and not task.withdrawal_reason:
        store.audits.link_task(task.key, *task.page.items)


def unlink_tasks(store: Store, task_ids: Iterable[int]) -> None:
    """Record that tasks no longer exist in Label Studio. Their answers stay in force."""
    with store.transaction():
        for task_id in task_ids:
            task = store.pairs.get_task(task_id)
            if task and not store.pairs.list_annotations(task.key):
                store.audits.unlink_task(task.key)
            store.pairs.unlink_task(task_id)


def restore_annotations(store: Store, edit_id: int) -> None:
    """Put the answers that the edit `edit_id` withdrew back in force, and close their tasks."""
    with store.transaction():
        for stored in store.pairs.list_withdrawn_annotations(edit_id):
            task = store.pairs.get_task_by_key(stored.task_key)
            _save_annotation(store, stored.key, task, stored.annotation)
            store.pairs.set_annotation_linked(stored.key, False)
            store.pairs.request_close(task.key)


def parse_page_reply(annotation: Json, page: PairTask) -> Reply:
    """Parse an annotation of a pair, a lineup or a sheet."""
    result = annotation.get("result") or []
    if not page.tiles or annotation.get("was_cancelled") or not isinstance(result, list):
        return parse_reply(annotation)
    page_format = FORMATS[page.format]
    selection = page_format.parse_result(result, page.tiles)
    if selection.error == "invalid":
        return Reply("invalid")
    # The core decides which tiles count as read. Tile indices stand in for its rows.
    questions = [Question(index, -1) for index in range(len(page.tiles))]
    core_page = Page(cast("Format", page.format), questions)
    verdicts = "".join(
        _LETTER_BY_ANSWER[answer.same]
        for answer in read_page_answers(core_page, selection.yes, selection.unsure)
        if page.tiles[answer.query].expected is None
    )
    verdict: Verdict = next((choice for choice in CHOICES if choice[0] in verdicts), "unsure")
    has_one_query = page_format.tile_side == "sample"
    class_name = parse_class_name(result) if has_one_query else None
    return Reply(selection.error or verdict, class_name, verdicts)


def _record_pushed_annotation(store: Store, task_payload: Json, payload: Json) -> None:
    """Record the annotation in an event, unless a newer version or its deletion is stored."""
    stored = _find_stored_annotation(store, payload)
    if stored and (stored.withdrawn_at is not None or not _is_newer(payload, stored)):
        return
    task_id = int(task_payload["id"])
    link_task(store, task_id, parse_pair_task(task_payload["data"]))
    if task := store.pairs.get_task(task_id):
        _record_annotation(store, task, payload, stored)


def _reconcile_annotations(
    store: Store, task: StoredTask, payload: Json, since_revision: int
) -> None:
    """Record the new and edited annotations of a polled task, and withdraw its deleted ones."""
    polled = {(a["id"], _parse_time(a["created_at"])) for a in payload["annotations"]}

    def list_missing() -> list[StoredAnnotation]:
        return [
            stored
            for stored in store.pairs.list_annotations(task.key)
            if stored.is_linked
            and stored.revision <= since_revision
            and (stored.annotation.id, stored.annotation.created_at) not in polled
        ]

    for missing in list_missing():
        if not _once_had_annotation(payload, missing.annotation):
            store.pairs.set_annotation_linked(missing.key, False)
    for annotation in sorted(payload["annotations"], key=lambda annotation: annotation["id"]):
        stored = _find_stored_annotation(store, annotation)
        if stored is None or _is_superseded(stored, task, annotation, since_revision):
            _record_annotation(store, task, annotation, stored)
        elif not stored.is_linked and stored.revision <= since_revision:
            store.pairs.set_annotation_linked(stored.key, True)
    # Listed again, since a new annotation's id can show that the database was restored.
    for missing in list_missing():
        _withdraw_annotation(store, missing)


def _once_had_annotation(task_payload: Json, annotation: Annotation) -> bool:
    """Return whether this version of a task once had `annotation`, which it lacks now.

    A task from a restored database is older than the annotation, and a re-imported one is newer.
    """
    created_at = _parse_time(task_payload["created_at"])
    updated_at = _parse_time(task_payload["updated_at"])
    return created_at <= annotation.created_at <= updated_at


def _is_superseded(
    stored: StoredAnnotation, task: StoredTask, payload: Json, since_revision: int
) -> bool:
    """Return whether the polled annotation `payload` of `task` replaces its stored version."""
    if stored.withdrawn_at is not None:
        return stored.revision <= since_revision
    # A poll without task data attributes the annotation to whichever page had the task's id.
    return stored.task_key != task.key or _is_newer(payload, stored)


def _record_annotation(
    store: Store, task: StoredTask, payload: Json, stored: StoredAnnotation | None
) -> None:
    """Save the annotation `payload` of `task` in place of `stored`, its previous version."""
    annotation = _parse_annotation(task, payload)
    if annotation.verdict == "invalid":
        message = "annotation %d is ignored: its result is no valid answer to a %s: %.200r"
        logger.warning(message, annotation.id, task.page.format, payload.get("result"))
    if stored is None:
        store.pairs.unlink_rolled_back_annotations(annotation)
        stored = _find_original(store.pairs.list_annotations(task.key), annotation)
    elif payload.get("was_cancelled") and stored.task_key == task.key:
        # Skip on an answered page means "move on", so the answer stays.
        annotation = stored.annotation._replace(updated_at=annotation.updated_at)
    _save_annotation(store, stored.key if stored else None, task, annotation)


def _find_original(
    candidates: Sequence[StoredAnnotation], annotation: Annotation
) -> StoredAnnotation | None:
    """Return the unlinked annotation that `annotation` repeats, as after an export and import."""

    def get_content(annotation: Annotation) -> tuple[object, ...]:
        return annotation.annotator, annotation.verdict, annotation.verdicts

    for stored in candidates:
        if not stored.is_linked and get_content(stored.annotation) == get_content(annotation):
            return stored
    return None


def _save_annotation(
    store: Store, key: int | None, task: StoredTask, annotation: Annotation
) -> None:
    """Write `annotation` to the row `key`, or to a new row, and replace its log entries."""
    key = store.pairs.save_annotation(key, task.key, annotation)
    store.log.replace_entries("annotation", key, _build_entries(task.page, annotation))
    store.audits.add_repeat_if_needed(task.key)


def _build_entries(page: PairTask, annotation: Annotation) -> list[Json]:
    """Return the log entries for the answers and the class name in `annotation`."""
    if annotation.verdict == VOID:
        return []
    # A skipped or invalid page says nothing about its images, but must not be asked again.
    is_skipped = annotation.verdict not in CHOICES
    letters = annotation.verdicts or annotation.verdict[0] * len(page.questions)
    entries = [
        make_answer_entry(
            question.query_item,
            question.sample_item,
            _ANSWER_BY_LETTER.get(letter),
            annotation.annotator,
            page.format,
            is_skipped=is_skipped,
        )
        for question, letter in zip(page.questions, letters, strict=False)
    ]
    if annotation.class_name:
        entries.append(make_label_entry(page.items[0], annotation.class_name, "picker"))
    return entries


def _record_deletion(store: Store, annotation_id: int) -> None:
    stored = store.pairs.find_linked_annotation(annotation_id)
    if stored is None:
        store.pairs.add_tombstone(annotation_id)
    elif stored.withdrawn_at is None:
        _withdraw_annotation(store, stored)


def _withdraw_annotation(store: Store, stored: StoredAnnotation) -> None:
    """Withdraw a deleted annotation's entries. Consecutive deletions become an undoable edit."""
    previous = store.pairs.find_last_withdrawal(since=time.time() - MAX_DELETION_GAP_SECONDS)
    store.pairs.withdraw_annotation(stored)
    store.log.replace_entries("annotation", stored.key, [])
    if previous is None:
        return
    edit_id = previous.edit_id or store.edits.add(WITHDRAW_ACTION, "").id
    count = store.pairs.assign_to_edit([previous.key, stored.key], edit_id)
    summary = f"Withdrew the answers of {count:,} annotations that were deleted in Label Studio"
    store.edits.set_summary(edit_id, summary)


def _parse_annotation(task: StoredTask, payload: Json) -> Annotation:
    created_at = _parse_time(payload["created_at"])
    updated_at = _parse_time(payload["updated_at"])
    if payload.get("result") and updated_at >= created_at + MIN_EDIT_DELAY_SECONDS:
        # Skip on an answered page cancels the annotation, but leaves the answer in its result.
        payload = payload | {"was_cancelled": False}
    reply = parse_page_reply(payload, task.page)
    is_void = task.withdrawal_reason == "unshowable"
    annotator = payload.get("completed_by")
    if isinstance(annotator, dict):
        annotator = annotator["id"]
    seconds = payload.get("lead_time")
    return Annotation(
        id=int(payload["id"]),
        verdict=VOID if is_void else reply.verdict,
        class_name=None if is_void else reply.class_name,
        annotator=None if annotator is None else int(annotator),
        created_at=created_at,
        updated_at=updated_at,
        seconds=None if seconds is None else float(seconds),
        verdicts=None if is_void else reply.verdicts,
    )


def _find_stored_annotation(store: Store, payload: Json) -> StoredAnnotation | None:
    return store.pairs.find_annotation(int(payload["id"]), _parse_time(payload["created_at"]))


def _is_newer(payload: Json, stored: StoredAnnotation) -> bool:
    return _parse_time(payload["updated_at"]) > stored.annotation.updated_at


def _parse_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()

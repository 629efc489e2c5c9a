"""Tasks, annotations and events in Label Studio's format. Times are Unix times."""

from datetime import UTC, datetime

from ml_backend.studio.pairs import PairTask, build_pair_data


def make_task(
    id, *annotations, query=1, sample=2, pair_id=None, kind="image", at=0.0, updated_at=1e6
):
    pair = PairTask(pair_id or f"pair {id}", query, sample, kind, f"#{query}", f"#{sample}")
    return {
        "id": id,
        "data": build_pair_data(pair, "q.jpg", "s.jpg"),
        "annotations": list(annotations),
        "is_labeled": bool(annotations),
        **_make_timestamps(at, updated_at),
    }


def make_annotation(id, verdict="yes", at=0.0, edited=0.0, by=1, **fields):
    """Return an annotation that was created `at`, and last saved `edited` seconds later."""
    result = [{"from_name": "same", "value": {"choices": [verdict]}}]
    timestamps = _make_timestamps(at, at + edited)
    return {"id": id, "result": result, "completed_by": by, **timestamps, **fields}


def make_saved_event(task, annotation):
    return {"action": "ANNOTATION_UPDATED", "task": task, "annotation": annotation}


def make_deleted_event(*annotation_ids):
    return {"action": "ANNOTATIONS_DELETED", "annotations": [{"id": id} for id in annotation_ids]}


def _make_timestamps(created_at, updated_at):
    return {
        "created_at": datetime.fromtimestamp(created_at, UTC).isoformat(),
        "updated_at": datetime.fromtimestamp(updated_at, UTC).isoformat(),
    }

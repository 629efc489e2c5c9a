"""Faster equivalents of the steps in which Label Studio spends most of a write-back.

It loads each task to recount its predictions: once in an import, and once for each prediction that
it deletes. In a listing, it builds a serializer for each task's predictions.
"""

from itertools import batched
from typing import Any

from core.utils.common import temporary_disconnect_signal
from data_import import api as import_api
from data_manager.serializers import DataManagerTaskSerializer
from django.conf import settings
from django.db import transaction
from django.db.models import Count, OuterRef, Subquery
from django.db.models.functions import Coalesce
from django.db.models.signals import pre_delete
from tasks.models import Prediction, Task, remove_predictions_from_project
from tasks.serializers import PredictionSerializer


def install_fast_predictions() -> None:
    """Replace those steps in this process. Call it after Django has loaded its applications."""
    import_api.update_tasks_counters = _count_predictions
    settings.DATA_MANAGER_ACTIONS["delete_tasks_predictions"]["entry_point"] = _delete_predictions
    DataManagerTaskSerializer.get_predictions = _serialize_predictions


def _serialize_predictions(task_serializer: Any, task: Any) -> Any:
    # One task serializer serves all tasks of a request.
    if not hasattr(task_serializer, "prediction_serializer"):
        task_serializer.prediction_serializer = PredictionSerializer(many=True, read_only=True)
    return task_serializer.prediction_serializer.to_representation(task.predictions)


def _count_predictions(tasks: Any) -> None:
    predictions = Prediction.objects.filter(task=OuterRef("id")).order_by()
    counts = predictions.values("task").annotate(count=Count("id")).values("count")
    tasks.update(total_predictions=Coalesce(Subquery(counts), 0))


def _delete_predictions(project: Any, tasks: Any, **options: Any) -> dict[str, Any]:
    """Delete the predictions of the queryset `tasks`, and respond as the stock action does."""
    # Evaluated first, since the queryset may filter on predictions.
    task_ids = list(tasks.values_list("id", flat=True))
    count = 0
    # On SQLite, the transaction keeps other deletions out while the receiver is disconnected.
    with (
        transaction.atomic(),
        temporary_disconnect_signal(pre_delete, remove_predictions_from_project, Prediction),
    ):
        for batch in batched(task_ids, settings.BATCH_SIZE):
            _, counts = Prediction.objects.filter(task_id__in=batch).delete()
            count += counts.get("tasks.Prediction", 0)
            Task.objects.filter(id__in=batch).update(total_predictions=0)
    return {"processed_items": count, "detail": f"Deleted {count} predictions"}

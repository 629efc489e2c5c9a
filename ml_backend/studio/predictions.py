"""Creating, updating and deleting predictions, in requests that each take well under 30 s."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.studio.client import StudioClient, StudioError

# The model versions of bfal's predictions and of boxes that `bfal up` imports from a file. They are
# constant, since Label Studio stores another prediction per task for each new version.
MODEL_VERSION = "bfal"
FILE_VERSION = "file of boxes"
# With this flag, an import recounts only the tasks that it names.
FAST_IMPORT_FLAG = "fflag_fix_back_4620_memory_efficient_predictions_import_08012025_short"
# Otherwise it recounts the project: 0.5 ms a task, in a query that SQLite limits to 32,766 tasks.
MAX_RECOUNTED_TASKS = 30_000
# A request takes 0.4 ms a prediction. Larger batches amortize the recount.
IMPORT_BATCH_SIZE = 1000
RECOUNT_IMPORT_BATCH_SIZE = 5000
# On SQLite, each deletion blocks annotators for about 5 ms.
DELETE_BATCH_SIZE = 100
SLOW_IMPORT_MESSAGE = (
    f"Above {MAX_RECOUNTED_TASKS:,} tasks this Label Studio takes predictions only one at a time. "
    f"Version 1.23 takes them in bulk if it is started with {FAST_IMPORT_FLAG}=true."
)


class PredictionClient:
    """Writes a project's predictions, in bulk where the server supports that at its size."""

    def __init__(self, studio: StudioClient, project: int) -> None:
        self._studio = studio
        self._project = project
        task_count = studio.count_tasks(project)
        is_fast = task_count <= IMPORT_BATCH_SIZE or self._has_fast_import()
        self.has_bulk_import = is_fast or task_count <= MAX_RECOUNTED_TASKS
        self._batch_size = IMPORT_BATCH_SIZE if is_fast else RECOUNT_IMPORT_BATCH_SIZE

    def add_predictions(self, predictions: Sequence[Json]) -> None:
        """Create `predictions`. Raise BfalError if the server silently drops any."""
        if not self.has_bulk_import:
            for prediction in predictions:
                self._create_prediction(prediction)
            return
        for batch in batched(predictions, self._batch_size):
            if dropped_count := len(batch) - self._import_predictions(batch):
                raise BfalError(
                    f"Label Studio dropped {dropped_count:,} of {len(batch):,} predictions "
                    "without saying why: was the template changed meanwhile?"
                )

    def update_prediction(self, prediction_id: int, prediction: Json) -> None:
        """Replace the fields of a stored prediction with those of `prediction`."""
        self._studio.call_sdk(lambda sdk: sdk.predictions.update(prediction_id, **prediction))

    def delete_prediction(self, prediction_id: int) -> None:
        """Delete one stored prediction."""
        self._studio.call_sdk(lambda sdk: sdk.predictions.delete(prediction_id))

    def clear_tasks(self, task_ids: Sequence[int]) -> None:
        """Delete every model's predictions for `task_ids`."""
        for batch in batched(task_ids, DELETE_BATCH_SIZE):
            self._studio.run_action(self._project, "delete_tasks_predictions", batch)

    def select_model_version(self, version: str) -> str | None:
        """Make the editor show `version` if none is selected. Return a message if it will not."""
        fields = ("show_collab_predictions", "model_version")
        project = self._studio.get_project(self._project, include=fields)
        location = f"in project {self._project}, under Settings, Annotation"
        if not project["show_collab_predictions"]:
            return f'To see them under Label All Tasks, turn on "Use predictions" {location}.'
        if not project["model_version"]:
            self._studio.update_project(self._project, model_version=version)
        elif (selected := project["model_version"]) != version:
            return f"Label All Tasks shows those of {selected!r}: choose {version!r} {location}."
        return None

    def _create_prediction(self, prediction: Json) -> None:
        self._studio.call_sdk(lambda sdk: sdk.predictions.create(**prediction))

    def _import_predictions(self, predictions: Any) -> int:
        reply = self._studio.call_sdk(
            lambda sdk: sdk.projects.import_predictions(self._project, request=predictions)
        )
        return reply.created or 0

    def _has_fast_import(self) -> bool:
        """Detect FAST_IMPORT_FLAG, which the API hides, by the wording of an import error."""
        try:
            self._import_predictions([{"task": 0, "result": []}])
        except StudioError as error:
            if error.status != 400:
                raise
            return "task ID 0 not found" in str(error)
        return False

"""The Label Studio API that bfal uses: projects, tasks, users and storages.

Projects and tasks are returned as JSON, which is also their form in webhooks.
"""

import json
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import batched, count
from typing import TYPE_CHECKING, Any

from ml_backend.json_objects import Json
from ml_backend.studio.session import READ_TIMEOUT_SECONDS, StudioError, StudioSession

if TYPE_CHECKING:
    from pydantic import BaseModel

__all__ = ["ANNOTATION_FIELDS", "IDS_PER_REQUEST", "StudioClient", "StudioError", "dump_model"]

# Ids are sent in the URL, and servers refuse a request line of more than about 4 kB.
IDS_PER_REQUEST = 200
PROJECTS_PER_PAGE = 100
IMPORT_TIMEOUT_SECONDS = 600
# Label Studio applies `include` to the fields inside annotations too.
ANNOTATION_FIELDS = (
    "data",
    "updated_at",
    "created_at",
    "annotations",
    "result",
    "was_cancelled",
    "completed_by",
    "lead_time",
    "parent_prediction",
    "bulk_created",
)


def dump_model(model: BaseModel) -> Json:
    """Convert one of the SDK's models to JSON."""
    # The SDK's types describe the Enterprise edition, so other servers' values may not match them.
    return model.model_dump(mode="json", exclude_unset=True, warnings=False)


class StudioClient(StudioSession):
    def get_project(self, project: int, *, include: Sequence[str] = ()) -> Json:
        """Return a project. With `include`, return only those fields, which avoids task counts."""
        options: Any = None
        if include:
            options = {"additional_query_parameters": {"include": ",".join(["id", *include])}}
        try:
            model = self.call_sdk(lambda sdk: sdk.projects.get(project, request_options=options))
        except StudioError as error:
            if error.status != 404:
                raise
            raise StudioError(f"Label Studio at {self.url} has no project {project}", 404) from None
        return dump_model(model)

    def get_label_config(self, project: int) -> str:
        """Return the project's labeling template as XML."""
        return str(self.get_project(project, include=["label_config"])["label_config"])

    def iter_projects(self) -> Iterator[Json]:
        """Yield the `id`, `title` and `description` of every project."""

        def fetch_page(number: int) -> Any:
            fields = "id,title,description"
            return self.call_sdk(
                lambda sdk: sdk.projects.list(
                    page=number, page_size=PROJECTS_PER_PAGE, include=fields
                )
            ).response

        # The SDK's own pager reads past the last page, which is HTTP 404.
        for page in map(fetch_page, count(1)):
            yield from map(dump_model, page.results)
            if not page.next:
                return

    def create_project(self, **fields: Any) -> int:
        """Create a project and return its id."""
        return int(self.call_sdk(lambda sdk: sdk.projects.create(**fields)).id)

    def update_project(self, project: int, **fields: Any) -> None:
        self.call_sdk(lambda sdk: sdk.projects.update(project, **fields))

    def list_users(self, *, timeout: int = READ_TIMEOUT_SECONDS) -> list[Json]:
        options: Any = {"timeout_in_seconds": timeout}
        users = self.call_sdk(lambda sdk: sdk.users.list(request_options=options))
        return [dump_model(user) for user in users]

    def list_local_storages(self, project: int) -> list[Json]:
        storages = self.call_sdk(lambda sdk: sdk.import_storage.local.list(project=project))
        return [dump_model(storage) for storage in storages]

    def add_local_storage(self, project: int, **fields: Any) -> None:
        self.call_sdk(lambda sdk: sdk.import_storage.local.create(project=project, **fields))

    def update_local_storage(self, storage: int, **fields: Any) -> None:
        self.call_sdk(lambda sdk: sdk.import_storage.local.update(storage, **fields))

    def iter_tasks(
        self,
        project: int,
        *,
        include: Sequence[str] = ("data",),
        updated_since: str | None = None,
        after_id: int = 0,
        ids: Sequence[int] | None = None,
        annotated: bool = False,
        model_version: str | None = None,
        page_size: int = 1000,
    ) -> Iterator[Json]:
        """Yield a project's tasks in order of id, with their URIs unresolved.

        Args:
            include: The fields of each task besides `id`.
            updated_since: The minimum `updated_at`, inclusive, on Label Studio's clock.
            after_id: Only tasks with a greater id are yielded.
            ids: If given, only these tasks are yielded.
            annotated: If true, only tasks with an annotation that is not a skip are yielded.
            model_version: If given, only tasks with a prediction whose version contains it.
        """
        filters = [_IS_ANNOTATED] if annotated else []
        if model_version:
            versions = [model_version]
            filters.append(_make_filter("predictions_model_versions", "contains", "List", versions))
        if updated_since:
            # Label Studio omits a zero fraction of a second, but its filters require one.
            timestamp = datetime.fromisoformat(updated_since).astimezone(UTC)
            value = timestamp.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            filters.append(_make_filter("updated_at", "greater_or_equal", "Datetime", value))
        if ids is None:
            yield from self._iter_filtered_tasks(project, include, filters, after_id, page_size)
            return
        for batch in batched(sorted(set(ids)), IDS_PER_REQUEST):
            in_batch = [*filters, _make_filter("id", "in_list", "Number", batch)]
            yield from self._iter_filtered_tasks(project, include, in_batch, after_id, page_size)

    def count_tasks(
        self, project: int, *, up_to_id: int | None = None, annotated: bool = False
    ) -> int:
        """Count the project's tasks, or those with `id <= up_to_id`, or the annotated ones."""
        filters = [_IS_ANNOTATED] if annotated else []
        if up_to_id is not None:
            filters.append(_make_filter("id", "less_or_equal", "Number", up_to_id))
        return int(self._fetch_task_page(project, filters=filters)["total"])

    def count_predictions(self, project: int) -> int:
        return int(self._fetch_task_page(project)["total_predictions"])

    def get_last_change(self, project: int) -> tuple[int, str]:
        """Return the task count and the latest `updated_at`, which is "" without tasks."""
        page = self._fetch_task_page(project, ["updated_at"], ordering="-tasks:updated_at")
        updated_at = page["tasks"][0]["updated_at"] if page["tasks"] else ""
        return page["total"], updated_at

    def sample_tasks(self, project: int, max_count: int) -> list[Json]:
        """Return up to `max_count` evenly spaced tasks, since a project may mix several sources."""
        task_count = self.count_tasks(project)
        page_numbers = sorted({1 + step * task_count // max_count for step in range(max_count)})
        pages = (self._fetch_task_page(project, ["data"], page=number) for number in page_numbers)
        return [task for page in pages for task in page["tasks"]]

    def import_tasks(self, project: int, data: Sequence[Json]) -> list[int]:
        """Create one task for each item of `data`, and return their ids in the same order."""
        tasks: Any = [{"data": item} for item in data]
        result: Any = self.call_sdk(
            lambda sdk: sdk.projects.import_tasks(project, request=tasks, return_task_ids=True)
        )
        # Editions other than Community import in the background, and return the job's id.
        if result.import_ is not None:
            result = self._wait_for_import(project, result.import_)
        return list(result.task_ids)

    def update_task(self, task: int, data: Json) -> None:
        self.call_sdk(lambda sdk: sdk.tasks.update(str(task), data=data))

    def delete_tasks(self, project: int, tasks: Sequence[int]) -> None:
        """Delete tasks with their annotations. Ids that do not exist are ignored."""
        for batch in batched(tasks, IDS_PER_REQUEST):
            self.run_action(project, "delete_tasks", batch)

    def run_action(self, project: int, action: str, tasks: Sequence[int]) -> None:
        """Run the Data Manager action named `action` on `tasks`."""
        selection: Any = {"all": False, "included": list(tasks)}
        # Label Studio would read an empty list as all tasks.
        if tasks:
            self.call_sdk(
                lambda sdk: sdk.actions.create(id=action, project=project, selected_items=selection)
            )

    def _wait_for_import(self, project: int, job_id: int) -> Any:
        """Poll a background import until it completes, and return the SDK's model of it."""
        deadline = time.monotonic() + IMPORT_TIMEOUT_SECONDS
        delay = 0.1
        while time.monotonic() < deadline:
            job = self.call_sdk(lambda sdk: sdk.projects.imports.get(project, job_id))
            if job.status == "completed":
                return job
            if job.status == "failed":
                raise StudioError(f"Label Studio failed to import tasks: {job.error}", 500)
            time.sleep(delay)
            delay = min(delay * 1.5, 2.0)
        raise StudioError(
            f"Label Studio has not finished import {job_id} of project {project} in "
            f"{IMPORT_TIMEOUT_SECONDS} s: are its background workers running?"
        )

    def _iter_filtered_tasks(
        self, project: int, include: Sequence[str], filters: list[Json], after_id: int, size: int
    ) -> Iterator[Json]:
        """Yield the matching tasks, paging by id so that a concurrent deletion skips none."""
        while True:
            cursor = _make_filter("id", "greater", "Number", after_id)
            page = self._fetch_task_page(project, include, filters=[*filters, cursor], size=size)
            yield from page["tasks"]
            if not page["tasks"] or len(page["tasks"]) >= page["total"]:
                return
            after_id = page["tasks"][-1]["id"]

    def _fetch_task_page(
        self,
        project: int,
        include: Sequence[str] = (),
        *,
        filters: Sequence[Json] = (),
        ordering: str = "tasks:id",
        page: int = 1,
        size: int = 1,
    ) -> Json:
        """Return one page of the task list: `tasks`, `total` and `total_predictions`.

        This bypasses the SDK's models, which take longer to build than the request takes.
        """
        query = {"filters": {"conjunction": "and", "items": filters}, "ordering": [ordering]}
        parameters = {
            "project": project,
            "query": json.dumps(query, separators=(",", ":")),
            "include": ",".join(["id", *include]),
            "page": page,
            "page_size": size,
            "resolve_uri": False,
            # Otherwise a listing can make Label Studio run the team's model on every task.
            "review": True,
        }
        if {"annotations", "predictions"} & set(include):
            parameters["fields"] = "all"
        return dict(self.get("/api/tasks/", params=parameters))


def _make_filter(field: str, operator: str, value_type: str, value: object) -> Json:
    """Return a Data Manager filter on a task's `field`."""
    name = f"filter:tasks:{field}"
    return {"filter": name, "operator": operator, "type": value_type, "value": value}


_IS_ANNOTATED = _make_filter("total_annotations", "greater", "Number", 0)

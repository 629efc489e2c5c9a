"""Serve Label Studio's webhook and ML backend protocol.

Label Studio calls /webhook and /setup inside an annotator's request. They run on asyncio's own
thread pool, since reads that wait for the learner can occupy all threads of the web framework.
"""

import asyncio
import logging
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Depends, HTTPException, Request

from ml_backend.errors import BfalError
from ml_backend.export.write_back import predict_tasks
from ml_backend.json_objects import Json, parse_json_object
from ml_backend.project import Backend, Project, UnknownProject
from ml_backend.studio.pair_template import is_pair_template
from ml_backend.studio.predictions import MODEL_VERSION
from ml_backend.web.auth import BackendDependency, limit_body_size, require_studio

logger = logging.getLogger(__name__)
router = APIRouter(include_in_schema=False)

# A bulk event is as large as its tasks. Polling picks up the changes in one that is refused.
MAX_BODY_BYTES = 4 * 2**20
# Label Studio sends all selected tasks in one request for predictions.
MAX_PREDICT_BODY_BYTES = 32 * 2**20


async def read_studio_body(request: Request, backend: BackendDependency) -> Json:
    """Check the credential, then read and parse the body. It holds tokens: never log it."""
    await _require_secret(request, backend)
    max_bytes = MAX_PREDICT_BODY_BYTES if request.url.path.endswith("/predict") else MAX_BODY_BYTES
    body = await limit_body_size(request, max_bytes).body()
    return parse_json_object(body, "the body")


StudioBody = Annotated[Json, Depends(read_studio_body)]


@router.get("/health")
async def get_health() -> Json:
    return {"status": "UP"}


@router.post("/webhook")
async def receive_event(
    event: StudioBody, backend: BackendDependency, background_tasks: BackgroundTasks
) -> Json:
    """Commit an event to the log and reply. The learner is woken only then, to spare the GIL."""
    if project := await asyncio.to_thread(_record_event, backend, event):
        background_tasks.add_task(asyncio.to_thread, project.wake_workers)
    return {"status": "ok"}


@router.post("/setup")
async def set_up_model(body: StudioBody, backend: BackendDependency, request: Request) -> Json:
    """Apply the model's options. Called when it is saved, and on each load of the labeling page."""
    project_id = _parse_project_id(body)
    try:
        await asyncio.to_thread(_set_up_project, backend, project_id, body, str(request.base_url))
    except BfalError as error:
        # Label Studio shows the admin only the HTTP status, and refers to this log.
        logger.warning("project %d: %s", project_id, error)
        raise
    return {"model_version": MODEL_VERSION}


@router.post("/predict")
def predict(body: StudioBody, backend: BackendDependency) -> Json:
    """Return a prediction for each task of a source project, and an empty one for any other."""
    match body.get("tasks"):
        case list(tasks) if all(isinstance(t, dict) and type(t.get("id")) is int for t in tasks):
            if projects := backend.list_projects_for_source(_parse_project_id(body)):
                return {"results": predict_tasks(projects[0], [task["id"] for task in tasks])}
            # A prediction on a pair would preselect the answer for the annotator.
            return {"results": [{"result": []} for _ in tasks]}
    raise BfalError("tasks must be a list of tasks, each with its id")


def _record_event(backend: Backend, event: Json) -> Project | None:
    """Record `event` in its pair project, and return that project, or None if it is not served."""
    project_id = _parse_project_id(event)
    if event.get("action") == "START_TRAINING":
        for pair_project in backend.list_projects_for_source(project_id):
            pair_project.refresh_source()
    try:
        project = backend.get_project(project_id)
    except UnknownProject:
        return None
    try:
        project.record_event(event)
    except AttributeError, LookupError, OverflowError, TypeError, ValueError:
        raise BfalError("the event is not in Label Studio's format") from None
    return project


def _set_up_project(backend: Backend, project_id: int, body: Json, base_url: str) -> None:
    """Apply the extra parameters in `body` to a pair project. A source project takes none."""
    params = parse_json_object(body.get("extra_params") or {}, "extra parameters")
    projects = backend.list_projects()
    is_served = any(project.id == project_id for project in projects)
    is_source = any(project.source_project == project_id for project in projects)
    if is_source and not params:
        return
    template = body.get("schema")
    if is_source or (
        not is_served and isinstance(template, str) and not is_pair_template(template)
    ):
        raise BfalError(
            f"project {project_id} is not a pair project, so bfal leaves it alone. For predictions "
            f"on it, run `bfal connect --source-project {project_id}` first, and then add the "
            "model with no extra parameters"
        )
    if params or not is_served:
        backend.apply_options(project_id, params, "model")
    url = None if backend.settings.public_url else base_url
    backend.get_project(project_id).record_setup_call(url)


async def _require_secret(request: Request, backend: Backend) -> None:
    """Raise 401 without the webhook secret, and log the remedy if the route is /setup."""
    try:
        await require_studio(request, backend)
    except HTTPException:
        if request.url.path.endswith("/setup"):
            logger.warning(
                "a model was set up with a wrong password or none: choose Basic Authentication, "
                "and give webhook_secret from secrets.json in the data directory as the password"
            )
        raise


def _parse_project_id(body: Json) -> int:
    """Return the id in `body["project"]`, which is an object or the text "ID.TIMESTAMP"."""
    project = body.get("project")
    text = str(project.get("id") if isinstance(project, dict) else project).partition(".")[0]
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise BfalError("the body names no project")
    return int(text)

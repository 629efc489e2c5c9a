"""Django middleware that restricts the local Label Studio, and adds bfal's scripts and routes."""

import json
import os
import posixpath
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings
from django.http import JsonResponse

from ml_backend.images.discovery import SUPPORTED_EXTENSION, has_image_signature
from ml_backend.images.urls import COPIES_DIRECTORY, build_local_url

Handler = Callable[[Any], Any]
MAX_ID_DIGITS = 18  # SQLite's integers have 64 bits

PAGE_DIRECTORY = Path(__file__).with_name("page")
SCRIPTS = ("common.js", "requests.js", "answers.js", "picker.js", "state.js", "prefetch.js")
PREFETCH_TASK_COUNT = 3
COPY_URL_PREFIX = build_local_url(f"{COPIES_DIRECTORY}/")


def restrict_requests(get_response: Handler) -> Handler:
    next_task_lock = threading.Lock()

    def handle_request(request: Any) -> Any:
        path = request.path_info
        if path.startswith("/heidi-tips"):
            return _make_error(404, "Tips are off: they would be fetched from the internet.")
        if path.startswith("/api/storages/export/localfiles") and request.method != "GET":
            return _make_error(403, "This Label Studio does not write to the folder of images.")
        # An image directory often contains documents too, which annotators must not read.
        if path.startswith("/data/local-files") and not _is_image(request.GET.get("d", "")):
            return _make_error(404, "Only images are served.")
        if path.startswith("/api/dm/actions") and request.GET.get("id") == "next_task":
            # Label Studio ignores task locks if the body has an ordering or a filter.
            if request.body and _is_pair_project(request.GET.get("project", "")):
                request._body = b"{}"
            # On SQLite, concurrent requests could otherwise get the same task.
            with next_task_lock:
                return get_response(request)
        return get_response(request)

    return handle_request


def is_id(text: str) -> bool:
    """Return whether `text` is a valid primary key."""
    return text.isdecimal() and len(text) <= MAX_ID_DIGITS


def _is_pair_project(project_id: str) -> bool:
    projects = apps.get_model("projects", "Project").objects
    pair_projects = projects.filter(label_config__contains='className="bfal"')
    return is_id(project_id) and bool(pair_projects.filter(pk=project_id).exists())


def _is_image(relative_path: str) -> bool:
    """Return whether a path below the document root is an image file that is not hidden."""
    path = Path(posixpath.normpath("/" + relative_path).lstrip("/"))
    if "\0" in relative_path or any(part.startswith(".") for part in path.parts):
        return False
    if SUPPORTED_EXTENSION.search(path.name):
        return True
    return has_image_signature(settings.LOCAL_FILES_DOCUMENT_ROOT / path)


def _make_error(status: int, detail: str) -> Any:
    return JsonResponse({"detail": detail}, status=status)


def add_scripts(get_response: Handler) -> Handler:
    """Create middleware that injects the files of PAGE_DIRECTORY into every HTML page."""
    script = b"".join((PAGE_DIRECTORY / name).read_bytes() for name in SCRIPTS)
    style = (PAGE_DIRECTORY / "page.css").read_bytes()
    head = b"<style>%s</style><script>(() => {%s})()</script></head>" % (style, script)

    def handle_request(request: Any) -> Any:
        response = get_response(request)
        if not response.streaming and response.get("Content-Type", "").startswith("text/html"):
            response.content = response.content.replace(b"</head>", head, 1)
            response["Content-Length"] = len(response.content)
        return response

    return handle_request


def cache_copies(get_response: Handler) -> Handler:
    """Create middleware that lets browsers cache image copies, which are named by content."""

    def handle_request(request: Any) -> Any:
        response = get_response(request)
        if response.status_code == 200 and _is_copy_url(request.get_full_path()):
            response["Cache-Control"] = "private, max-age=3600, immutable"
            del response["Vary"]  # The session cookie changes with every request.
        return response

    return handle_request


def add_routes(get_response: Handler) -> Handler:
    """Create middleware that serves /api/bfal/*, and redirects a login to the labeling page."""

    def handle_request(request: Any) -> Any:
        if request.path_info in ("/api/bfal/state", "/api/bfal/ahead"):
            if not request.user.is_authenticated:
                return JsonResponse({}, status=401)
            if request.path_info.endswith("ahead"):
                return JsonResponse({"images": _list_next_images(request.GET)})
            state = _read_state()
            if not _is_owner(request.user):
                state.pop("review_token", None)
            return JsonResponse(state, headers={"Cache-Control": "no-store"})
        response = get_response(request)
        is_login = request.path_info.startswith(("/user/signup", "/user/login"))
        has_default_target = is_login and response.get("Location") in ("/", "/projects/")
        if has_default_target and (project := _read_state().get("pair_project")):
            response["Location"] = f"/projects/{project}/data/?labeling=1"
        return response

    return handle_request


def _is_owner(user: Any) -> bool:
    """Return whether `user` is the account that `bfal up` created, and not an invited one."""
    organization = user.active_organization
    return organization is not None and bool(organization.created_by_id == user.id)


def _is_copy_url(url: object) -> bool:
    return isinstance(url, str) and url.startswith(COPY_URL_PREFIX) and "/../" not in url


def _list_next_images(query: Any) -> list[str]:
    """Return the cacheable image URLs of the tasks queued after `query["task"]`, locking none."""
    project = _read_state().get("pair_project")
    task = query.get("task", "")
    if query.get("project") != str(project) or not is_id(task):
        return []
    tasks = apps.get_model("tasks", "Task").objects
    queued = tasks.filter(project=project, id__gt=task, is_labeled=False).order_by("id")
    images = []
    for data in queued.values_list("data", flat=True)[:PREFETCH_TASK_COUNT]:
        examples = data.get("examples")
        images += [data.get("query"), data.get("sample")]
        images += examples if isinstance(examples, list) else []
    return list(filter(_is_copy_url, images))


def _read_state() -> dict[str, Any]:
    """Read the state that `bfal up` last published, which is empty before the first time."""
    try:
        return dict(json.loads(Path(os.environ["BFAL_STATE_FILE"]).read_text()))
    except FileNotFoundError:
        return {}

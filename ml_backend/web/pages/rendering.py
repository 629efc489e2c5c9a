"""Render templates and error pages, and serve their scripts and styles at content-hashed URLs."""

import hashlib
import logging
import math
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from ml_backend.embedding.text import find_text_model
from ml_backend.json_objects import replace_surrogates
from ml_backend.pool.metadata_table import UnknownMetadataError
from ml_backend.project import Project
from ml_backend.review.classes import RowArray
from ml_backend.review.selection import summarize_selection
from ml_backend.studio.projects import make_labeling_url, make_project_url
from ml_backend.web.auth import (
    CONTENT_SECURITY_POLICY,
    GuardedRoute,
    Handler,
    add_security_headers,
    get_sessions,
    is_signed_in,
)
from ml_backend.web.errors import build_json_error, describe_error
from ml_backend.web.templating import STATIC_DIRECTORY, templates

logger = logging.getLogger(__name__)

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)

MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
FILES = {
    path.name: path.read_bytes()
    for path in sorted(STATIC_DIRECTORY.iterdir())
    if path.suffix in MEDIA_TYPES
}
# One hash covers all files, since the scripts import each other by relative paths.
STATIC_URL = f"static/{hashlib.sha256(b''.join(FILES.values())).hexdigest()[:12]}"
CACHE_HEADERS = {"Cache-Control": "private, max-age=31536000, immutable"}

# A laptop shows this many without scrolling, so confirming a page confirms only visible images.
IMAGES_PER_PAGE = 40
FILTERED_PAGES = (
    "classes",
    "duplicates",
    "outliers",
    "junk",
    "map",
    "search",
    "suspects",
    "export",
)

PAGE_POLICY = f"{CONTENT_SECURITY_POLICY}; img-src 'self' data:; connect-src 'self'"

templates.globals["static"] = STATIC_URL


@router.get(f"/{STATIC_URL}/{{name}}")
async def get_asset(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404, "there is no such file")
    return Response(FILES[name], media_type=MEDIA_TYPES[Path(name).suffix], headers=CACHE_HEADERS)


class PageRoute(GuardedRoute):
    """A route that responds to any exception with an HTML page."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_with_error_page(request: Request) -> Response:
            try:
                return await handle(request)
            except Exception as error:
                if describe_error(error)[0] == 500:
                    logger.exception("the page %s failed", request.url.path)
                return render_error_page(request, error)

        return handle_with_error_page


async def handle_error(request: Request, error: Exception) -> Response:
    """Respond with an HTML page to a browser's navigation, and with JSON to any other request."""
    if request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
        return render_error_page(request, error)
    return add_security_headers(build_json_error(error))


def render_error_page(request: Request, error: Exception) -> Response:
    """Render the page for `error`, or the sign-in form if the request has no credential."""
    if not is_signed_in(request):
        return render_page(request, "sign_in.html", 401)
    status, detail = describe_error(error)
    if detail == "Not Found":
        detail = "there is no page at this address"
    if isinstance(error, UnknownMetadataError):
        parameters = request.query_params.multi_items()
        return render_page(
            request, "filter_error.html", status, detail=detail, parameters=parameters
        )
    back = request.url.path.endswith("/class")
    return render_page(request, "error.html", status, status=status, detail=detail, back=back)


def paginate_rows(rows: Sequence[int] | RowArray, page: int) -> dict[str, Any]:
    """Return the template values `rows`, `page` and `page_count` for one page of `rows`.

    A `page` past the end gives the last one, since an edit may have removed images.
    """
    page_count = max(math.ceil(len(rows) / IMAGES_PER_PAGE), 1)
    page = min(page, page_count)
    end = page * IMAGES_PER_PAGE
    page_rows = list(map(int, rows[end - IMAGES_PER_PAGE : end]))
    return {"rows": page_rows, "page": page, "page_count": page_count}


def create_page_router() -> APIRouter:
    return APIRouter(route_class=PageRoute, include_in_schema=False)


def render_page(request: Request, template: str, code: int = 200, /, **values: object) -> Response:
    """Render `template` with `values`, under a content security policy with a new nonce."""
    # Links are relative, so the pages work under whatever prefix a proxy gives them.
    root = "../" * (request.url.path.count("/") - 1) or "./"
    nonce = secrets.token_urlsafe(16)
    secret = "" if code == 401 else get_sessions(request).page_secret
    text = templates.get_template(template).render(root=root, nonce=nonce, secret=secret, **values)
    sources = f"'self' 'nonce-{nonce}'"
    policy = f"{PAGE_POLICY}; style-src {sources}; script-src {sources}"
    headers = {"Content-Security-Policy": policy}
    return add_security_headers(HTMLResponse(replace_surrogates(text), code, headers))


def render_project_page(
    request: Request,
    project: Project,
    template: str,
    /,
    where: Sequence[str] = (),
    **values: object,
) -> Response:
    """Render `template` with `values` and the variables that all pages of `project` use.

    `where` is the filter on metadata that the page has applied, and that its links keep.
    """
    where_query = "".join(f"&{urlencode({'where': condition})}" for condition in where)
    return render_page(
        request,
        template,
        pair_project=project.id,
        labeling_url=_get_labeling_url(request, project),
        list_tabs=partial(_list_tabs, project),
        where=list(where),
        where_query=where_query,
        keep_filter=lambda link: (
            f"{link}?{where_query[1:]}" if where and link in FILTERED_PAGES else link
        ),
        summarize_selection=partial(summarize_selection, project, where),
        pool=project.pool,
        noun="page" if project.options.pages == "mixed" else "pair",
        **values,
    )


def _list_tabs(project: Project) -> list[tuple[str, str, bool]]:
    """Return each tab's link, its title, and whether its page has anything to show."""
    snapshot = project.latest_snapshot
    has_classes = bool(snapshot.classes)
    # A search by example starts from an image, not from the tab.
    can_search = has_classes and bool(find_text_model(project.pool.final_model))
    return [
        ("./", "Overview", True),
        ("classes", "Classes", has_classes),
        ("map", "Map", has_classes),
        ("names", "Names", bool(project.namer.entries or project.namer.problem)),
        ("search", "Search", can_search),
        ("suspects", "Suspects", bool(snapshot.suspects)),
        ("audit", "Audit", has_classes),
        ("history", "History", bool(snapshot.joins or project.editor.get_revision())),
        ("export", "Export", has_classes),
    ]


def _get_labeling_url(request: Request, project: Project) -> str:
    """Return the URL at which the client of `request` can answer the project's questions."""
    studio = urlsplit(project.studio.url)
    # A colleague reaches this machine's Label Studio by the name that they reach bfal by.
    if studio.hostname in ("127.0.0.1", "localhost", "::1") and studio.port:
        host = request.url.netloc.removesuffix(f":{request.url.port}")
        studio = studio._replace(netloc=f"{host}:{studio.port}")
    # A stock Label Studio gives people pairs of their own only by way of "Label All Tasks".
    is_local_studio = (request.app.state.backend.settings.data_dir / "studio").is_dir()
    return (make_labeling_url if is_local_studio else make_project_url)(studio.geturl(), project.id)

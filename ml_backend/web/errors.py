"""Convert exceptions into HTTP status codes and messages."""

import errno

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from ml_backend.errors import BfalError, DiskFullError, ImageError
from ml_backend.json_objects import replace_surrogates
from ml_backend.pool.metadata_table import UnknownMetadataError
from ml_backend.project import NotReady, UnknownProject
from ml_backend.review.errors import (
    ConflictError,
    DependentEditsError,
    NotFoundError,
    StaleRevisionError,
)
from ml_backend.store import UnknownEditError
from ml_backend.studio.client import StudioError

STATUS_BY_ERROR_TYPE = (
    ((UnknownProject, UnknownEditError, NotFoundError), 404),
    ((NotReady, ConflictError, UnknownMetadataError), 409),
    ((StudioError, ImageError), 502),
    ((DiskFullError,), 507),
)


def describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status code and a one-line message for `error`."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        # FastAPI's default body echoes the input, however large.
        first = error.errors()[0]
        return 422, f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return 507, "the disk of bfal's data directory is full: free some space, and try again"
    if not isinstance(error, BfalError):
        return 500, "bfal failed. Its log has the cause"
    statuses = (status for types, status in STATUS_BY_ERROR_TYPE if isinstance(error, types))
    return next(statuses, 400), str(error)


async def handle_method_not_allowed(request: Request, error: Exception) -> JSONResponse:
    """Respond 405 with all methods of the path. Starlette lists only those of its first route."""
    allowed = {
        method.upper()
        for path, methods in request.app.openapi()["paths"].items()
        if compile_path(path)[0].match(request.url.path)
        for method in methods
    }
    headers = {"Allow": ", ".join(sorted(allowed))} if allowed else getattr(error, "headers", None)
    return JSONResponse({"detail": f"{request.method} is not allowed here"}, 405, headers)


def build_json_error(error: Exception) -> JSONResponse:
    """Build the API's response for `error`, with the ids of any conflicting edits."""
    status, detail = describe_error(error)
    body: dict[str, object] = {"detail": replace_surrogates(detail)}
    if isinstance(error, StaleRevisionError):
        body["changed_by"] = [edit.id for edit in error.edits]
    if isinstance(error, DependentEditsError):
        body["dependents"] = [{"id": edit.id, "summary": edit.summary} for edit in error.edits]
    return JSONResponse(body, status, getattr(error, "headers", None))

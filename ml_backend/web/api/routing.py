"""The dependencies, request bodies and error responses that all API routes share."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, field_validator

from ml_backend.project import Project
from ml_backend.review.errors import StaleRevisionError
from ml_backend.web.auth import BackendDependency, GuardedRoute

PROJECT_PATH = "/projects/{pair_project}"
MAX_OFFSET = 10**9
MAX_CONDITIONS = 100
WHERE_HELP = (
    "Keep only images with this metadata, as in plot=P03. Conditions on one column are "
    "alternatives, and those on different columns must all hold."
)
Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]
Limit = Annotated[int, Query(ge=1, le=1000)]


class Error(BaseModel):
    detail: str


class RequestBody(BaseModel):
    """A JSON body. Unknown fields are rejected, so that a misspelt one is not ignored."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_integers(cls, value: object) -> object:
        """Accept 2.0 for an integer, as JSON Schema does."""
        if isinstance(value, list):
            return [_coerce_integer(element) for element in value]
        return _coerce_integer(value)


class EditBody(RequestBody):
    """The body of an edit."""

    revision: int | None = Field(
        None,
        ge=0,
        description="The header X-Bfal-Revision of the classes that the edit is based on. It is "
        "refused if a later edit changed the same classes or images.",
    )
    own_edits: list[int] = Field([], max_length=1000, description="Later edits to allow.")

    def apply_edit[T](self, project: Project, edit: Callable[[int | None], T]) -> T:
        """Call `edit` with `revision`, or with the current one if only `own_edits` conflict."""
        current_revision = project.editor.get_revision()
        try:
            return edit(self.revision)
        except StaleRevisionError as error:
            if not error.edits or any(later.id not in self.own_edits for later in error.edits):
                raise
        return edit(current_revision)


def _coerce_integer(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Error, "description": description}
    for status, description in {
        400: "The request cannot be read.",
        401: "The token is missing or wrong.",
        404: "There is no such project, class, image or edit.",
        409: "The request conflicts with the current state, as when there are no classes yet.",
        413: "The body is too large.",
        415: "The file is not an image that bfal can read.",
        422: "A parameter or a field of the body is not valid.",
        502: "Label Studio, or an image's server, failed.",
        507: "The disk is full. Nothing was changed, and reading still works.",
    }.items()
}


def create_api_router(tag: str) -> APIRouter:
    """Create a router for authenticated routes under /api, listed under `tag` in the schema."""
    return APIRouter(
        prefix="/api",
        tags=[tag],
        route_class=GuardedRoute,
        # Only for the schema: GuardedRoute does the checking.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses=ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )


def describe_file_response(*media_types: str) -> dict[str, Any]:
    """Return the route arguments that document a response with a file of `media_types`."""
    content: dict[str, Any] = {media_type: {} for media_type in media_types}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def get_project(
    backend: BackendDependency,
    pair_project: Annotated[int, Path(description="The pair project's id in Label Studio.")],
) -> Project:
    return backend.get_project(pair_project)


ProjectDependency = Annotated[Project, Depends(get_project)]

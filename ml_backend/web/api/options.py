"""Routes that read and change the options that an admin can set while a project runs."""

from typing import Literal

from pydantic import BaseModel, Field

from ml_backend.errors import BfalError
from ml_backend.review.errors import ConflictError
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    ProjectDependency,
    RequestBody,
    create_api_router,
)
from ml_backend.web.auth import BackendDependency

router = create_api_router("Status")


class OptionChanges(RequestBody):
    pages: Literal["pairs", "mixed"] = Field(
        "pairs", description="mixed adds lineups and sheets of several images."
    )
    target: float | None = Field(
        None, gt=0, le=1, description="The estimated accuracy at which to stop. null removes it."
    )


class CurrentOptions(BaseModel):
    pages: str
    target: float | None


@router.get(f"{PROJECT_PATH}/options")
def get_options(project: ProjectDependency) -> CurrentOptions:
    """Get the options `pages` and `target`."""
    return CurrentOptions(pages=project.options.pages, target=project.options.target)


@router.patch(f"{PROJECT_PATH}/options")
def change_options(
    project: ProjectDependency, backend: BackendDependency, body: OptionChanges
) -> CurrentOptions:
    """Change the options in the body, and keep the others. A restart keeps them too."""
    try:
        backend.change_options(project.id, body.model_dump(exclude_unset=True))
    except BfalError as error:
        if type(error) is not BfalError:
            raise
        raise ConflictError(str(error)) from None  # with another option, such as `strategy`
    return get_options(project)

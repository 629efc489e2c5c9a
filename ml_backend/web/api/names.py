"""Routes that list the catalogue, and search the pool."""

from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from ml_backend.embedding.text import MAX_TEXT_LENGTH
from ml_backend.export.labels import LabelLookup
from ml_backend.review import class_edits, search
from ml_backend.web.api.classes import ClassesDependency, ClassMember, get_member_fields
from ml_backend.web.api.edits import EditDetails
from ml_backend.web.api.routing import PROJECT_PATH, Limit, ProjectDependency, create_api_router

router = create_api_router("Names and search")


class CatalogueName(BaseModel):
    name: str
    description: str
    classes: list[int] = Field(description="The ids of the classes with this name.")
    suggested_for: list[int] = Field(description="Unnamed classes whose first suggestion it is.")


class AcceptedNames(EditDetails):
    names: dict[int, str] = Field(description="By class id.")


class SearchResult(ClassMember):
    class_id: int
    class_name: str | None
    score: float = Field(description="The cosine similarity to the query.")


class TextSearchStatus(BaseModel):
    ready: bool
    detail: str | None = Field(description="Why it is not ready.")


@router.get(f"{PROJECT_PATH}/catalogue")
def list_catalogue(project: ProjectDependency, classes: ClassesDependency) -> list[CatalogueName]:
    """List the catalogue's names, each with the classes that have it or are offered it."""
    return [
        CatalogueName(**usage._asdict()) for usage in search.get_catalogue_usage(project, classes)
    ]


@router.post(f"{PROJECT_PATH}/catalogue/accept")
def accept_names(project: ProjectDependency) -> AcceptedNames:
    """Accept every confident suggestion, as one edit. The response is 409 if there is none."""
    edit, names = class_edits.accept_confident_names(project)
    return AcceptedNames(**edit._asdict(), names=names)


@router.get(f"{PROJECT_PATH}/search")
def search_by_text(
    project: ProjectDependency,
    classes: ClassesDependency,
    text: Annotated[str, Query(min_length=1, max_length=MAX_TEXT_LENGTH)],
    limit: Limit = 100,
) -> list[SearchResult]:
    """List the images that match a text best. The response is 409 without the text model."""
    return _describe_hits(project, classes, search.search_by_text(project, classes, text, limit))


@router.post(f"{PROJECT_PATH}/search/download")
def download_text_model(project: ProjectDependency) -> TextSearchStatus:
    """Start downloading the text model, unless it is cached."""
    project.namer.request_text_model()
    error = search.get_text_search_error(project)
    return TextSearchStatus(ready=error is None, detail=str(error) if error else None)


@router.get(f"{PROJECT_PATH}/images/{{task_id}}/similar")
def search_by_example(
    project: ProjectDependency, classes: ClassesDependency, task_id: int, limit: Limit = 100
) -> list[SearchResult]:
    """List the images that are most similar to this one, including itself."""
    return _describe_hits(
        project, classes, search.search_by_example(project, classes, task_id, limit)
    )


def _describe_hits(
    project: ProjectDependency, classes: ClassesDependency, hits: list[search.SearchHit]
) -> list[SearchResult]:
    lookup = LabelLookup(classes.snapshot)
    return [
        SearchResult(**get_member_fields(project, lookup, row), score=round(score, 4))
        for row, score in hits
    ]

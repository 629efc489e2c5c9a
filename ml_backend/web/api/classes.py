"""Routes that list and name classes, and list their images and suspect labels."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from operator import not_
from typing import Annotated, Any

from fastapi import Depends, Query, Response
from pydantic import BaseModel, Field

from ml_backend.export.labels import LabelLookup, Source
from ml_backend.pool.class_catalogue import MAX_NAME_LENGTH
from ml_backend.review import corrections
from ml_backend.review.class_list import ClassOrder, find_tiny_class_ids, sort_classes
from ml_backend.review.classes import (
    ClassOverview,
    ClassSummary,
    MemberOrder,
    filter_class_overview,
    find_suspects,
    get_class_overview,
)
from ml_backend.review.parents import get_class_parents
from ml_backend.review.search import get_name_suggestions
from ml_backend.web.api.routing import (
    MAX_CONDITIONS,
    PROJECT_PATH,
    WHERE_HELP,
    EditBody,
    Limit,
    Offset,
    ProjectDependency,
    create_api_router,
)

router = create_api_router("Classes")

SORT_HELP = (
    "By default, by id. size: largest first. similarity: similar classes are adjacent. precision, "
    "doubt: the lowest estimated precision, or mean confidence, first."
)
ClassName = Annotated[str, Field(max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]*$")]


def _get_classes(project: ProjectDependency, response: Response) -> ClassOverview:
    classes = get_class_overview(project)
    response.headers["X-Bfal-Revision"] = str(classes.snapshot.revision)
    return classes


def _get_conditions(
    where: Annotated[list[str], Query(max_length=MAX_CONDITIONS, description=WHERE_HELP)] = [],  # noqa: B006
) -> list[str]:
    return [condition for condition in where if condition.strip()]  # A form sends empty fields.


ClassesDependency = Annotated[ClassOverview, Depends(_get_classes)]
WhereDependency = Annotated[list[str], Depends(_get_conditions)]


class RenameBody(EditBody):
    name: ClassName = Field(
        description="One line. An empty one removes the name.",
        examples=["Granny Smith"],
    )


@dataclass(frozen=True)
class ClassDetails(ClassSummary):
    suggestions: list[str]  # the model's suggested names for an unnamed class, best first
    parent_name: str | None
    tiny: bool  # unnamed and of one or two images, so it needs no name yet


@dataclass(frozen=True)
class RenamedClass(ClassDetails):
    edit: int | None  # the id of the edit, or None if nothing changed


class ImageLocation(BaseModel):
    task_id: int
    image: str
    region_id: str | None = Field(None, description="For a region.", exclude_if=not_)
    image_id: int | None = Field(
        None,
        description="For a region: what other routes take instead of a task id.",
        exclude_if=not_,
    )


class ClassMember(ImageLocation):
    confidence: float
    source: Source


class SuspectLabel(ImageLocation):
    chance: float = Field(description="The probability that the imported label is wrong.")
    imported_as: str
    class_id: int | None = Field(description="The class that this name stands for.")
    better_class_id: int | None
    better_class_name: str | None


def get_location_fields(project: ProjectDependency, row: int) -> dict[str, Any]:
    """Return the fields of `ImageLocation` for a row of the pool."""
    image = project.pool.get_task_id(row)
    task_id, region = project.pool.get_origin(image)
    fields = {"task_id": task_id, "image": project.pool.get_url(row)}
    return fields | ({"region_id": region, "image_id": image} if region else {})


def get_member_fields(project: ProjectDependency, lookup: LabelLookup, row: int) -> dict[str, Any]:
    """Return the fields of the label of `row`, with those of its `ImageLocation`."""
    return lookup.get_label(0, "", row)._asdict() | get_location_fields(project, row)


def _describe_classes(
    project: ProjectDependency, classes: ClassOverview, summaries: Iterable[ClassSummary]
) -> list[ClassDetails]:
    suggestions = get_name_suggestions(project, classes)
    parents = get_class_parents(project, classes.snapshot)
    tiny_ids = find_tiny_class_ids(project, classes)
    return [
        ClassDetails(
            **asdict(summary),
            suggestions=suggestions.get(summary.id, []),
            parent_name=parents.get(summary.id),
            tiny=summary.id in tiny_ids,
        )
        for summary in summaries
    ]


def _describe_class(
    project: ProjectDependency, classes: ClassOverview, class_id: int, where: Sequence[str] = ()
) -> ClassDetails:
    summary = filter_class_overview(project, classes, where).get_summary(class_id)
    return _describe_classes(project, classes, [summary])[0]


@router.get(f"{PROJECT_PATH}/classes")
def list_classes(
    project: ProjectDependency,
    classes: ClassesDependency,
    where: WhereDependency,
    sort: Annotated[ClassOrder | None, Query(description=SORT_HELP)] = None,
) -> list[ClassDetails]:
    """List all classes. `namesakes` are the ids of other classes with the same name."""
    selection = filter_class_overview(project, classes, where)
    summaries = sort_classes(project, selection, sort) if sort else selection.summaries.values()
    return _describe_classes(project, classes, summaries)


@router.get(f"{PROJECT_PATH}/classes/{{class_id}}")
def get_class(
    project: ProjectDependency, classes: ClassesDependency, class_id: int, where: WhereDependency
) -> ClassDetails:
    """Get one class."""
    return _describe_class(project, classes, class_id, where)


@router.patch(f"{PROJECT_PATH}/classes/{{class_id}}")
def name_class(project: ProjectDependency, class_id: int, body: RenameBody) -> RenamedClass:
    """Name a class. Giving two classes one name does not merge them."""
    edit = body.apply_edit(project, partial(corrections.rename_class, project, class_id, body.name))
    return RenamedClass(
        **asdict(_describe_class(project, get_class_overview(project), class_id)),
        edit=edit.id if edit else None,
    )


@router.get(f"{PROJECT_PATH}/classes/{{class_id}}/images")
def list_members(
    project: ProjectDependency,
    classes: ClassesDependency,
    class_id: int,
    where: WhereDependency,
    order: Annotated[
        MemberOrder,
        Query(
            description="typical: all, by descending confidence. doubtful: those that nobody has "
            "checked, by ascending confidence. confirmed: those that a person confirmed."
        ),
    ] = "typical",
    offset: Offset = 0,
    limit: Limit = 100,
) -> list[ClassMember]:
    """List the images of a class. Identical files are listed once."""
    lookup = LabelLookup(classes.snapshot)
    selection = filter_class_overview(project, classes, where)
    rows = selection.get_rows(class_id, order)[offset : offset + limit].tolist()
    return [ClassMember(**get_member_fields(project, lookup, row)) for row in rows]


@router.get(f"{PROJECT_PATH}/suspects")
def list_suspects(
    project: ProjectDependency,
    classes: ClassesDependency,
    where: WhereDependency,
    offset: Offset = 0,
    limit: Limit = 100,
) -> list[SuspectLabel]:
    """List the unchecked imported labels that may be wrong, the most probable errors first.

    Move the image to `better_class_id` to accept that class, or to `class_id` to keep its label.
    """
    suspects, _ = find_suspects(
        classes, offset, limit, filter_class_overview(project, classes, where)
    )
    names = {summary.id: summary.name for summary in classes.summaries.values()}
    return [
        SuspectLabel(
            **get_location_fields(project, suspect.row),
            chance=suspect.error_probability,
            imported_as=suspect.imported_as,
            class_id=suspect.class_id,
            better_class_id=suspect.better_id,
            better_class_name=names[suspect.better_id] if suspect.better_id else None,
        )
        for suspect in suspects
    ]

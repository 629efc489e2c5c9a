"""Routes that divide a class."""

from functools import partial
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from bfal_core.division import MAX_PARTS
from ml_backend.review import division
from ml_backend.web.api.classes import ClassesDependency
from ml_backend.web.api.edits import MAX_IMAGES_PER_EDIT, EditDetails
from ml_backend.web.api.routing import PROJECT_PATH, EditBody, ProjectDependency, create_api_router

router = create_api_router("Corrections")

Examples = Annotated[list[int], Field(min_length=1, max_length=MAX_IMAGES_PER_EDIT)]
SubgroupCount = Annotated[int, Query(ge=2, le=MAX_PARTS)]


class DivisionBody(EditBody):
    parts: list[Examples] = Field(
        min_length=1,
        max_length=MAX_PARTS - 1,
        description="For each new class, the task ids of a few examples.",
        examples=[[[17, 23, 41]]],
    )
    remaining: list[int] = Field(
        [],
        max_length=MAX_IMAGES_PER_EDIT,
        description="Examples of the part that keeps the class's id and name.",
    )


class Division(EditDetails):
    class_ids: list[int] = Field(description="The new class of each of `parts`.")


class Subgroup(BaseModel):
    size: int
    images: list[int] = Field(description="The task ids of its most distinctive images.")


@router.get(f"{PROJECT_PATH}/classes/{{class_id}}/subgroups")
def list_subgroups(
    project: ProjectDependency,
    classes: ClassesDependency,
    class_id: int,
    count: SubgroupCount = division.DEFAULT_SUBGROUP_COUNT,
) -> list[Subgroup]:
    """Propose up to `count` subgroups of similar images in a class, the largest first."""
    return [
        Subgroup(size=size, images=list(map(project.pool.get_task_id, rows)))
        for size, rows in division.propose_subgroups(project, classes, class_id, count)
    ]


@router.post(f"{PROJECT_PATH}/classes/{{class_id}}/divide")
def divide_class(project: ProjectDependency, class_id: int, body: DivisionBody) -> Division:
    """Divide a class, given examples of its parts.

    Its other images stop being confirmed, and annotators are asked which part they are in.
    """
    divide = partial(division.divide_class, project, class_id, body.parts, body.remaining)
    edit, class_ids = body.apply_edit(project, divide)
    return Division(**edit._asdict(), class_ids=class_ids)

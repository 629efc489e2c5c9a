"""Routes that correct classes, and undo corrections."""

from datetime import datetime
from functools import partial
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from ml_backend.review import corrections
from ml_backend.store import Edit
from ml_backend.web.api.classes import ClassName
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    EditBody,
    Limit,
    Offset,
    ProjectDependency,
    create_api_router,
)

router = create_api_router("Corrections")

MAX_IMAGES_PER_EDIT = 1000
MAX_CLASSES_PER_EDIT = 1000
ClassIds = Annotated[list[int], Field(min_length=1, max_length=MAX_CLASSES_PER_EDIT)]


class ImagesBody(EditBody):
    images: list[int] = Field(
        min_length=1, max_length=MAX_IMAGES_PER_EDIT, description="Task ids.", examples=[[17, 23]]
    )


class NewClassBody(ImagesBody):
    name: ClassName = Field("", description="The new class's name, if it is to have one.")


class MergeBody(EditBody):
    other: int | ClassIds = Field(description="The other class's id, or several.", examples=[2])


class EditDetails(BaseModel):
    id: int
    action: str
    summary: str
    at: datetime
    undone: bool
    relabelled: int = Field(
        description="Other images whose label the edit changed. Once undone: all that the undo did."
    )


class ListedEdit(EditDetails):
    answers_against: int = Field(description="Later answers that contradict it. It holds anyway.")


class ClassEdit(EditDetails):
    class_id: int = Field(description="The class that the images are in now.")


def describe_edit(edit: Edit) -> EditDetails:
    return EditDetails.model_validate(edit._asdict())


def _describe_class_edit(edit: Edit, class_id: int) -> ClassEdit:
    return ClassEdit(**edit._asdict(), class_id=class_id)


@router.post(f"{PROJECT_PATH}/classes/{{class_id}}/merge")
def merge_classes(project: ProjectDependency, class_id: int, body: MergeBody) -> ClassEdit:
    """Merge classes, keeping the id and name of the largest named one, or else of the largest."""
    other_ids = body.other if isinstance(body.other, list) else [body.other]
    merge = partial(corrections.merge_classes, project, [class_id, *dict.fromkeys(other_ids)])
    return _describe_class_edit(*body.apply_edit(project, merge))


@router.post(f"{PROJECT_PATH}/classes/{{class_id}}/images")
def move_images(project: ProjectDependency, class_id: int, body: ImagesBody) -> ClassEdit:
    """Move images into a class. For those that are in it already, this confirms them."""
    move = partial(corrections.move_images, project, body.images, class_id)
    return _describe_class_edit(body.apply_edit(project, move), class_id)


@router.post(f"{PROJECT_PATH}/classes")
def split_off(project: ProjectDependency, body: NewClassBody) -> ClassEdit:
    """Create a class from these images. Similar inferred images may be relabelled too."""
    split = partial(corrections.split_images, project, body.images, name=body.name)
    return _describe_class_edit(*body.apply_edit(project, split))


@router.post(f"{PROJECT_PATH}/junk")
def mark_junk(project: ProjectDependency, body: ImagesBody) -> EditDetails:
    """Mark images as junk. They get no class, and no further question shows them."""
    mark = partial(corrections.mark_junk, project, body.images)
    return describe_edit(body.apply_edit(project, mark))


@router.post(f"{PROJECT_PATH}/annotators/{{annotator_id}}/set-aside")
def set_aside(project: ProjectDependency, annotator_id: int) -> EditDetails:
    """Stop counting a person's answers, earlier and later ones, until this edit is undone."""
    return describe_edit(corrections.exclude_annotator(project, annotator_id))


@router.get(f"{PROJECT_PATH}/edits")
def list_edits(
    project: ProjectDependency,
    offset: Offset = 0,
    limit: Limit = 100,
) -> list[ListedEdit]:
    """List all edits, newest first."""
    dispute_counts = project.editor.count_disputes()
    return [
        ListedEdit(**edit._asdict(), answers_against=dispute_counts.get(edit.id, 0))
        for edit in project.editor.list_edits(limit, offset)
    ]


@router.post(f"{PROJECT_PATH}/edits/{{edit_id}}/keep-labels")
def keep_labels(project: ProjectDependency, edit_id: int) -> EditDetails:
    """Return the other images that an edit relabelled to their earlier classes.

    This is a new edit. The images stay inferred, and the original edit stays in force.
    """
    return describe_edit(corrections.keep_labels(project, edit_id))


@router.post(f"{PROJECT_PATH}/edits/{{edit_id}}/undo")
def undo_edit(
    project: ProjectDependency,
    edit_id: int,
    with_dependents: Annotated[
        bool, Query(description="Also undo the later edits that depend on it.")
    ] = False,
) -> EditDetails:
    """Undo an edit, as if it had never been made.

    If later edits depend on it, the response is 409 and lists them as `dependents`.
    """
    return describe_edit(corrections.undo_edit(project, edit_id, with_dependents))

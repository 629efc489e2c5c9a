"""Routes for many classes: parents, likely duplicates, outliers and junk."""

from functools import partial

from pydantic import BaseModel, Field

from ml_backend.review import class_edits, parents
from ml_backend.review.class_list import find_duplicate_classes, list_junk_rows
from ml_backend.review.class_similarity import find_outliers
from ml_backend.web.api.classes import (
    ClassesDependency,
    ClassName,
    ImageLocation,
    get_location_fields,
)
from ml_backend.web.api.edits import ClassIds, EditDetails, ImagesBody, describe_edit
from ml_backend.web.api.routing import (
    PROJECT_PATH,
    EditBody,
    Limit,
    Offset,
    ProjectDependency,
    create_api_router,
)

router = create_api_router("Parents, duplicates, outliers and junk")


class ParentBody(EditBody):
    classes: ClassIds = Field(description="Class ids.", examples=[[1, 2]])
    name: ClassName = Field(description="An empty one removes their parent.", examples=["grasses"])


class SeparateBody(EditBody):
    other: int = Field(description="The other class's id.", examples=[2])


class ParentClass(BaseModel):
    name: str
    classes: list[int]
    size: int = Field(description="The number of images in `classes`.")


class DuplicateClasses(BaseModel):
    classes: tuple[int, int]
    chance: float | None = Field(description="Null if they have the same name.")


class OutlierImage(ImageLocation):
    distance: float = Field(description="To the nearest class, relative to the pool's median.")
    class_id: int
    nearest_class_id: int | None = Field(description="The nearest class other than its own.")


@router.get(f"{PROJECT_PATH}/parents")
def list_parents(project: ProjectDependency, classes: ClassesDependency) -> list[ParentClass]:
    """List the parent classes by name, each with the ids of its classes."""
    groups: dict[str, ParentClass] = {}
    for class_id, name in parents.get_class_parents(project, classes.snapshot).items():
        if summary := classes.summaries.get(class_id):
            group = groups.setdefault(name, ParentClass(name=name, classes=[], size=0))
            group.classes.append(class_id)
            group.size += summary.size
    return [groups[name] for name in sorted(groups)]


@router.post(f"{PROJECT_PATH}/parents")
def set_parent(project: ProjectDependency, body: ParentBody) -> EditDetails:
    """Group classes under a parent class. They stay separate classes, and no label changes."""
    edit = partial(parents.set_parent, project, body.classes, body.name)
    return describe_edit(body.apply_edit(project, edit))


@router.get(f"{PROJECT_PATH}/duplicates")
def list_duplicates(
    project: ProjectDependency, classes: ClassesDependency
) -> list[DuplicateClasses]:
    """List the pairs of classes that may be one, the likeliest first. Merge or separate each."""
    return [
        DuplicateClasses(classes=(first, second), chance=probability)
        for first, second, probability in find_duplicate_classes(project, classes)
    ]


@router.post(f"{PROJECT_PATH}/classes/{{class_id}}/separate")
def separate_classes(project: ProjectDependency, class_id: int, body: SeparateBody) -> EditDetails:
    """Mark two classes as different. They leave the duplicates, and no answer joins them."""
    edit = partial(class_edits.separate_classes, project, class_id, body.other)
    return describe_edit(body.apply_edit(project, edit))


@router.get(f"{PROJECT_PATH}/outliers")
def list_outliers(
    project: ProjectDependency, classes: ClassesDependency, offset: Offset = 0, limit: Limit = 100
) -> list[OutlierImage]:
    """List the unchecked images that are far from every class, the farthest first.

    An image leaves the list when it is confirmed, moved, split off or marked as junk.
    """
    return [
        OutlierImage(
            **get_location_fields(project, outlier.row),
            distance=outlier.distance,
            class_id=outlier.class_id,
            nearest_class_id=outlier.nearest_id,
        )
        for outlier in find_outliers(project, classes)[offset : offset + limit]
    ]


@router.get(f"{PROJECT_PATH}/junk")
def list_junk(
    project: ProjectDependency, classes: ClassesDependency, offset: Offset = 0, limit: Limit = 100
) -> list[ImageLocation]:
    """List the images that are marked as junk. Identical files are listed once."""
    rows = list_junk_rows(project, classes.snapshot)[offset : offset + limit]
    return [ImageLocation(**get_location_fields(project, row)) for row in rows]


@router.post(f"{PROJECT_PATH}/junk/restore")
def restore_junk(project: ProjectDependency, body: ImagesBody) -> EditDetails:
    """Return junk images to the pool. Their earlier answers count again."""
    edit = partial(class_edits.restore_junk, project, body.images)
    return describe_edit(body.apply_edit(project, edit))

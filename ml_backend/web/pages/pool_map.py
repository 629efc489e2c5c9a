"""The map's page, and the partial pages that its script loads."""

from typing import Annotated

from fastapi import Query, Request, Response

from ml_backend.review.classes import get_class_overview
from ml_backend.review.selection import select_images
from ml_backend.web.api.classes import WhereDependency
from ml_backend.web.api.edits import MAX_IMAGES_PER_EDIT
from ml_backend.web.api.routing import PROJECT_PATH, ProjectDependency
from ml_backend.web.pages.rendering import IMAGES_PER_PAGE, create_page_router, render_project_page

router = create_page_router()


@router.get(f"{PROJECT_PATH}/map")
def show_map(request: Request, project: ProjectDependency, where: WhereDependency) -> Response:
    """Render the frame of the map. Its script loads the points from the API."""
    return render_project_page(
        request,
        project,
        "map.html",
        classes=select_images(project, where),
        where=where,
        batch_size=IMAGES_PER_PAGE,
        max_edit_size=MAX_IMAGES_PER_EDIT,
    )


@router.get(f"{PROJECT_PATH}/map-columns")
def show_map_columns(request: Request, project: ProjectDependency) -> Response:
    """Render the metadata columns as options. The page does not wait for a large table."""
    columns = project.metadata.get_table().columns
    return render_project_page(request, project, "map_columns.html", columns=columns)


@router.get(f"{PROJECT_PATH}/map-tiles")
def show_map_tiles(
    request: Request,
    project: ProjectDependency,
    image: Annotated[list[int], Query(max_length=IMAGES_PER_PAGE)],
) -> Response:
    """Render a tile for each of the images that has a class."""
    classes = get_class_overview(project, recent=True)
    rows = list(filter(classes.get_summary_for_row, map(project.pool.get_row_for_task, image)))
    return render_project_page(request, project, "map_tiles.html", classes=classes, rows=rows)

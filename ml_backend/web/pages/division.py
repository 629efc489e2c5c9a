"""The page on which an admin chooses the examples that divide a class."""

from typing import Annotated

from fastapi import Query, Request, Response

from bfal_core.division import MAX_PARTS
from ml_backend.review import division
from ml_backend.review.classes import get_class_overview
from ml_backend.web.api.division import SubgroupCount
from ml_backend.web.api.routing import PROJECT_PATH, ProjectDependency
from ml_backend.web.pages.rendering import create_page_router, paginate_rows, render_project_page

router = create_page_router()


@router.get(f"{PROJECT_PATH}/divide")
def show_division(
    request: Request,
    project: ProjectDependency,
    id: int,
    subgroups: SubgroupCount = division.DEFAULT_SUBGROUP_COUNT,
    page: Annotated[int | None, Query(ge=1)] = None,
) -> Response:
    """Render examples of a class's proposed subgroups or, with `page`, a page of all its images."""
    classes = get_class_overview(project, recent=True)
    groups = [] if page else division.propose_subgroups(project, classes, id, subgroups)
    rows = [] if groups else sorted(classes.get_rows(id, "typical").tolist())
    return render_project_page(
        request,
        project,
        "divide.html",
        classes=classes,
        summary=classes.get_summary(id),
        groups=groups,
        subgroup_count=subgroups,
        max_parts=MAX_PARTS,
        **paginate_rows(rows, page or 1),
    )

"""The list of classes, and the pages beside it: likely duplicates, outliers and junk."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response

from ml_backend.project import Project
from ml_backend.review.class_list import (
    ClassOrder,
    find_duplicate_classes,
    find_tiny_class_ids,
    list_junk_rows,
    sort_classes,
)
from ml_backend.review.class_quality import get_class_qualities
from ml_backend.review.class_similarity import find_outliers
from ml_backend.review.classes import ClassOverview, filter_class_overview, get_class_overview
from ml_backend.review.parents import list_parent_names
from ml_backend.review.search import get_confident_names
from ml_backend.review.selection import select_images
from ml_backend.web.api.classes import WhereDependency
from ml_backend.web.api.routing import PROJECT_PATH, ProjectDependency
from ml_backend.web.pages.classes import DECISIONS_PER_PAGE, get_filtered_classes, matches_query
from ml_backend.web.pages.rendering import create_page_router, paginate_rows, render_project_page

router = create_page_router()

# The classes that a laptop's screen shows in each view. The rest are loaded after it is drawn.
FIRST_BATCH_SIZES = {"grid": 30, "rows": 6}
DuplicatePair = tuple[int, int, float | None]  # as `find_duplicate_classes` returns them
ListView = Literal["grid", "rows"]


@router.get(f"{PROJECT_PATH}/classes")
def show_classes(
    request: Request,
    project: ProjectDependency,
    where: WhereDependency,
    sort: ClassOrder = "size",
    view: ListView = "grid",
    q: str = "",
    unnamed: bool = False,
) -> Response:
    """Render the first batch of the classes that match `q` and have images that pass `where`."""
    classes, values = _get_list_values(project, where)
    parents = values["parents"]
    folded_query = q.strip().casefold()
    # The page gets all ids, so that renaming and merging do not reorder the later batches.
    ids = [
        summary.id
        for summary in sort_classes(project, classes, sort)
        if matches_query(summary, q) or folded_query in parents.get(summary.id, "").casefold()
        if not (unnamed and summary.name)
    ]
    tiny_ids = set() if folded_query else values["tiny_ids"]
    main_ids = [class_id for class_id in ids if class_id not in tiny_ids]
    return render_project_page(
        request,
        project,
        "classes.html",
        shown=main_ids[: FIRST_BATCH_SIZES[view]],
        later=main_ids[FIRST_BATCH_SIZES[view] :],
        tiny_classes=[classes.summaries[class_id] for class_id in ids if class_id in tiny_ids],
        sort=sort,
        view=view,
        q=q,
        unnamed=unnamed,
        inline=True,
        **values,
    )


@router.get(f"{PROJECT_PATH}/class-rows")
def show_class_rows(
    request: Request,
    project: ProjectDependency,
    where: WhereDependency,
    id: Annotated[list[int], Query(max_length=200)] = [],  # noqa: B006
    view: ListView = "grid",
    inline: bool = False,
) -> Response:
    """Render the list entries of those class ids that still exist, and the list's counts."""
    classes, values = _get_list_values(project, where)
    shown = [class_id for class_id in id if class_id in classes.summaries]
    values |= {"shown": shown, "view": view, "inline": inline}
    return render_project_page(request, project, "class_rows.html", **values)


@router.get(f"{PROJECT_PATH}/duplicates")
def show_duplicates(
    request: Request,
    project: ProjectDependency,
    where: WhereDependency,
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    """Render a page of the likely duplicates whose classes both have images that pass `where`."""
    classes = get_class_overview(project, recent=True)
    pages = _paginate_duplicates(_list_selected_duplicates(project, classes, where))
    page = min(page, len(pages))
    values = _get_section_values(project, classes, where)
    values |= {"shown": pages[page - 1], "page": page, "pages": len(pages)}
    return render_project_page(request, project, "duplicates.html", where, **values)


@router.get(f"{PROJECT_PATH}/outliers")
def show_outliers(request: Request, project: ProjectDependency, where: WhereDependency) -> Response:
    """Render the unchecked images that are farthest from every class."""
    classes = get_class_overview(project, recent=True)
    task_counts = select_images(project, where).task_counts
    outliers = [each for each in find_outliers(project, classes) if task_counts[each.row]]
    values = _get_section_values(project, classes, where)
    values |= {"shown": outliers[:DECISIONS_PER_PAGE], "count": len(outliers)}
    return render_project_page(request, project, "outliers.html", where, **values)


@router.get(f"{PROJECT_PATH}/junk")
def show_junk(
    request: Request,
    project: ProjectDependency,
    where: WhereDependency,
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    """Render a page of the images that are marked as junk."""
    classes = get_class_overview(project, recent=True)
    values = _get_section_values(project, classes, where)
    values |= paginate_rows(_list_selected_junk(project, where), page)
    return render_project_page(request, project, "junk.html", where, **values)


def _list_selected_duplicates(
    project: Project, classes: ClassOverview, where: Sequence[str]
) -> list[DuplicatePair]:
    selection = filter_class_overview(project, classes, where, recent=True)
    pairs = find_duplicate_classes(project, classes)
    return [pair for pair in pairs if selection.summaries.keys() >= set(pair[:2])]


def _paginate_duplicates(pairs: Sequence[DuplicatePair]) -> list[list[DuplicatePair]]:
    """Divide `pairs` into one or more pages. Each has a class once, since a merge changes it."""
    pages: list[list[DuplicatePair]] = []
    while pairs or not pages:
        page: list[DuplicatePair] = []
        shown_ids: set[int] = set()
        remaining = []
        for pair in pairs:
            if len(page) < DECISIONS_PER_PAGE and shown_ids.isdisjoint(pair[:2]):
                page.append(pair)
                shown_ids.update(pair[:2])
            else:
                remaining.append(pair)
        pages.append(page)
        pairs = remaining
    return pages


def _list_selected_junk(project: Project, where: Sequence[str]) -> list[int]:
    selection = select_images(project, where)
    rows = list_junk_rows(project, selection.snapshot)
    return [row for row in rows if selection.task_counts[row]]


def _get_section_values(
    project: Project, classes: ClassOverview, where: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the template values of the links between these pages."""
    return {
        "classes": classes,
        "duplicate_count": len(_list_selected_duplicates(project, classes, where)),
        "junk_count": len(_list_selected_junk(project, where)),
    }


def _get_list_values(project: Project, where: list[str]) -> tuple[ClassOverview, dict[str, Any]]:
    """Return the classes under `where`, and the template values of their list."""
    classes, values = get_filtered_classes(project, where)
    overview = get_class_overview(project, recent=True)
    return classes, _get_section_values(project, overview, where) | values | {
        "tiny_ids": find_tiny_class_ids(project, overview),
        "confident": get_confident_names(project, overview),
        "qualities": get_class_qualities(project, classes.snapshot),
        "parent_names": list_parent_names(project, values["parents"]),
    }

"""The pages about classes and their images, and the partial pages that their scripts load."""

from typing import Annotated, Any

from fastapi import Query, Request, Response

from bfal_core.partition.names import get_name_key
from ml_backend.embedding.text import MAX_TEXT_LENGTH
from ml_backend.pool.class_catalogue import MAX_NAME_LENGTH
from ml_backend.project import Project
from ml_backend.review import search
from ml_backend.review.class_list import find_tiny_class_ids, sort_classes
from ml_backend.review.class_quality import DEFAULT_CHECK_COUNT, get_class_qualities
from ml_backend.review.classes import (
    ClassOverview,
    ClassSummary,
    MemberOrder,
    filter_class_overview,
    find_suspects,
    get_class_overview,
    rank_classes_by_distance,
)
from ml_backend.review.parents import get_class_parents
from ml_backend.review.search import get_catalogue_usage, get_name_suggestions
from ml_backend.review.selection import select_images
from ml_backend.web.api.classes import WhereDependency
from ml_backend.web.api.routing import PROJECT_PATH, ProjectDependency
from ml_backend.web.pages.rendering import (
    IMAGES_PER_PAGE,
    create_page_router,
    paginate_rows,
    render_project_page,
)
from ml_backend.web.templating import templates

router = create_page_router()
templates.globals["MAX_NAME_LENGTH"] = MAX_NAME_LENGTH

MAX_CLASS_CHOICES = 30
MAX_SEARCH_PAGES = 25
DECISIONS_PER_PAGE = 20


@router.get(f"{PROJECT_PATH}/class")
def show_class(
    request: Request,
    project: ProjectDependency,
    where: WhereDependency,
    id: int,
    order: MemberOrder | None = None,
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    """Render a page of one class's images; by default the unchecked ones, if there are any."""
    classes, values = get_filtered_classes(project, where)
    summary = classes.get_summary(id)
    has_unchecked = summary.size > summary.confirmed - summary.imported
    order = order or ("doubtful" if has_unchecked else "confirmed")
    overview = get_class_overview(project, recent=True)
    skipped_ids = {id, *find_tiny_class_ids(project, overview)}
    by_size = sort_classes(project, classes, "size")
    return render_project_page(
        request,
        project,
        "class.html",
        summary=summary,
        quality=get_class_qualities(project, classes.snapshot)[id],
        all_summaries=overview.summaries,
        check_count=DEFAULT_CHECK_COUNT,
        order=order,
        others=[other.id for other in by_size if other.id not in skipped_ids],
        **paginate_rows(classes.get_rows(id, order), page),
        **values,
    )


@router.get(f"{PROJECT_PATH}/class-choices")
def show_class_choices(
    request: Request,
    project: ProjectDependency,
    besides: int,
    image: Annotated[list[int], Query()] = [],  # noqa: B006
    q: str = "",
) -> Response:
    """Render the classes other than `besides` that match `q`, the best match first.

    Ties are ordered by similarity to the images, or without any to the class `besides`. For images,
    the last choice is a new class with the name `q`, unless a class has that name.
    """
    classes = get_class_overview(project, recent=True)
    rows = [row for row in map(project.pool.get_row_for_task, image) if row is not None]
    rows = rows or classes.get_preview_rows(besides, 20, 0)[0]
    ids = [
        class_id
        for class_id in rank_classes_by_distance(project, classes, rows)
        if class_id != besides and matches_query(classes.summaries[class_id], q)
    ]
    ids.sort(key=lambda class_id: _score_match(classes.summaries[class_id], q), reverse=True)
    name = " ".join(q.split())
    name_keys = {get_name_key(summary.label) for summary in classes.summaries.values()}
    values: dict[str, Any] = {
        "classes": classes,
        "new_name": name if image and get_name_key(name) not in name_keys else "",
        "shown": ids[:MAX_CLASS_CHOICES],
        "more": ids[MAX_CLASS_CHOICES:],
    }
    return render_project_page(request, project, "class_choices.html", **values)


@router.get(f"{PROJECT_PATH}/image-classes")
def show_image_classes(
    request: Request,
    project: ProjectDependency,
    image: Annotated[list[int], Query(max_length=IMAGES_PER_PAGE)] = [],  # noqa: B006
) -> Response:
    """Render the current class of each image that has one, and whether it is confirmed."""
    classes = get_class_overview(project, recent=True)
    assignments = []
    for task_id in image:
        row = project.pool.get_row_for_task(task_id)
        if summary := classes.get_summary_for_row(row):
            assignments.append((task_id, summary, classes.snapshot.checked[row]))
    return render_project_page(request, project, "image_classes.html", assignments=assignments)


@router.get(f"{PROJECT_PATH}/names")
def show_catalogue(request: Request, project: ProjectDependency) -> Response:
    """Render the catalogue's names, grouped into missing, suggested and assigned ones."""
    classes = get_class_overview(project, recent=True)
    usages = get_catalogue_usage(project, classes)
    return render_project_page(
        request,
        project,
        "names.html",
        classes=classes,
        missing=[usage for usage in usages if not usage.classes and not usage.suggested_for],
        suggested=[usage for usage in usages if not usage.classes and usage.suggested_for],
        assigned=[usage for usage in usages if usage.classes],
        suggesting=project.namer.get_embedded_catalogue() is not None,
        note=project.namer.problem or project.namer.progress,
    )


@router.get(f"{PROJECT_PATH}/search")
def show_search(
    request: Request,
    project: ProjectDependency,
    where: WhereDependency,
    q: Annotated[str, Query(max_length=MAX_TEXT_LENGTH)] = "",
    like: int | None = None,
    page: Annotated[int, Query(ge=1, le=MAX_SEARCH_PAGES)] = 1,
) -> Response:
    """Render a page of the images most similar to the task `like`, or else to the text `q`."""
    classes = select_images(project, where)
    error = search.get_text_search_error(project)
    end = page * IMAGES_PER_PAGE
    hits = []  # One extra hit shows whether there is a next page.
    if like is not None:
        hits = search.search_by_example(project, classes, like, end + 1)
    elif q.strip() and error is None:
        hits = search.search_by_text(project, classes, q, end + 1)
    return render_project_page(
        request,
        project,
        "search.html",
        where=where,
        classes=classes,
        rows=[hit.row for hit in hits[end - IMAGES_PER_PAGE : end]],
        q=q,
        like=like,
        page=page,
        more=len(hits) > end and page < MAX_SEARCH_PAGES,
        error=error and str(error),
        can_download=isinstance(error, search.DownloadRequiredError),
        downloading=isinstance(error, search.DownloadPendingError),
        max_length=MAX_TEXT_LENGTH,
    )


@router.get(f"{PROJECT_PATH}/suspects")
def show_suspects(request: Request, project: ProjectDependency, where: WhereDependency) -> Response:
    """Render the imported labels that are most likely to be wrong."""
    classes = get_class_overview(project, recent=True)
    shown, count = find_suspects(classes, 0, DECISIONS_PER_PAGE, select_images(project, where))
    values = {"classes": classes, "shown": shown, "count": count}
    return render_project_page(request, project, "suspects.html", where, **values)


def matches_query(summary: ClassSummary, query: str) -> bool:
    """Return whether `query` is the class's id, or a part of its label in any case."""
    return query.strip() == str(summary.id) or query.strip().casefold() in summary.label.casefold()


def _score_match(summary: ClassSummary, query: str) -> tuple[bool, ...]:
    """Return a sort key: exact name, name in any case, id, prefix of the name, prefix of a word."""
    query = " ".join(query.split())
    folded = query.casefold()
    label = summary.label.casefold()
    return (
        query == summary.label,
        folded == label,
        query == str(summary.id),
        label.startswith(folded),
        f" {folded}" in f" {label}",
    )


def get_filtered_classes(
    project: Project, where: list[str]
) -> tuple[ClassOverview, dict[str, Any]]:
    """Return the classes under `where`, and the template values of the pages that show them."""
    overview = get_class_overview(project, recent=True)
    classes = filter_class_overview(project, overview, where, recent=True)
    return classes, {
        "classes": classes,
        "where": where,
        "names": project.namer.get_offered_names(overview.snapshot.classes),
        "parents": get_class_parents(project, overview.snapshot),
        "suggested": get_name_suggestions(project, overview),
    }

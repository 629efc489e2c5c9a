"""The pages about a whole project: overview, audit, history and export, and the project list."""

import shlex
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse

from ml_backend.export import write_back
from ml_backend.pool.name_index import get_display_path
from ml_backend.project.estimates import DEFAULT_TARGETS
from ml_backend.review import audit, corrections
from ml_backend.review.accuracy_interval import compute_sample_size
from ml_backend.review.annotators import build_annotator_reports
from ml_backend.review.audit_score import score_draws
from ml_backend.review.class_list import find_duplicate_classes, find_tiny_class_ids
from ml_backend.review.classes import get_class_overview
from ml_backend.review.selection import select_images
from ml_backend.web.api.audit import build_audit_score
from ml_backend.web.api.classes import WhereDependency
from ml_backend.web.api.routing import MAX_OFFSET, PROJECT_PATH, ProjectDependency
from ml_backend.web.api.status import build_full_status, list_projects
from ml_backend.web.auth import BackendDependency
from ml_backend.web.pages.charts import build_band_chart, build_step_chart
from ml_backend.web.pages.rendering import create_page_router, render_page, render_project_page

router = create_page_router()

MAX_UNREADABLE_SHOWN = 20
MAX_AUDITS_SHOWN = 6
MAX_MISTAKES_SHOWN = 24
EDITS_PER_PAGE = 30
MAX_THUMBNAILS_PER_EDIT = 6


@router.get("/")
def show_projects(request: Request, backend: BackendDependency) -> Response:
    """Render the project list, or redirect to the only project."""
    served = list_projects(backend)
    if len(served) == 1 and not served[0].problem:
        return RedirectResponse(f"projects/{served[0].pair_project}/")
    counts = {project.id: project.pool.get_counts() for project in backend.list_projects()}
    return render_page(request, "projects.html", served=served, counts=counts)


@router.get(f"{PROJECT_PATH}/")
def show_overview(
    request: Request, project: ProjectDependency, backend: BackendDependency
) -> Response:
    """Render the status, the charts and the annotators' statistics."""
    status = build_full_status(project, recent=True)
    classes = get_class_overview(project, recent=True)
    estimates = project.get_estimates()
    history = project.get_class_count_history()
    class_counts = [point[:2] for point in history if point[0] <= status.answers]
    has_chart = class_counts and status.answers
    has_document_root = backend.settings.document_root is not None
    unreadable = [
        (task_id, get_display_path(url, has_document_root), reason)
        for task_id, url, reason in project.pool.get_unreadable_images(MAX_UNREADABLE_SHOWN)
    ]
    return render_project_page(
        request,
        project,
        "overview.html",
        status=status,
        tiny_count=len(find_tiny_class_ids(project, classes)),
        totals=classes.count_by_source(status.images),
        junk=len(classes.snapshot.junk),
        target=project.options.target,
        suggested_targets=DEFAULT_TARGETS,
        page_mode=project.options.pages,
        band=build_band_chart(estimates, project.options.target) if len(estimates) > 1 else None,
        chart=build_step_chart(class_counts, status.answers) if has_chart else None,
        dispute_counts=project.editor.count_disputes(),
        annotators=build_annotator_reports(project, recent=True),
        unreadable=unreadable,
    )


@router.get(f"{PROJECT_PATH}/audit")
def show_audits(request: Request, project: ProjectDependency) -> Response:
    """Render the latest audits and the sample size table."""
    audits = project.list_audits()[::-1][:MAX_AUDITS_SHOWN]
    draws = audit.load_valid_draws(project, audits[0]) if audits else []
    mistakes = score_draws(draws).mistakes[:MAX_MISTAKES_SHOWN]
    classes = get_class_overview(project, recent=True)
    max_size = audit.get_max_audit_size(classes)
    detection_rate = audit.compute_detection_rate(classes)
    midpoints = [round((e.low + e.high) / 2, 3) for e in project.get_estimates()[-1:]]
    plans = {
        accuracy: [
            compute_sample_size(claim, accuracy, max_size, detection_rate)
            for claim in DEFAULT_TARGETS
        ]
        for accuracy in (1.0, *midpoints)
    }
    return render_project_page(
        request,
        project,
        "audit.html",
        scores=[build_audit_score(project, record) for record in audits],
        claims=DEFAULT_TARGETS,
        plans=plans,
        mistakes=[(draw, audit.get_draw_rows(project, draw)) for draw in mistakes],
        duplicate_count=len(find_duplicate_classes(project, classes)),
        classes=classes,
        answers=project.count_answers(),
        default_size=min(audit.DEFAULT_AUDIT_SIZE, max_size),
        max_size=max_size,
    )


@router.get(f"{PROJECT_PATH}/history")
def show_history(
    request: Request,
    project: ProjectDependency,
    page: Annotated[int, Query(ge=1, le=MAX_OFFSET)] = 1,
    disputed: bool = False,
) -> Response:
    """Render a page of edits; with `disputed`, only those that later answers contradict."""
    dispute_counts = project.editor.count_disputes()
    offset = (page - 1) * EDITS_PER_PAGE
    if disputed:
        all_edits = project.editor.list_edits(MAX_OFFSET, 0)
        edits = [edit for edit in all_edits if edit.id in dispute_counts][offset:]
    else:
        edits = project.editor.list_edits(EDITS_PER_PAGE + 1, offset)
    return render_project_page(
        request,
        project,
        "history.html",
        edits=[
            (edit, corrections.get_edit_rows(project, edit)[:MAX_THUMBNAILS_PER_EDIT])
            for edit in edits[:EDITS_PER_PAGE]
        ],
        dispute_counts=dispute_counts,
        disputed=disputed,
        joins=corrections.describe_automatic_merges(project) if page == 1 and not disputed else [],
        page=page,
        older=len(edits) > EDITS_PER_PAGE,
    )


@router.get(f"{PROJECT_PATH}/export")
def show_export(
    request: Request, project: ProjectDependency, backend: BackendDependency, where: WhereDependency
) -> Response:
    """Render the export form, and the progress of writing predictions."""
    classes = select_images(project, where)
    image_count = project.pool.get_counts().images
    if where:
        image_count = int(project.metadata.get_table(recent=True).match_conditions(where).sum())
    imported = classes.snapshot.imported_labels
    labels = classes.snapshot.labels
    changed_rows = [row for row, label in imported.items() if labels[row] != label.class_id]
    return render_project_page(
        request,
        project,
        "export.html",
        where=where,
        where_flags="".join(f"--where {shlex.quote(condition)} " for condition in where),
        sources=classes.count_by_source(image_count),
        changed=int(classes.task_counts[changed_rows].sum()) if imported else None,
        unnamed=sum(not summary.name for summary in classes.summaries.values()),
        answers=project.count_answers(),
        source_project=project.source_project,
        data_dir=shlex.quote(str(backend.settings.data_dir.absolute())),
        has_document_root=backend.settings.document_root is not None,
        writing=write_back.get_progress(project),
    )

"""Collect the report's contents from one snapshot, and render them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from ml_backend.export.holdout import score_holdout
from ml_backend.json_objects import replace_surrogates
from ml_backend.project import Project
from ml_backend.project.status import Status
from ml_backend.review.annotators import build_annotator_reports
from ml_backend.review.class_list import find_tiny_class_ids, sort_classes
from ml_backend.review.class_quality import get_class_qualities
from ml_backend.review.classes import ClassOverview, filter_class_overview, get_class_overview
from ml_backend.review.errors import ConflictError
from ml_backend.review.map_groups import get_class_colors
from ml_backend.review.parents import get_class_parents
from ml_backend.review.pool_map import compute_map_points
from ml_backend.web.report.figures import build_map_figure, encode_thumbnails
from ml_backend.web.templating import templates

# Together these limit the file to about 12 MB.
MAX_CLASSES = 2000
MAX_THUMBNAILS = 2000
MAX_EXAMPLES_PER_CLASS = 8


def render_report(project: Project, status: Status, where: Sequence[str]) -> str:
    """Return the report on the images that pass the conditions `where`, as an HTML document.

    `status` is the API's, with the estimate and the audit. The report includes no URL, file path or
    annotator's name, and nothing is stored.
    """
    overview = get_class_overview(project)
    classes = filter_class_overview(project, overview, where)
    if not classes.summaries:
        raise ConflictError(f"no image{' that passes `where`' if where else ''} has a class yet")
    # This starts t-SNE in its own process, where it runs while the model is trained.
    compute_map_points(project, classes, wait=False, max_points=1)
    snapshot = classes.snapshot
    image_count = status.images
    if where:
        image_count = int(project.metadata.get_table().match_conditions(where).sum())
    tiny_ids = find_tiny_class_ids(project, overview)
    ordered = sort_classes(project, classes, "size")
    summaries = [summary for summary in ordered if summary.id not in tiny_ids]
    tiny_classes = [summary for summary in ordered if summary.id in tiny_ids]
    class_ids = [summary.id for summary in summaries + tiny_classes]
    examples = _select_examples(classes, class_ids[:MAX_CLASSES])
    example_rows = [row for typical, uncertain in examples.values() for row in typical + uncertain]
    thumbnails = encode_thumbnails(project.pool, example_rows)
    text = templates.get_template("report.html").render(
        title=project.titles[1] or "Images",
        created_at=datetime.now(UTC),
        version=version("bfal"),
        where=where,
        status=status,
        image_count=image_count,
        totals=classes.count_by_source(image_count),
        junk_count=int(classes.task_counts[list(snapshot.junk)].sum()),
        annotators=build_annotator_reports(project),
        summaries=summaries,
        tiny_classes=tiny_classes,
        edit_count=sum(not edit.undone for edit in project.editor.list_edits_since(0)),
        all_summaries=overview.summaries,
        parents=get_class_parents(project, snapshot),
        colors=get_class_colors(snapshot),
        qualities=get_class_qualities(project, snapshot),
        examples=examples,
        thumbnails=thumbnails,
        missing_thumbnail_count=len(example_rows) - len(thumbnails),
        holdout=score_holdout(project, classes),
        map=build_map_figure(project, classes),
    )
    return replace_surrogates(text)


def _select_examples(
    classes: ClassOverview, class_ids: Sequence[int]
) -> dict[int, tuple[list[int], list[int]]]:
    """Return each class's most typical rows and its least confident ones, within MAX_THUMBNAILS."""
    count = min(MAX_THUMBNAILS // len(class_ids), MAX_EXAMPLES_PER_CLASS)
    uncertain_count = count // 4
    return {
        class_id: classes.get_preview_rows(class_id, count - uncertain_count, uncertain_count)
        for class_id in class_ids
    }

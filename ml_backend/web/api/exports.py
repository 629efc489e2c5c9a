"""Routes that export labels, answers and models, and write predictions back."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Query, Response
from pydantic import BaseModel, Field

from ml_backend.export import write_back
from ml_backend.export.detection import iter_detection_photos, stream_coco, stream_yolo
from ml_backend.export.holdout_checks import queue_holdout_checks
from ml_backend.export.labels import LabelFilter, LabelLookup, Source, wait_for_pending_regions
from ml_backend.export.split_warnings import list_split_warnings
from ml_backend.export.splits import (
    SplitSpec,
    find_duplicate_photos,
    get_splits,
    get_stored_split,
    resolve_split,
)
from ml_backend.export.streaming import stream_csv, stream_jsonl, stream_zip
from ml_backend.export.tables import build_answer_table, build_label_table, stream_npz
from ml_backend.export.tasks import stream_region_tasks, stream_tasks
from ml_backend.export.template import make_region_template, make_template
from ml_backend.export.training import get_classifier
from ml_backend.pool.name_index import make_path_getter
from ml_backend.project import Project, Snapshot
from ml_backend.review.classes import get_class_overview
from ml_backend.review.errors import ConflictError, NotFoundError
from ml_backend.review.parents import get_class_parents, get_parents_by_label
from ml_backend.web.api.routing import (
    MAX_CONDITIONS,
    PROJECT_PATH,
    WHERE_HELP,
    ProjectDependency,
    RequestBody,
    create_api_router,
    describe_file_response,
)
from ml_backend.web.downloads import FileStream

router = create_api_router("Export")

TABLE_WRITERS = {"csv": stream_csv, "jsonl": stream_jsonl}
MEDIA_TYPES = {
    "csv": "text/csv",
    "jsonl": "application/x-ndjson",
    "json": "application/json",
    "xml": "application/xml",
    "zip": "application/zip",
    "npz": "application/octet-stream",
}
DETECTION_FORMATS = ("coco", "yolo")
MIN_CONFIDENCE_HELP = (
    "Exclude unchecked labels of lower confidence, and images without a class unless `source` "
    "names them."
)
SOURCE_HELP = "Keep only labels from these sources."
SPLIT_HELP = "The fractions of train, validation and test, as in 80/10/10."


class SplitQuery(BaseModel):
    split: str | None = Field(None, description=SPLIT_HELP, examples=["80/10/10"])
    split_by: str | None = Field(
        None, description="The metadata column whose values each stay in one split, or empty."
    )
    hold_out: list[str] = Field(
        [], max_length=MAX_CONDITIONS, description="The values of `split_by` that form the test."
    )
    where: list[str] = Field([], max_length=MAX_CONDITIONS, description=WHERE_HELP)

    def get_spec(self, project: Project) -> SplitSpec | None:
        """Return the requested split, or None if there is none."""
        if self.where:  # An invalid request must not store its split.
            project.metadata.get_table().match_conditions(self.where)
        return resolve_split(project, self.split, self.split_by, self.hold_out)


class ExportQuery(SplitQuery):
    format: Literal["csv", "jsonl", "label-studio", "features", "coco", "yolo"] = "csv"
    min_confidence: float = Field(0.0, ge=0, le=1, description=MIN_CONFIDENCE_HELP)
    source: list[Source] = Field([], description=SOURCE_HELP)
    paths: bool = Field(False, description="In CSV and JSONL: file paths, not URLs.")
    checked: bool = Field(False, description="Keep only checked labels in validation and test.")
    changed: bool = Field(False, description="Keep only images that left their imported class.")
    keep_split: bool = Field(
        False, description="Without `split`: use the latest split, as COCO and YOLO always do."
    )

    def get_spec(self, project: Project) -> SplitSpec | None:
        """Return the requested split, or else the latest one if this export keeps it."""
        spec = super().get_spec(project)
        if self.checked and spec is None:
            raise ConflictError("`checked` applies to validation and test, so it needs `split`")
        if spec is None and (self.keep_split or self.format in DETECTION_FORMATS):
            return get_stored_split(project)
        return spec

    @property
    def label_filter(self) -> LabelFilter:
        return LabelFilter(self.min_confidence, self.source, self.checked, self.changed)


class SplitBody(RequestBody, SplitQuery):
    pass


class Queued(BaseModel):
    images: int


class WriteBack(RequestBody):
    min_confidence: float = Field(0.0, ge=0, le=1, description=MIN_CONFIDENCE_HELP)
    source: list[Source] = Field([], description=SOURCE_HELP)
    where: list[str] = Field([], max_length=MAX_CONDITIONS, description=WHERE_HELP)
    extend_template: bool = Field(False, description="Add the class names that the template lacks.")


def _describe_download(*suffixes: str) -> dict[str, Any]:
    return describe_file_response(*(MEDIA_TYPES[suffix] for suffix in suffixes))


def _make_download(chunks: Iterator[bytes], stem: str, suffix: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{stem}.{suffix}"'}
    return FileStream(chunks, MEDIA_TYPES[suffix], headers)


def _make_lookup(project: Project, snapshot: Snapshot, query: ExportQuery) -> LabelLookup:
    """Validate `query`, and return the labels of `snapshot` with the splits that it asks for."""
    spec = query.get_spec(project)
    if query.format in DETECTION_FORMATS and not project.pool.regions:
        raise ConflictError(
            f"{query.format} is a format for regions, and this project labels whole images"
        )
    metadata = project.metadata.get_table()
    splits = get_splits(project, snapshot, spec) if spec else None
    return LabelLookup(
        snapshot,
        splits,
        metadata,
        query.where,
        parents=get_class_parents(project, snapshot),
        unreadable_ids=project.pool.get_unreadable_ids(),
    )


def _make_path_getter(project: Project) -> Callable[[str], str]:
    return make_path_getter(project.pool.iter_images(), project.pool.photo_directory is not None)


@router.get(f"{PROJECT_PATH}/export", **_describe_download("csv", "jsonl", "json", "zip", "npz"))
def export_labels(project: ProjectDependency, query: Annotated[ExportQuery, Query()]) -> Response:
    """Stream the label of every image from one consistent snapshot.

    CSV and JSONL have `task_id`, `image`, `class_id`, `class_name`, `confidence` and `source`.
    `label-studio` gives tasks for a new project, with confirmed labels as annotations and
    inferred ones as predictions. `features` is a .npz file. A pool of regions adds the columns
    `region_id` and `image_id`, and the formats `coco` and `yolo`. Imported labels add `checked`,
    `imported_as` and `changed`. A split adds `split`. Parent classes add `parent_name`. Junk or
    unreadable images add `unlabelled_reason`: junk, unreadable, or pending while an image waits to
    be embedded. The metadata columns come last.
    """
    pool = project.pool
    label_filter = query.label_filter
    wait_for_pending_regions(project)
    overview = get_class_overview(project)
    lookup = _make_lookup(project, overview.snapshot, query)
    if pool.regions and query.format in DETECTION_FORMATS:
        get_path = _make_path_getter(project)
        names = sorted({summary.label for summary in overview.summaries.values()})
        unnamed = [summary.label for summary in overview.summaries.values() if not summary.name]
        parents = get_parents_by_label(overview, lookup.parents)
        regions = pool.regions.iter_regions()
        photos = filter(None, iter_detection_photos(regions, lookup, label_filter))
        if query.format == "coco":
            chunks = stream_coco(photos, names, get_path, parents, unnamed)
            return _make_download(chunks, "coco", "json")
        find_groups = partial(find_duplicate_photos, project, overview.snapshot.labels)
        chunks = stream_yolo(
            photos, names, get_path, pool.fetch_photo, find_groups, parents, unnamed
        )
        return _make_download(chunks, "yolo", "zip")
    if query.format == "label-studio":
        if pool.regions:
            filtered_photos = lookup.iter_filtered_photos(pool.regions.iter_regions(), label_filter)
            chunks = stream_region_tasks(filtered_photos, project.source_project)
        else:
            labels = lookup.iter_labels(pool.iter_images(), label_filter)
            chunks = stream_tasks(labels, project.source_project)
        return _make_download(chunks, "tasks", "json")
    has_paths = query.paths or query.format == "features"
    table = build_label_table(
        pool, lookup, label_filter, _make_path_getter(project) if has_paths else None
    )
    if query.format == "features":
        return _make_download(stream_npz(pool, table), "features", "npz")
    return _make_download(TABLE_WRITERS[query.format](*table), "labels", query.format)


@router.get(f"{PROJECT_PATH}/export/warnings")
def list_export_warnings(
    project: ProjectDependency, query: Annotated[ExportQuery, Query()]
) -> list[str]:
    """List what to know before training on the export that has the same parameters."""
    overview = get_class_overview(project)
    lookup = _make_lookup(project, overview.snapshot, query)
    warnings = []
    if unnamed := [s.label for s in overview.summaries.values() if not s.name]:
        warnings.append(
            f"{len(unnamed):,} of {len(overview.summaries):,} classes have no name, and are "
            f"exported as {unnamed[0]!r} and so on. They may be parts of other classes."
        )
    spec = query.get_spec(project)
    if spec and spec.column and lookup.splits is not None and lookup.metadata:
        warnings += list_split_warnings(overview, lookup.metadata, spec, lookup.splits)
    if project.pool.regions and query.format in DETECTION_FORMATS:
        regions = project.pool.regions.iter_regions()
        photos = iter_detection_photos(regions, lookup, query.label_filter)
        if incomplete_count := sum(photo is None for photo in photos):
            warnings.append(
                f"Left out {incomplete_count:,} photos with a region that has no class or does not "
                "pass the filter, which a detector would learn as background."
            )
    return warnings


@router.post(f"{PROJECT_PATH}/export/checks")
def queue_checks(project: ProjectDependency, body: SplitBody) -> Queued:
    """Queue questions about the unchecked labels of validation and test, ahead of others."""
    if (spec := body.get_spec(project)) is None:
        raise ConflictError("the body needs `split` or `split_by`")
    return Queued(images=queue_holdout_checks(project, spec, body.where))


@router.get(f"{PROJECT_PATH}/export/template", **_describe_download("xml"))
def export_template(project: ProjectDependency) -> Response:
    """Return a labeling template with a choice for each class, for the Label Studio export."""
    build_template = make_region_template if project.pool.regions else make_template
    overview = get_class_overview(project)
    parents = get_parents_by_label(overview, get_class_parents(project, overview.snapshot))
    labels = [summary.label for summary in overview.summaries.values()]
    template = build_template(labels, parents=parents)
    return _make_download(iter([template.encode()]), "template", "xml")


@router.get(f"{PROJECT_PATH}/export/model", **_describe_download("zip"))
def export_model(project: ProjectDependency, query: Annotated[SplitQuery, Query()]) -> Response:
    """Return a zip file of the directory that `bfal predict` takes, trained on the train split.

    Without parameters, that is the train split of the project's latest split.
    """
    classifier = get_classifier(project, query.get_spec(project), query.where)
    files = classifier.serialize_files().items()
    return _make_download(stream_zip((name, [content]) for name, content in files), "model", "zip")


@router.get(f"{PROJECT_PATH}/answers", **_describe_download("csv", "jsonl"))
def export_answers(project: ProjectDependency, format: Literal["csv", "jsonl"] = "csv") -> Response:
    """Stream the current answers, oldest first, as the annotators gave them."""
    return _make_download(TABLE_WRITERS[format](*build_answer_table(project)), "answers", format)


@router.post(f"{PROJECT_PATH}/predictions", status_code=202)
def write_predictions(project: ProjectDependency, body: WriteBack) -> write_back.WriteProgress:
    """Start writing the labels to the source project, as predictions that replace bfal's last."""
    label_filter = LabelFilter(body.min_confidence, body.source)
    return write_back.start_write_back(project, label_filter, body.extend_template, body.where)


@router.get(f"{PROJECT_PATH}/predictions")
def get_write_progress(project: ProjectDependency) -> write_back.WriteProgress:
    """Return the progress of the write-back. `left_out` counts images of `missing_choices`."""
    if (progress := write_back.get_progress(project)) is None:
        raise NotFoundError("no predictions have been written since bfal started")
    return progress

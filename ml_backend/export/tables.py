"""Labels and answers as tables, and labels with their features as a .npz file."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ml_backend.export.labels import ImageLabel, LabelFilter, LabelLookup
from ml_backend.export.streaming import Record, stream_npy, stream_zip
from ml_backend.pool import Pool
from ml_backend.project import Project
from ml_backend.store.pairs import RawAnswer

LABEL_COLUMNS = ("task_id", "image", "class_id", "class_name", "confidence", "source")
IMPORT_COLUMNS = ("checked", "imported_as", "changed")
ANSWER_COLUMNS = (
    *("annotation_id", "pair_task_id", "query_task_id", "sample_task_id", "kind", "answer"),
    *("class_name", "annotator_id", "at", "seconds"),
)
# The keys that the option `features` reads.
_ARRAY_NAMES = {"task_id": "task_ids", "image": "names"}


class ExportTable(NamedTuple):
    columns: Sequence[str]
    records: Iterator[Record]


def build_label_table(
    pool: Pool,
    lookup: LabelLookup,
    label_filter: LabelFilter,
    get_path: Callable[[str], str] | None,
) -> ExportTable:
    """Return a record for each image or region that passes `label_filter`.

    Args:
        get_path: converts a URL for the `image` column, or None to keep URLs.
    """
    columns: tuple[str, ...] = LABEL_COLUMNS
    if lookup.splits is not None:
        columns += ("split",)
    if lookup.snapshot.imported_labels:
        columns += IMPORT_COLUMNS
    get_values = attrgetter(*columns)
    # These follow a region's ids, so that no other column's index depends on them.
    detail_columns = ["parent_name"] if lookup.parents else []
    if lookup.snapshot.junk or lookup.unreadable_ids:
        detail_columns.append("unlabelled_reason")
    last_columns = [*detail_columns, *(lookup.metadata.columns if lookup.metadata else [])]

    def make_record(label: ImageLabel, *region_ids: object) -> tuple[object, ...]:
        values = get_values(label._replace(image=get_path(label.image)) if get_path else label)
        details = [getattr(label, column) for column in detail_columns]
        return *values, *region_ids, *details, *label.metadata.values()

    if not pool.regions:
        labels = lookup.iter_labels(pool.iter_images(), label_filter)
        return ExportTable((*columns, *last_columns), map(make_record, labels))
    records = (
        make_record(label, region.id, region.image)
        for photo in lookup.iter_filtered_photos(pool.regions.iter_regions(), label_filter)
        for region, label in photo
    )
    return ExportTable((*columns, "region_id", "image_id", *last_columns), records)


def build_answer_table(project: Project) -> ExportTable:
    """Return a record for each answer that has not been withdrawn, oldest first."""
    has_regions = project.pool.regions is not None
    has_formats = project.shows_pages
    columns: tuple[str, ...] = ANSWER_COLUMNS
    if has_regions:
        columns += ("query_region", "sample_region")
    if has_formats:
        columns += ("format",)

    def make_record(answer: RawAnswer) -> Record:
        query_task, query_region = project.pool.get_origin(answer.query)
        sample_task, sample_region = project.pool.get_origin(answer.sample)
        timestamp = datetime.fromtimestamp(answer.at, UTC).isoformat()
        record = [*answer[:2], query_task, sample_task, *answer[4:8], timestamp, answer.seconds]
        if has_regions:
            record += [query_region, sample_region]
        if has_formats:
            record.append(answer.format)
        return record

    return ExportTable(columns, map(make_record, project.iter_answers()))


def stream_npz(pool: Pool, table: ExportTable) -> Iterator[bytes]:
    """Encode the records of `table` that have features, with an array for each column."""
    id_index = table.columns.index("image_id" if pool.regions else "task_id")
    features, feature_blocks = pool.get_features_and_blocks()
    rows = []
    columns: dict[str, list[Any]] = {name: [] for name in table.columns}
    for record in table.records:
        image_id: Any = record[id_index]
        row = pool.get_row_for_task(image_id)
        if row is not None and row < len(features):
            rows.append(row)
            for name, value in zip(table.columns, record, strict=True):
                empty_value = -1 if name == "class_id" else ""
                columns[name].append(empty_value if value is None else value)
    block_widths = list(feature_blocks or features.shape[1:])
    files = [("features.npy", stream_npy(features, rows))]
    for name, values in (columns | {"feature_blocks": block_widths}).items():
        content = stream_npy(np.array(values), range(len(values)))
        files.append((f"{_ARRAY_NAMES.get(name, name)}.npy", content))
    return stream_zip(files, compress=False)

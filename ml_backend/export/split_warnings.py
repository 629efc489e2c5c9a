"""Where a split by a metadata column falls short of its fractions or of its class balance."""

import numpy as np

from ml_backend.export.splits import NO_SPLIT, SPLIT_NAMES, TEST, SplitArray, SplitSpec
from ml_backend.formatting import format_count
from ml_backend.pool.metadata_table import MetadataTable
from ml_backend.review.classes import ClassOverview

MAX_FRACTION_ERROR = 0.05
MAX_LISTED_CLASSES = 5


def list_split_warnings(
    overview: ClassOverview, table: MetadataTable, spec: SplitSpec, splits: SplitArray
) -> list[str]:
    """Describe the shortcomings of `splits`, which `get_splits` gave for a grouped `spec`."""
    labels = overview.snapshot.labels
    is_labelled = labels >= 0
    warnings = []
    if omitted_count := int((is_labelled & (splits == NO_SPLIT)).sum()):
        warnings.append(
            f"Left out {format_count(omitted_count, 'test image')} of an earlier split, whose "
            f"{spec.column} is now in train or validation."
        )
    if missing_count := int((table.get_column(spec.column) == "").sum()):
        subject = format_count(missing_count, "image has", "images have")
        warnings.append(f"{subject} no {spec.column}. Such images are split individually.")
    total_count = max(int(is_labelled.sum()) - omitted_count, 1)
    for split, name in enumerate(SPLIT_NAMES):
        split_labels = labels[is_labelled & (splits == split)]
        fraction = len(split_labels) / total_count
        expected = spec.fractions[split]
        is_named = split == TEST and bool(spec.held_out)
        if expected and not len(split_labels):
            warnings.append(f"{name} is empty: {spec.column} has too few independent values.")
        elif expected:
            if abs(fraction - expected) > MAX_FRACTION_ERROR and not is_named:
                warnings.append(f"{name} has {fraction:.0%} of the images, not {expected:.0%}.")
            class_ids = set(np.unique(split_labels).tolist())
            if absent := [s.label for s in overview.summaries.values() if s.id not in class_ids]:
                listed = ", ".join(map(repr, absent[:MAX_LISTED_CLASSES]))
                warnings.append(f"{name} lacks {len(absent):,} of the classes, such as {listed}.")
    return warnings

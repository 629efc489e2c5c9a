"""Ask annotators about the unchecked labels of validation and test."""

from collections.abc import Sequence

import numpy as np

from ml_backend.export.splits import TRAIN, SplitSpec, get_splits
from ml_backend.project import Project
from ml_backend.review.errors import TemporaryCopyError


def queue_holdout_checks(project: Project, spec: SplitSpec, where: Sequence[str] = ()) -> int:
    """Queue checks of the validation and test labels that pass `where`, and return their count."""
    if project.is_temporary_copy:
        raise TemporaryCopyError("the queued checks")
    snapshot = project.get_snapshot()
    is_held_out = get_splits(project, snapshot, spec) > TRAIN
    if where:
        is_held_out &= project.metadata.get_table().match_rows(where, len(is_held_out))
    is_held_out[snapshot.list_unclear_rows()] = False
    rows = np.flatnonzero(is_held_out & ~snapshot.checked & (snapshot.labels >= 0))
    # Shuffled, so that any prefix that gets answered is a random sample.
    items = project.pool.get_items(np.random.default_rng(0).permutation(rows).tolist())
    project.request_checks(items)
    return len(rows)

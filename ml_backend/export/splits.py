"""Stratified train, validation and test splits that stay nested when their fractions change.

Labels change with every answer, so a split derived from them alone would move test images into
training. Instead each item gets a stored rank in [0, 1) when it is first split. The lowest ranks
are the test split, the next are validation, and the rest are training. A test image therefore
stays one under any fractions whose test fraction is not smaller.
"""

import base64
import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import IndexArray
from ml_backend.export.group_splits import (
    RankArray,
    balance_groups,
    find_value_groups,
    get_min_ranks,
)
from ml_backend.json_objects import Json
from ml_backend.project import Project, Snapshot
from ml_backend.project.metadata_reader import hash_texts
from ml_backend.review.errors import ConflictError, TemporaryCopyError
from ml_backend.store.store import SPLITS

# (train, validation, test)
SplitFractions = tuple[float, float, float]
# Indices in SPLIT_NAMES, or NO_SPLIT.
SplitArray = NDArray[np.int8]
RecordArray = NDArray[np.void]
KeyArray = NDArray[np.uint64]

SPLIT_NAMES = ("train", "validation", "test")
TRAIN = 0
VALIDATION = 1
TEST = 2
NO_SPLIT = -1
DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)
_RECORD_TYPE = np.dtype([("item", "<u8"), ("rank", "<f8")])
_MAX_RANK = 0.9999
_assignment_lock = threading.Lock()


class SplitSpec(NamedTuple):
    """With a metadata `column`, each value is in one split, and those in `held_out` are in test."""

    fractions: SplitFractions
    column: str = ""
    held_out: tuple[str, ...] = ()


def parse_split_fractions(text: str) -> SplitFractions:
    """Parse "80/10/10" or "0.8,0.1,0.1". Two numbers are the train and test fractions."""
    parts = re.split(r"[/,:]", text)
    numbers = [float(part) for part in parts if re.fullmatch(r" *(\d+\.?\d*|\.\d+) *", part)]
    total = sum(numbers)
    is_complete = math.isclose(total, 1, abs_tol=0.011) or math.isclose(total, 100, abs_tol=1.1)
    if not (len(numbers) == len(parts) in (2, 3) and is_complete):
        raise ConflictError(
            "split must be the fractions of train, validation and test, adding up to 100 or to 1, "
            f"as in 80/10/10, not {text[:40]!r}"
        )
    train, *validation, test = (round(number / total, 4) for number in numbers)
    return train, sum(validation, 0.0), test


def get_stored_split(project: Project) -> SplitSpec | None:
    """Return the project's latest split, or None if that holds nothing out."""
    spec = _load_ranks(project)[0]
    return spec if spec and spec.fractions[TRAIN] < 1 else None


def resolve_split(
    project: Project, split: str | None, split_by: str | None, hold_out: Sequence[str]
) -> SplitSpec | None:
    """Return the split that a request's parameters ask for, or None if it has none of them.

    What is not given is as in the latest split, so that a later export cannot divide a group.
    An empty `split_by` ends the grouping.
    """
    if hold_out and not split_by:
        raise ConflictError("`hold_out` names values of a column, so it needs `split_by`")
    if split is None and split_by is None:
        return None
    spec = _load_ranks(project)[0] or SplitSpec(DEFAULT_FRACTIONS)
    if split is not None:
        spec = spec._replace(fractions=parse_split_fractions(split))
    elif spec.fractions[TRAIN] == 1:
        spec = spec._replace(fractions=DEFAULT_FRACTIONS)
    if split_by is not None and split_by != spec.column:
        spec = SplitSpec(spec.fractions, split_by)
    if hold_out:
        if not (all(hold_out) and spec.fractions[TEST]):
            raise ConflictError("`hold_out` needs non-empty values, and a test fraction above 0")
        project.metadata.get_table().match_values(spec.column, hold_out)  # rejects unknown values
        spec = spec._replace(held_out=tuple(hold_out))
    return spec


def get_splits(
    project: Project, snapshot: Snapshot, spec: SplitSpec, save: bool = True
) -> SplitArray:
    """Return the split of each row of `snapshot`. With `save`, store `spec` and any new ranks.

    A labelled row has NO_SPLIT if it was a test image, and its group is in another split.
    """
    labels = snapshot.labels
    fractions = spec.fractions
    if fractions[TRAIN] == 1:  # Not stored, so that later exports still hold out the test images.
        return np.where(labels >= 0, TRAIN, NO_SPLIT).astype(np.int8)
    keys = hash_texts(project.pool.get_items(range(len(labels))))
    with _assignment_lock:
        stored_spec, records = _load_ranks(project)
        if spec.column:
            return _split_by_column(project, labels, spec, records, keys, save)
        ranks = _look_up_ranks(records, keys)
        is_unranked = np.isnan(ranks)
        if spec == stored_spec and (labels[is_unranked] < 0).all():
            return convert_ranks(ranks, fractions)
        photos = _get_photos(project, len(labels))
        groupings = [photos, _merge_near_duplicates(project, photos, labels, ~is_unranked)]
        if stored_spec and stored_spec.fractions != fractions:
            # Other thresholds could fall between the ranks of one group.
            ranks = get_group_ranks(ranks, groupings[-1], keys, stored_spec.fractions)
        ranks = assign_ranks(ranks, labels, groupings, keys, fractions)
        if save:
            _save_ranks(project, spec, records, keys, ranks)
    return convert_ranks(ranks, fractions)


def find_duplicate_photos(project: Project, labels: IndexArray) -> IndexArray:
    """Return for each row of the (n,) `labels` an id that near-duplicate photos share."""
    photos = _get_photos(project, len(labels))
    return _merge_near_duplicates(project, photos, labels, np.zeros(len(labels), bool))


def convert_ranks(ranks: RankArray, fractions: SplitFractions) -> SplitArray:
    """Return the split that each of `ranks` falls in under `fractions`."""
    bounds = _get_rank_bounds(fractions)
    conditions = [ranks < bounds[split][1] for split in (TEST, VALIDATION, TRAIN)]
    return np.select(conditions, [TEST, VALIDATION, TRAIN], NO_SPLIT).astype(np.int8)


def assign_ranks(
    ranks: RankArray,
    labels: IndexArray,
    groupings: list[IndexArray],
    keys: KeyArray,
    fractions: SplitFractions,
) -> RankArray:
    """Return `ranks` with a rank for every labelled row. Existing ranks do not change.

    Args:
        ranks, labels: (n,), with label -1 for a row without a class.
        groupings: (n,) group ids, from finest to coarsest. A group's rows get the same rank.
        keys: (n,) hashes of the items, which replace the pool's order as the source of randomness.
    """
    for groups in groupings:
        ranks = np.where(np.isnan(ranks), get_group_ranks(ranks, groups, keys, fractions), ranks)
    new_rows = np.flatnonzero(np.isnan(ranks) & (labels >= 0))
    rows_by_group = defaultdict[int, list[int]](list)
    for row in new_rows[np.argsort(keys[new_rows])].tolist():
        rows_by_group[groupings[-1].item(row)].append(row)
    splits = convert_ranks(ranks, fractions)
    trained_labels = set(labels[splits == TRAIN].tolist())
    strata = _stratify_groups(rows_by_group.values(), splits, labels, fractions)
    for (label, split), groups_of_rows in strata.items():
        # Even spacing keeps each class stratified under other fractions too. The random offset
        # keeps classes of one size from all being rounded the same way.
        groups_of_rows.sort(key=lambda rows: keys.item(rows[0]))
        offset = (keys.item(groups_of_rows[0][0]) % 99 + 1) / 100
        low, high = _get_rank_bounds(fractions)[split]
        for index, rows in enumerate(groups_of_rows):
            ranks[rows] = low + (high - low) * (index + offset) / len(groups_of_rows)
        if split == TRAIN and label not in trained_labels:
            ranks[groups_of_rows[-1]] = _MAX_RANK  # the class keeps a training image
    return ranks


def get_group_ranks(
    ranks: RankArray, groups: IndexArray, keys: KeyArray, fractions: SplitFractions
) -> RankArray:
    """Return for each row the rank of one member of its group's most held-out split."""
    order = np.lexsort((keys, -convert_ranks(ranks, fractions)))
    group_ids, first_indices = np.unique(groups[order], return_index=True)
    return ranks[order[first_indices]][np.searchsorted(group_ids, groups)]


def merge_groups(strict_groups: IndexArray, duplicate_groups: IndexArray) -> IndexArray:
    """Join each strict group to the one that has near duplicates of more than half of its rows.

    Joining on any single pair would chain all photos that show a common object.

    Args:
        strict_groups: (n,) ids of groups that are never divided, such as a photo's regions.
        duplicate_groups: (n,) ids of groups of near duplicates.
    """
    from ml_backend.export.near_duplicates import find_components

    _, sources, sizes = np.unique(strict_groups, return_inverse=True, return_counts=True)
    first_sources = np.full(duplicate_groups.max(initial=0) + 1, len(sizes))
    np.minimum.at(first_sources, duplicate_groups, sources)
    targets = first_sources[duplicate_groups]
    codes, counts = np.unique(sources * len(sizes) + targets, return_counts=True)
    edge_sources, edge_targets = np.divmod(codes, len(sizes))
    source_sizes = sizes[edge_sources]
    is_majority = 2 * counts > source_sizes
    edges = np.stack([edge_sources, edge_targets])
    components = find_components(edges[:, is_majority], len(sizes))
    return components[sources]


def _stratify_groups(
    groups: Iterable[list[int]], splits: SplitArray, labels: IndexArray, fractions: SplitFractions
) -> dict[tuple[int, int], list[list[int]]]:
    """Greedily give each group of rows to the split in which its class has the largest deficit.

    Returns:
        The groups by (class, split). A group's class is that of its first row.
    """
    class_sizes = Counter(labels.tolist())
    counts = Counter(zip(labels.tolist(), splits.tolist(), strict=True))
    # Large groups go first, so that small ones can correct the imbalance.
    pending = sorted(groups, key=lambda rows: (-len(rows), labels.item(rows[0])))
    remaining = Counter(labels.item(rows[0]) for rows in pending)
    active_splits = [split for split in (TRAIN, TEST, VALIDATION) if fractions[split]]
    rounding_errors = Counter[int]()  # the deficit that finished classes left in each split
    strata = defaultdict[tuple[int, int], list[list[int]]](list)

    def get_deficits(label: int) -> dict[int, float]:
        return {s: fractions[s] * class_sizes[label] - counts[label, s] for s in active_splits}

    for rows in pending:
        label = labels.item(rows[0])
        deficits = get_deficits(label)
        empty_splits = [split for split in active_splits if not counts[label, split]]
        split = max(deficits, key=deficits.__getitem__)
        if len(empty_splits) >= remaining[label]:
            # A small class gets one image in each split before any split gets a second.
            split = empty_splits[0]
        elif 0 < deficits[split] < 1:
            candidates = (s for s in active_splits if deficits[s] > 0)
            split = max(candidates, key=lambda s: deficits[s] + rounding_errors[s])
        strata[label, split].append(rows)
        counts.update((labels.item(row), split) for row in rows)
        remaining[label] -= 1
        if not remaining[label]:
            rounding_errors.update(get_deficits(label))
    return strata


def _split_by_column(
    project: Project,
    labels: IndexArray,
    spec: SplitSpec,
    records: RecordArray,
    keys: KeyArray,
    save: bool,
) -> SplitArray:
    """Do the work of `get_splits` for a `spec` that has a column. `keys` are the items' hashes."""
    fractions = spec.fractions
    is_labelled = labels >= 0
    photos = _get_photos(project, len(labels))
    _, photo_groups = np.unique(photos, return_inverse=True)
    photo_ranks = get_min_ranks(_look_up_ranks(records, keys), photo_groups, len(photos))
    item_ranks = photo_ranks[photo_groups]
    groups = find_value_groups(project.metadata.get_table(), spec.column, photos)
    value_keys = hash_texts([f"{spec.column}\0{value}" for value in groups.values])
    value_ranks = _look_up_ranks(records, value_keys)
    is_named = np.array([value in spec.held_out for value in groups.values], bool)
    value_ranks[is_named] = 0

    # A group without a value keeps its items' rank. So does a new one that was wholly held out.
    group_ranks = get_min_ranks(item_ranks, groups.row_groups, groups.group_count)
    value_group_ranks = get_min_ranks(value_ranks, groups.value_groups, groups.group_count)
    is_trainable = is_labelled & (convert_ranks(item_ranks, fractions) <= TRAIN)
    has_trainable_row = np.zeros(groups.group_count, bool)
    has_trainable_row[groups.row_groups[is_trainable]] = True
    is_reassigned = has_trainable_row | ~np.isnan(value_group_ranks)
    reassigned_groups = groups.value_groups[is_reassigned[groups.value_groups]]
    group_ranks[reassigned_groups] = value_group_ranks[reassigned_groups]

    ranks = group_ranks[groups.row_groups]
    if (np.isnan(ranks) & is_labelled).any():
        merged_groups = _merge_near_duplicates(project, groups.row_groups, labels, ~np.isnan(ranks))
        ranks = _rank_new_groups(ranks, labels, merged_groups, spec)
        group_ranks[groups.row_groups] = ranks
    all_keys = np.concatenate([keys, value_keys])
    value_ranks = group_ranks[groups.value_groups]
    all_ranks = np.concatenate([np.fmin(item_ranks, ranks), value_ranks])
    if save:
        _save_ranks(project, spec, records, all_keys, all_ranks)
    splits = convert_ranks(ranks, fractions)
    was_test = convert_ranks(item_ranks, fractions) == TEST
    splits[was_test & (splits != TEST)] = NO_SPLIT
    return splits


def _rank_new_groups(
    ranks: RankArray, labels: IndexArray, groups: IndexArray, spec: SplitSpec
) -> RankArray:
    """Return the (n,) `ranks` with one for every labelled row, the same for a group's new rows."""
    group_ranks = get_min_ranks(ranks, groups, len(groups))
    inherited_ranks = group_ranks[groups]
    splits = convert_ranks(np.where(np.isnan(ranks), inherited_ranks, ranks), spec.fractions)
    targets = {s: spec.fractions[s] for s in (TRAIN, TEST, VALIDATION) if spec.fractions[s]}
    if spec.held_out and len(targets) > 1:
        targets.pop(TEST, None)  # The named values are the test split.
    is_labelled = labels >= 0
    new_groups = balance_groups(
        groups[is_labelled], labels[is_labelled], splits[is_labelled], targets
    )
    for split, group_ids in new_groups.items():
        low, high = _get_rank_bounds(spec.fractions)[split]
        # The smallest groups get the lowest ranks, so a larger test fraction takes them first.
        group_ranks[group_ids] = np.linspace(high, low, len(group_ids) + 2)[1:-1]
    new_ranks = group_ranks[groups]
    return np.where(np.isnan(ranks), new_ranks, ranks)


def _get_photos(project: Project, row_count: int) -> IndexArray:
    """Return for each row an id that the regions of one photo share."""
    pool = project.pool
    return pool.get_source_task_ids()[:row_count] if pool.regions else np.arange(row_count)


def _merge_near_duplicates(
    project: Project, groups: IndexArray, labels: IndexArray, is_ranked: NDArray[np.bool_]
) -> IndexArray:
    """Return `merge_groups` of `groups` and the pool's near duplicates."""
    # scikit-learn is slow to import, and a starting server should not wait for it.
    from ml_backend.export.near_duplicates import find_near_duplicate_groups

    # A deleted test image counts too, since a copy of it may be added later.
    included = (labels >= 0) | is_ranked
    features = project.pool.get_features()[: len(labels)]
    return merge_groups(groups, find_near_duplicate_groups(features, labels, included))


def _get_rank_bounds(fractions: SplitFractions) -> dict[int, tuple[float, float]]:
    train, validation, test = fractions
    held_out = round(test + validation, 4) if train else 1.0
    return {TEST: (0.0, test), VALIDATION: (test, held_out), TRAIN: (held_out, 1.0)}


def _look_up_ranks(records: RecordArray, keys: KeyArray) -> RankArray:
    """Return the rank in `records` of each of `keys`, or NaN."""
    ranks = np.full(len(keys), np.nan)
    _, key_indices, record_indices = np.intersect1d(keys, records["item"], return_indices=True)
    ranks[key_indices] = records["rank"][record_indices]
    return ranks


def _load_ranks(project: Project) -> tuple[SplitSpec | None, RecordArray]:
    """Return the latest split, and a record of the hash and rank of each ranked item or value."""
    if not (stored := project.store.get_metadata(SPLITS)):
        return None, np.zeros(0, _RECORD_TYPE)
    train, validation, test = stored["fractions"]
    held_out = tuple(stored.get("held_out", ()))
    spec = SplitSpec((train, validation, test), stored.get("column", ""), held_out)
    return spec, np.frombuffer(base64.b64decode(stored["ranks"]), _RECORD_TYPE)


def _save_ranks(
    project: Project, spec: SplitSpec, records: RecordArray, keys: KeyArray, ranks: RankArray
) -> None:
    """Store `spec`, and `records` updated with the `ranks` of `keys` that are not NaN."""
    is_ranked = ~np.isnan(ranks)
    ranked_keys = keys[is_ranked]
    current = np.rec.fromarrays([ranked_keys, ranks[is_ranked]], dtype=_RECORD_TYPE)
    is_kept = ~np.isin(records["item"], ranked_keys)
    encoded = base64.b64encode(records[is_kept].tobytes() + current.tobytes()).decode()
    stored: Json = {"fractions": list(spec.fractions), "ranks": encoded}
    if spec.column:
        stored |= {"column": spec.column, "held_out": list(spec.held_out)}
    if project.is_temporary_copy and stored != project.store.get_metadata(SPLITS):
        raise TemporaryCopyError("which images are held out")
    project.store.set_metadata(SPLITS, stored)

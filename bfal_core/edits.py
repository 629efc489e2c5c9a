"""Build an admin's corrections, each as a list of entries for `Learner.record` or `apply`."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from bfal_core.division import build_division, build_split
from bfal_core.learner import Learner
from bfal_core.log import Decision, Divide, Entry, Junk, Merge, Move, Rename, SetParent, Split
from bfal_core.validation import check_integer
from bfal_core.view import Class


def rename(learner: Learner, class_id: int, name: str) -> list[Entry]:
    """Build the entry that sets the name of class `class_id`."""
    return [Rename(_get_class(learner, class_id).id, name)]


def merge(learner: Learner, first_id: int, second_id: int, *more_ids: int) -> list[Entry]:
    """Build an entry for each class that merges into the largest named, or else largest, one."""
    class_ids = dict.fromkeys((first_id, second_id, *more_ids))
    if len(class_ids) < 2:
        raise ValueError(f"a merge needs two classes, got class {first_id} twice")
    labels = learner.labels()
    classes = [_get_class(learner, class_id) for class_id in class_ids]
    keep = max(classes, key=lambda class_: (class_.name is not None, (labels == class_.id).sum()))
    return [
        Merge(keep.id, drop.id, tuple(np.flatnonzero(labels == drop.id).tolist()))
        for drop in classes
        if drop is not keep
    ]


def move(learner: Learner, rows: Iterable[int], class_id: int) -> list[Entry]:
    """Build the entry that moves `rows` to class `class_id`, and confirms them there."""
    moved_rows = _check_rows(learner, rows)
    class_id = _get_class(learner, class_id).id
    sources = set(learner.labels()[list(moved_rows)].tolist()) - {class_id, -1}
    return [Move(moved_rows, class_id, tuple(sorted(sources)))]


def split(learner: Learner, rows: Iterable[int]) -> list[Entry]:
    """Build the entry that moves `rows` to a new class. It divides classes with look-alikes."""
    moved_rows = _check_rows(learner, rows)
    labels = learner.labels()
    sources = set(labels[list(moved_rows)].tolist()) - {-1}
    if len(sources) == 1 and (labels == min(sources)).sum() == len(moved_rows):
        raise ValueError("these rows are a whole class already; leave out those that should stay")
    return [build_split(learner, moved_rows, sorted(sources))]


def divide(
    learner: Learner, class_id: int, parts: Iterable[Iterable[int]], remaining: Iterable[int] = ()
) -> list[Entry]:
    """Build the entry that `Learner.divide` records."""
    return [build_division(learner, class_id, parts, remaining)]


def junk(learner: Learner, rows: Iterable[int]) -> list[Entry]:
    """Build the entry that excludes `rows` from all classes and questions."""
    return [Junk(_check_rows(learner, rows))]


def restore_labels(learner: Learner, class_ids: Mapping[int, int]) -> Move | None:
    """Build an entry that holds inferred rows in their earlier classes, without confirming them.

    `class_ids` maps each row to its earlier class. Returns None if no row can be restored.
    """
    labels = learner.labels()
    is_confirmed = learner.confirmed()
    held = tuple(
        (row, class_id)
        for row, class_id in class_ids.items()
        if row < len(labels) and labels[row] not in (class_id, -1) and not is_confirmed[row]
    )
    if not held:
        return None
    # Naming a class in a Move reopens it, in case the model closed it after it lost its rows.
    [(largest_id, _)] = Counter(class_id for _, class_id in held).most_common(1)
    return Move((), largest_id, held=held)


def dependents(learner: Learner, *keys: Hashable) -> list[Hashable]:
    """Return the keys of the later decisions that depend on the entries at `keys`, in log order."""
    undone_keys = set(keys)
    chain: dict[Hashable, Entry] = {}
    for entry_key, entry in learner.log.items():
        candidates = chain.values() if isinstance(entry, Decision) else ()
        if entry_key in undone_keys or any(_depends_on(entry, earlier) for earlier in candidates):
            chain[entry_key] = entry
    return [key for key in chain if key not in undone_keys]


def _depends_on(later: Entry, earlier: Entry) -> bool:
    match earlier, later:
        case Split(), Merge(keep, drop):
            return keep in earlier.new_ids or drop in earlier.new_ids
        case Split(), Divide(divided_ids=divided_ids):
            return any(class_id in earlier.new_ids for class_id in divided_ids)
        case Split(), Rename(target_id) | SetParent(target_id) | Move(class_id=target_id):
            return target_id in earlier.new_ids
        case Merge(keep, _, merged_rows), Move(rows, target):
            return target == keep and not set(rows).isdisjoint(merged_rows)
    return False


def _check_rows(learner: Learner, rows: Iterable[int]) -> tuple[int, ...]:
    checked = tuple(dict.fromkeys(check_integer("row", row, len(learner)) for row in rows))
    if not checked:
        raise ValueError("rows is empty")
    return checked


def _get_class(learner: Learner, class_id: int) -> Class:
    for class_ in learner.classes():
        if class_.id == class_id:
            return class_
    raise ValueError(f"there is no class {class_id!r}")

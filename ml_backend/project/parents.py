"""The parent of each class: the admin's, or else the one that a user's file gives its name."""

from collections.abc import Mapping
from functools import lru_cache

from bfal_core.partition.names import get_name_key
from ml_backend.project.inherited_rows import START_MODEL_PARENTS
from ml_backend.project.snapshot import Snapshot
from ml_backend.store import MetadataKey, Store

# {class name: parent name} of each input. They are stored, since a stopped project reads no input.
TEMPLATE_PARENTS = MetadataKey[Mapping[str, str]]("parents in the template", {})
CATALOGUE_PARENTS = MetadataKey[Mapping[str, str]]("parents in the catalogue", {})
LABEL_FILE_PARENTS = MetadataKey[Mapping[str, str]]("parents in the labels file", {})
# The lowest comes first.
_KEYS_BY_PRECEDENCE = (START_MODEL_PARENTS, TEMPLATE_PARENTS, CATALOGUE_PARENTS, LABEL_FILE_PARENTS)


def load_imported_parents(store: Store) -> dict[str, str]:
    """Return the parent name that the inputs give each class name, by `get_name_key`."""
    return {
        get_name_key(name): parent
        for key in _KEYS_BY_PRECEDENCE
        for name, parent in store.get_metadata(key).items()
    }


def resolve_parents(store: Store, snapshot: Snapshot) -> dict[int, str]:
    """Return the parent name of each class id that has a parent.

    A renamed class keeps the parent of the name that it was imported as, unless its new name has
    one. A class that the admin took out of its parent has none.
    """
    imported_parents = load_imported_parents(store)
    imported_names = _find_imported_names(snapshot) if imported_parents else {}
    parents = {}
    for class_ in snapshot.classes:
        parent = class_.parent
        for name in filter(None, (class_.name, imported_names.get(class_.id))):
            if parent is None:
                parent = imported_parents.get(get_name_key(name))
        if parent:
            parents[class_.id] = parent
    return parents


@lru_cache(maxsize=1)
def _find_imported_names(snapshot: Snapshot) -> dict[int | None, str]:
    """Return the name of the first label that was imported into each class id."""
    labels = reversed(list(snapshot.imported_labels.values()))
    return {label.class_id: label.name for label in labels}

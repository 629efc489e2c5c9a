"""Class names, and whether each came from a rename or from labels."""

import re
import unicodedata
from collections import Counter, defaultdict

# Imported labels that are equal, and begin with this, form a class without naming it.
UNNAMED_PREFIX = "(unnamed) "


def get_name_key(name: str) -> str:
    """Return the key under which spellings of one class name are equal.

    `Cat`, `cat` and `cat.` have one key, as do `1` and `1.0`. A single character keeps its case,
    because `A` and `a` are different glyphs.
    """
    if len(name) == 1:
        return name
    key = unicodedata.normalize("NFKC", name).casefold()
    return key.removesuffix(".0") if re.fullmatch(r"\d+\.0", key) else key.rstrip(".") or key


class ClassNames:
    """Maps class ids to names and back. `label_counts` has each class's number of labels."""

    def __init__(self) -> None:
        self.name_by_id: dict[int, str] = {}
        self.parent_by_id: dict[int, str] = {}
        self.label_counts: Counter[int] = Counter()
        self._ids: defaultdict[str, set[int]] = defaultdict(set)
        self._renamed_ids: set[int] = set()
        self._imported_ids: dict[tuple[str | None, str], int] = {}
        self._former_ids: defaultdict[str, set[int]] = defaultdict(set)

    def get_ids(self, name: str) -> set[int]:
        """Return the ids of the classes that have any spelling of `name`."""
        return self._ids.get(get_name_key(name), set())

    def get_former_ids(self, name: str) -> set[int]:
        """Return the ids of the classes that were renamed from `name`."""
        return self._former_ids.get(get_name_key(name), set())

    def get_imported_id(self, name: str, source: str | None) -> int | None:
        """Return the class of the latest label with `name` from `source`, if that is an import."""
        return self._imported_ids.get((source, get_name_key(name)))

    def depends_on_one_label(self, class_id: int) -> bool:
        """Return whether the class's name has no source other than a single label."""
        return self.label_counts[class_id] == 1 and class_id not in self._renamed_ids

    def rename_class(self, class_id: int, name: str) -> None:
        self._renamed_ids.add(class_id)
        if class_id in self.name_by_id:
            self._former_ids[get_name_key(self.name_by_id[class_id])].add(class_id)
        self._set_name(class_id, name)

    def add_label(self, class_id: int, name: str, source: str | None) -> None:
        self.label_counts[class_id] += 1
        # An import keeps its own vocabulary after a rename, whereas the picker shows current names.
        if source not in (None, "picker"):
            self._imported_ids[source, get_name_key(name)] = class_id
        if class_id not in self.name_by_id and not name.startswith(UNNAMED_PREFIX):
            self._renamed_ids.discard(class_id)
            self._set_name(class_id, name)

    def remove_label(self, class_id: int) -> None:
        """Decrement the class's label count. Clear a name that depended on that label alone."""
        if self.depends_on_one_label(class_id):
            self._set_name(class_id, "")
        self.label_counts[class_id] -= 1

    def merge_classes(self, keep_id: int, drop_id: int) -> None:
        """Move the labels of class `drop_id` to `keep_id`, and its name if `keep_id` has none."""
        if parent := self.parent_by_id.pop(drop_id, None):
            self.parent_by_id.setdefault(keep_id, parent)
        self.label_counts[keep_id] += self.label_counts.pop(drop_id, 0)
        self.rename_class(keep_id, self.name_by_id.get(keep_id) or self.name_by_id.get(drop_id, ""))
        self._set_name(drop_id, "")

    def _set_name(self, class_id: int, name: str) -> None:
        self._ids[get_name_key(self.name_by_id.pop(class_id, ""))].discard(class_id)
        if name:
            self.name_by_id[class_id] = name
            self._ids[get_name_key(name)].add(class_id)

"""Convert format 1's facts to format 2's entries. Task ID's image becomes the item `task:ID`."""

import json
import sqlite3
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any, NamedTuple

from ml_backend.store.format1.partition import Partition
from ml_backend.store.format1.votes import Fact, FinalClass, compute_final_classes

# The JSON of format 2, but with source task ids in place of items.
Entry = dict[str, Any]

_IMAGE_FIELDS = ("query", "sample", "row")


class LogRow(NamedTuple):
    origin: str
    owner: int | None
    entry: Entry


def upgrade_log(connection: sqlite3.Connection) -> None:
    """Fill the table `log` from `log_1` and `founders`, and drop those two."""
    query = f"SELECT {', '.join(Fact._fields)} FROM log_1 ORDER BY revision, key"
    facts = list(map(Fact._make, connection.execute(query)))
    metadata = {key: json.loads(value) for key, value in connection.execute("SELECT * FROM meta")}
    founders = dict(connection.execute("SELECT image, class_id FROM founders"))
    actions = dict(connection.execute("SELECT id, action FROM edits"))
    annotators = dict(connection.execute("SELECT id, annotator FROM annotations"))
    has_labels_file = metadata.get("params", {}).get("labels")
    label_sources = {"annotation": "picker", "file": "file" if has_labels_file else "folder"}

    converter = Converter(founders)
    undone_images = defaultdict[int, list[int]](list)
    for (origin, owner), group in groupby(facts, lambda fact: (fact.origin, fact.owner)):
        owner_facts = list(group)
        active_facts = [fact for fact in owner_facts if not fact.withdrawn]
        if origin == "edit":
            undone_images[owner] += (fact.image for fact in owner_facts if fact.withdrawn)
        if active_facts and origin == "edit":
            converter.convert_edit(owner, actions[owner], active_facts)
        elif active_facts:
            label_source = label_sources.get(origin, origin)
            converter.convert_evidence(active_facts, annotators.get(owner), label_source)
    active_facts = [fact for fact in facts if not fact.withdrawn]
    provisional = metadata.get("provisional") or ()
    rows = converter.build_log(compute_final_classes(active_facts, founders, provisional))

    insert = "INSERT INTO log VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
    for number, (origin, owner, entry) in enumerate(rows, 1):
        task_ids = [entry[name] for name in _IMAGE_FIELDS if name in entry] + entry.get("rows", [])
        values = (origin, owner, _serialize_entry(entry), number, False, json.dumps(task_ids))
        connection.execute(insert, (number, f"{origin}:{number}", *values))
    # Of an undone edit, the history page needs only the images.
    undone_edits = undone_images.keys() - {row.owner for row in rows if row.origin == "edit"}
    for number, edit in enumerate(sorted(undone_edits), len(rows) + 1):
        text = _serialize_entry({"rows": list(dict.fromkeys(undone_images[edit]))})
        connection.execute(insert, (number, f"edit:{number}", "edit", edit, text, None, True, None))
    connection.execute("DELETE FROM meta WHERE key = 'provisional'")
    connection.execute("DROP TABLE log_1")
    connection.execute("DROP TABLE founders")


def _serialize_entry(entry: Entry) -> str:
    items: Entry = {name: f"task:{entry[name]}" for name in _IMAGE_FIELDS if name in entry}
    if "rows" in entry:
        items["rows"] = [f"task:{task_id}" for task_id in entry["rows"]]
    return json.dumps(entry | items)


def _build_move(kind: str, images: list[int], class_id: int, source_ids: list[int]) -> Entry:
    return {"kind": kind, "rows": images, "class_id": class_id, "sources": source_ids, "held": None}


class Converter:
    """Builds the entries in order, and replays each to know which class a later edit meant."""

    def __init__(self, founders: dict[int, int]) -> None:
        self._unused_ids = dict(founders)  # by image
        self._last_id = max(founders.values(), default=0)
        self._partition = Partition()
        self._rows: list[LogRow] = []
        self._label_ids: dict[str, int] = {}  # a label kept its class through renames

    def convert_evidence(self, facts: list[Fact], annotator: int | None, label_source: str) -> None:
        """Add the answers and the label of one annotation, choice or line of a file."""
        for fact in facts:
            if fact.kind == "answer" and fact.sample is not None:
                entry: Entry = {"kind": "answer", "query": fact.image, "sample": fact.sample}
                entry["same"] = None if fact.same is None else bool(fact.same)
                entry["by"] = None if annotator is None else str(annotator)
                self._add_entry(
                    entry | {"format": "pair", "expected": None}, fact.origin, fact.owner
                )
        labels = [fact for fact in facts if fact.kind == "label"]
        if not labels or not (name := labels[0].name):
            return
        # A picked name came with a second label, of the image through which a class had that name.
        if name not in self._label_ids:
            class_id = self._ensure_class(labels[-1].image)
            is_taken = class_id in map(self._partition.get_current_id, self._label_ids.values())
            self._label_ids[name] = self._allocate_id() if is_taken else class_id
        entry = {"kind": "label", "row": labels[0].image, "name": name, "by": label_source}
        entry["class_id"] = self._label_ids[name]
        self._add_entry(entry, labels[0].origin, labels[0].owner)

    def convert_edit(self, edit: int, action: str, facts: list[Fact]) -> None:
        """Add the entry of one edit, which format 1 stored as weighted votes and names."""
        votes = [(fact.image, fact.sample, fact.same) for fact in facts if fact.sample is not None]
        entry: Entry
        if action == "junk":
            entry = {"kind": "junk", "rows": [fact.image for fact in facts]}
        elif not votes:
            class_id = self._ensure_class(facts[-1].image)
            entry = {"kind": "rename", "class_id": class_id, "name": facts[-1].name or ""}
        elif action == "merge":
            other_id = self._ensure_class(votes[-1][0])
            class_id = self._ensure_class(votes[-1][1])
            entry = {"kind": "merge", "class_id": class_id, "other_id": other_id}
            entry |= {"rows": self._partition.get_members(other_id), "held": None}
        else:
            entry = self._convert_move(votes, is_split=action == "split")
        self._add_entry(entry, "edit", edit)

    def build_log(self, final_classes: dict[int, FinalClass]) -> list[LogRow]:
        """Return the log, corrected so that it ends in `final_classes`, with their ids.

        Corrections are needed where votes contradict each other or an edit, since the two formats
        weigh those differently.
        """
        final_ids = self._match_ids(final_classes)
        for class_id, final_id in final_ids.items():
            images, name = final_classes[final_id]
            misplaced = [i for i in images if self._partition.get_class_id(i) != class_id]
            if misplaced and (name or len(images) > 1):
                self._add_correction(_build_move("move", misplaced, class_id, []))
        for class_id, final_id in final_ids.items():
            if (name := final_classes[final_id].name) != self._partition.names.get(class_id):
                self._add_correction({"kind": "rename", "class_id": class_id, "name": name or ""})
        for taken_id in sorted(set(final_ids.values()) - final_ids.keys()):
            final_ids[taken_id] = self._allocate_id()
        if self._rows:  # This reserves all ids so far, so that none is allocated again.
            self._add_entry({"kind": "close", "class_id": self._last_id + 1})
        for _, _, entry in self._rows:
            for name in entry.keys() & {"class_id", "other_id"}:
                entry[name] = final_ids.get(entry[name], entry[name])
            if "sources" in entry:
                entry["sources"] = [final_ids.get(source, source) for source in entry["sources"]]
        return self._rows

    def _match_ids(self, final_classes: dict[int, FinalClass]) -> dict[int, int]:
        """Map the replayed class ids one to one to format 1's, by the images in common."""
        for images, _ in final_classes.values():
            self._ensure_class(images[0])
        overlaps = Counter(
            (self._partition.get_class_id(image), final_id)
            for final_id, (images, _) in final_classes.items()
            for image in images
        )
        matches: dict[int, int] = {}
        unmatched = set(final_classes)
        for (class_id, final_id), _ in overlaps.most_common():
            if class_id is not None and class_id not in matches and final_id in unmatched:
                matches[class_id] = final_id
                unmatched.remove(final_id)
        return matches | {self._allocate_id(): final_id for final_id in sorted(unmatched)}

    def _add_correction(self, entry: Entry) -> None:
        """Add `entry` to the last edit about its images or name, so that an undo reverts both."""
        for origin, owner, earlier in reversed(self._rows):
            if entry["kind"] == "move":
                is_related = not set(entry["rows"]).isdisjoint(earlier.get("rows", ()))
            else:
                is_related = earlier["kind"] == "rename" and earlier["name"] == entry["name"]
            if origin == "edit" and is_related and earlier["kind"] != "junk":
                self._add_entry(entry, origin, owner)
                return
        self._add_entry(entry)

    def _convert_move(self, votes: list[tuple[int, int, int | None]], is_split: bool) -> Entry:
        """Convert a no vote for each moved image, and then yes votes with the target's image."""
        left_behind = {image: sample for image, sample, same in votes if not same}
        last_image, last_sample, is_last_yes = votes[-1]
        # With no other image to attach, the last votes are about the images that stayed.
        target = last_sample if is_last_yes else last_image
        moved = [image for image, sample, same in votes if same and sample == target]
        source_ids = dict.fromkeys(map(self._ensure_class, left_behind.values()))
        if is_split:
            class_id = self._unused_ids.pop(target, 0) or self._allocate_id()
            images = list(dict.fromkeys([target, *moved]))
            return _build_move("split", images, class_id, list(source_ids))
        class_id = self._ensure_class(target)
        return _build_move(
            "move", moved or [target], class_id, list(source_ids.keys() - {class_id})
        )

    def _ensure_class(self, image: int) -> int:
        """Return the id of the image's class, which is opened if the image has none."""
        class_id = self._partition.get_class_id(image)
        if class_id is None:
            founders = filter(self._unused_ids.get, self._partition.get_cluster_images(image))
            founder = next(founders, None)
            class_id = self._allocate_id() if founder is None else self._unused_ids.pop(founder)
            self._add_entry({"kind": "open", "class_id": class_id, "row": image})
        return class_id

    def _allocate_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def _add_entry(self, entry: Entry, origin: str = "format 1", owner: int | None = None) -> None:
        self._rows.append(LogRow(origin, owner, entry))
        match entry["kind"]:
            case "answer" if entry["same"] is not None:
                self._partition.add_answer(entry["query"], entry["sample"], entry["same"])
            case "label":
                self._partition.add_label(entry["row"], entry["name"], entry["class_id"])
            case "open":
                self._partition.open_class(entry["class_id"], entry["row"])
            case "rename":
                self._partition.rename_class(entry["class_id"], entry["name"])
            case "merge":
                self._partition.merge_classes(entry["class_id"], entry["other_id"])
            case "move" | "split":
                self._partition.move_images(entry["rows"], entry["class_id"], entry["sources"])

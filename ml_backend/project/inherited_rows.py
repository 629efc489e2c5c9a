"""Give a learner the exemplars of the model `start_from`, as labelled rows outside the pool.

They are items of the log that have features and no image. So they train the model like deleted
images, no question shows them, and the pool's own labels are all inferred.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from bfal_core import Answer, Entry, Label, Learner, Open
from bfal_core.arrays import Float32Array
from ml_backend.formatting import format_class_label
from ml_backend.pool.start_model import StartModel
from ml_backend.store import MetadataKey

SOURCE = "model"
START_MODEL_PARENTS = MetadataKey[Mapping[str, str]]("parents in the start model", {})


class InheritedRows(NamedTuple):
    """(m, d) exemplars, the class id that each has now, and the name of each id."""

    features: Float32Array
    class_ids: list[int]
    names: Mapping[int, str | None]


def list_inherited_items(model: StartModel) -> list[str]:
    """Return the item name of each exemplar."""
    prefix = f"exemplar:{model.manifest.weights_sha256[:8]}"
    return [f"{prefix}:{index}" for index in range(len(model.class_ids))]


def build_inherited_entries(
    model: StartModel, rows: list[int], keep_ids: bool
) -> dict[Hashable, Entry]:
    """Return the entries that put the exemplars, at the learner's `rows`, into their classes.

    A named class gets labels. An unnamed one may be a duplicate, so it gets answers, which later
    answers can join to any other class. With `keep_ids`, the classes have the model's ids.
    """
    names = {
        class_.id: class_.name
        for class_ in model.manifest.classes
        if class_.name != format_class_label(class_.id, None)
    }
    entries: dict[Hashable, Entry] = {}
    first_rows: dict[int, int] = {}
    items = list_inherited_items(model)
    for item, row, class_id in zip(items, rows, model.class_ids.tolist(), strict=True):
        first_row = first_rows.setdefault(class_id, row)
        if class_id in names:
            entries[item] = Label(row, names[class_id], SOURCE, class_id if keep_ids else None)
        elif row != first_row:
            entries[item] = Answer(row, first_row, True)
        elif keep_ids:
            entries[item] = Open(class_id, row)
    return entries


def get_inherited_rows(learner: Learner, rows: list[int], features: Float32Array) -> InheritedRows:
    """Return those of the exemplars at `rows`, with (m, d) `features`, that have a class."""
    class_ids = learner.member_classes(rows)
    indices = [index for index, class_id in enumerate(class_ids) if class_id]
    kept = features if len(indices) == len(features) else features[indices]
    names = {class_.id: class_.name for class_ in learner.classes()}
    return InheritedRows(kept, list(filter(None, class_ids)), names)

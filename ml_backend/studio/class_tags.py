"""The source template's tags for the class of an image or a region, and their results."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from xml.etree import ElementTree

from bfal_core.partition.names import get_name_key
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.studio import templates
from ml_backend.studio.client import StudioClient
from ml_backend.studio.pairs import get_result_values
from ml_backend.studio.templates import ImageTags

NO_TAG = "none"
# Label Studio copies this id into an annotation that is created from the prediction, where it
# remains after the prediction is deleted.
PREDICTED_RESULT_ID = "bfal-predicted"
# Controls that only regions have. Their choices are `Label` tags.
REGION_CONTROLS = ("RectangleLabels", "EllipseLabels", "PolygonLabels", "Labels")
# The result field of each control that can hold a class, in order of preference.
VALUE_FIELDS = {
    **{control: control.lower() for control in REGION_CONTROLS},
    "Choices": "choices",
    "Taxonomy": "taxonomy",
    "TextArea": "text",
}

# Gives a choice's parent class in a control that cannot nest. Label Studio ignores the attribute.
PARENT_ATTRIBUTE = "supercategory"

# The path from a root choice down to a nested one.
Branch = tuple[str, ...]

SHAPE_TAGS = ("Rectangle", "Ellipse", "Polygon")
_DRAWING_TAGS = (*SHAPE_TAGS, *(f"{shape}Labels" for shape in SHAPE_TAGS))
# A key of the results that bfal predicts. The editor drops it, so in an annotation it shows that
# the result was copied without review.
BFAL_RESULT_MARKER = "by_bfal"


@dataclass(frozen=True)
class ClassTag:
    """A control that holds an image's class.

    `choices` maps each class name, as annotators see it, to what Label Studio stores for it: the
    alias where there is one. It is None where the control takes any name.
    """

    name: str
    to_name: str
    type: str
    choices: Mapping[str, Branch] | None
    nested: bool = False  # whether a result holds whole branches
    item_index: int | None = None  # of the image, for a `perItem` control on a list of images
    parents: Mapping[str, str] = field(default_factory=dict)  # by class name

    @property
    def signature(self) -> str | None:
        """A string that changes whenever annotations would be parsed differently, or None."""
        # A TextArea may hold anything, such as a caption, so it is never read.
        if self.type == "TextArea":
            return None
        renamed = sorted(item for item in (self.choices or {}).items() if item[1] != (item[0],))
        digest = hashlib.sha256(ascii(renamed).encode()).hexdigest()[:16]
        name = self.name if self.item_index is None else f"{self.name}[{self.item_index}]"
        return f"{name} {digest}" if renamed else name

    def accepts_name(self, class_name: str) -> bool:
        """Return whether the control has a choice for `class_name`."""
        return self.make_result(class_name) is not None

    def make_result(self, class_name: str, parent: str | None = None) -> list[Json] | None:
        """Return a prediction's result for `class_name`, or None if there is no such choice.

        `parent` is used by a nested control that takes any name. Others have their own branches.
        """
        branch: Branch | None = (parent, class_name) if parent else (class_name,)
        if self.choices is not None:
            branch = (
                self.choices.get(class_name)
                or self._branch_by_alias.get(class_name)
                or self._branch_by_key.get(get_name_key(class_name))
            )
        if branch is None:
            return None
        value = {VALUE_FIELDS[self.type]: [list(branch) if self.nested else branch[-1]]}
        control = {"from_name": self.name, "to_name": self.to_name, "type": self.type.lower()}
        item = {} if self.item_index is None else {"item_index": self.item_index}
        return [{"id": PREDICTED_RESULT_ID, **control, **item, "value": value}]

    def get_class_name(self, stored: object) -> str | None:
        """Return the class name of a `stored` choice, or None if it is invalid or not a leaf."""
        parts: list[Any] = stored if isinstance(stored, list) else [stored]
        if not (parts and all(isinstance(part, str) and part.strip() for part in parts)):
            return None
        if (branch := tuple(parts)) in self._parent_branches:
            return None
        return self._name_by_branch.get(branch, branch[-1])

    @cached_property
    def _name_by_branch(self) -> dict[Branch, str]:
        return {branch: name for name, branch in (self.choices or {}).items()}

    @cached_property
    def _branch_by_key(self) -> dict[str, Branch]:
        return {get_name_key(name): branch for name, branch in (self.choices or {}).items()}

    @cached_property
    def _branch_by_alias(self) -> dict[str, Branch]:
        return {branch[-1]: branch for branch in self._name_by_branch}

    @cached_property
    def _parent_branches(self) -> set[Branch]:
        return {branch[:-1] for branch in self._name_by_branch}


def find_class_tag(
    studio: StudioClient, project: int, tag_name: str | None = None, image_field: str | None = None
) -> ClassTag | None:
    """Return the control `tag_name` on the image in `image_field`, or else its only control."""
    if tag_name == NO_TAG:
        return None
    tags = parse_class_tags(studio.get_label_config(project), image_field)
    names = ", ".join([*(tag.name for tag in tags), NO_TAG])
    if tag_name is not None:
        for tag in tags:
            if tag.name == tag_name:
                return tag
        raise BfalError(f"label_tag must be one of {names}, not {tag_name!r}")
    for kind in VALUE_FIELDS:
        match [tag for tag in tags if tag.type == kind]:
            case [only]:
                return only
            case [_, *_] if kind != "TextArea":
                raise BfalError(
                    f"project {project} has several {kind} tags: set label_tag to one of {names}"
                )
    return None


def parse_class_tags(template: str, image_field: str | None = None) -> list[ClassTag]:
    """Return the controls that can hold the class of the whole image in `image_field`."""
    # Label Studio's own parsed form loses the tree of a Taxonomy.
    elements = templates.parse_elements(template)
    image_tags = ImageTags.from_template(template, image_field)
    images = {element.get("name", "") for element in elements if element.tag == "Image"}
    images = set(filter(image_tags.has_tag, images))
    tags = []
    for element in elements:
        is_class_control = element.tag in VALUE_FIELDS and element.tag not in REGION_CONTROLS
        targets = [name for name in element.get("toName", "").split(",") if name in images]
        if is_class_control and targets and not is_attribute_true(element, "perRegion"):
            tag = parse_class_tag(element, targets[0])
            if is_attribute_true(element, "perItem"):
                tag = replace(tag, item_index=image_tags.get_item_index(targets[0]))
            tags.append(tag)
    return tags


def parse_choice_names(template: str) -> list[str]:
    """Return the displayed name of every choice and region label in `template`."""
    return [
        templates.parse_choice_name(value)
        for element in templates.parse_elements(template)
        if element.tag in ("Choice", "Label") and (value := element.get("value"))
    ]


def parse_choice_parents(template: str) -> Mapping[str, str]:
    """Return the parent class of each choice in `template` that has one, by displayed name."""
    elements = templates.parse_elements(template)
    return parse_class_tag(elements[0], "").parents if elements else {}


def get_consensus_label(task: Json, tag: ClassTag) -> str | None:
    """Return the ground-truth choice of `task`, or else its most frequent one. A tie gives None."""
    votes = [(a, name) for a in task["annotations"] if (name := _get_choice(a, tag)) is not None]
    truths = [name for annotation, name in votes if annotation.get("ground_truth")]
    ranked = Counter(truths or [name for _, name in votes]).most_common(2)
    if not ranked or (len(ranked) == 2 and ranked[0][1] == ranked[1][1]):
        return None
    return ranked[0][0]


def _get_choice(annotation: Json, tag: ClassTag) -> str | None:
    """Return the class that a person chose in `annotation`, or None unless there is exactly one."""
    result = annotation.get("result")
    if annotation.get("was_cancelled") or not isinstance(result, list):
        return None
    if tag.item_index is not None:
        result = ImageTags({tag.to_name: tag.item_index}).filter_results(result)
    # Only the editor records a lead time: without one, nobody has looked at the prediction.
    if not annotation.get("lead_time"):
        result = [
            item
            for item in result
            if isinstance(item, dict) and item.get("id") != PREDICTED_RESULT_ID
        ]
    values = get_result_values(result, tag.name, VALUE_FIELDS[tag.type])
    names = set(map(tag.get_class_name, values)) - {None}
    return names.pop() if len(names) == 1 else None


def parse_class_tag(element: ElementTree.Element, to_name: str) -> ClassTag:
    """Parse the control `element`, which labels the image tag `to_name`."""
    name = element.get("name", "")
    kind = element.tag
    nested = kind == "Taxonomy" or is_attribute_true(element, "allowNested")
    if kind == "TextArea" or "$" in element.get("value", "") or element.get("apiUrl"):
        return ClassTag(name, to_name, kind, None, nested)
    branches = list(_iter_branches(element))
    # A name such as "Other" can occur below several parents.
    name_counts = Counter(displayed[-1] for displayed, _, _ in branches)
    choices = {}
    parents = {}
    for displayed, stored, parent in branches:
        class_name = displayed[-1] if name_counts[displayed[-1]] == 1 else " / ".join(displayed)
        choices[class_name] = stored if nested else stored[-1:]
        if parent:
            parents[class_name] = parent
    return ClassTag(name, to_name, kind, choices, nested, parents=parents)


def _iter_branches(
    parent: ElementTree.Element, displayed: Branch = (), stored: Branch = ()
) -> Iterator[tuple[Branch, Branch, str | None]]:
    """Yield the displayed branch, stored branch and parent class of each choice below `parent`."""
    for child in parent:
        if child.tag in ("Choice", "Label") and (value := child.get("value")):
            text = templates.parse_choice_name(value)
            branch = ((*displayed, text), (*stored, child.get("alias") or value))
            yield *branch, displayed[-1] if displayed else child.get(PARENT_ATTRIBUTE)
            yield from _iter_branches(child, *branch)
        else:
            yield from _iter_branches(child, displayed, stored)


def is_attribute_true(element: ElementTree.Element, attribute: str) -> bool:
    """Return whether `attribute` is "true", ignoring case as the editor does."""
    return (attribute.lower(), "true") in ((k.lower(), v.lower()) for k, v in element.items())


@dataclass(frozen=True)
class RegionTags:
    """Maps the name of each drawing control to the tag that holds its regions' class, or None."""

    class_tags: Mapping[str, ClassTag | None]

    @property
    def names(self) -> list[str]:
        """The class names that the template offers."""
        tags = filter(None, self.class_tags.values())
        return list(dict.fromkeys(name for tag in tags for name in tag.choices or ()))

    @property
    def parents(self) -> dict[str, str]:
        """The parent class of each of `names` that has one."""
        tags = filter(None, self.class_tags.values())
        return {name: parent for tag in tags for name, parent in tag.parents.items()}

    def accepts_name(self, class_name: str) -> bool:
        """Return whether any control's regions can have the class `class_name`."""
        return any(tag and tag.accepts_name(class_name) for tag in self.class_tags.values())

    def read_class_name(self, control: str, labels: Json) -> str | None:
        """Return the class of a region drawn with `control`, from its `labels` by tag name."""
        tag = self.class_tags.get(control)
        return tag.get_class_name(labels.get(tag.name)) if tag and tag.signature else None

    def build_results(self, region_id: str, geometry: Json, class_name: str) -> list[Json] | None:
        """Return a predicted region's results, or None if the template lacks `class_name`."""
        tag = self.class_tags.get(geometry["from_name"])
        class_results = tag.make_result(class_name) if tag else None
        if tag is None or class_results is None:
            return None
        region = self.build_unlabeled_result(region_id, geometry)
        labeled = region | {key: class_results[0][key] for key in ("from_name", "type")}
        labeled["value"] = geometry["value"] | class_results[0]["value"]
        return [labeled] if tag.name == geometry["from_name"] else [region, labeled]

    @staticmethod
    def build_unlabeled_result(region_id: str, geometry: Json) -> Json:
        """Return a predicted region without a class. It keeps the label that it was drawn with."""
        return geometry | {"id": region_id, BFAL_RESULT_MARKER: True}


def has_region_tags(template: str) -> bool:
    """Return whether `template` can draw rectangles, ellipses or polygons."""
    return bool(parse_region_tags(template).class_tags)


def fetch_region_tags(
    studio: StudioClient, project: int, label_tag: str | None = None, image_field: str | None = None
) -> RegionTags:
    """Parse the template of `project`, and raise BfalError if it cannot draw regions."""
    tags = parse_region_tags(studio.get_label_config(project), label_tag, image_field)
    if not tags.class_tags:
        image = f" on the image {image_field!r}" if image_field else ""
        raise BfalError(
            f"regions: the template of project {project} has no rectangles, ellipses or "
            f"polygons{image}"
        )
    return tags


def parse_region_tags(
    template: str, label_tag: str | None = None, image_field: str | None = None
) -> RegionTags:
    """Find the controls that draw on the image in `image_field`, and the class tag of each.

    The class tag is `label_tag`, or else the first that offers more than one choice.
    """
    image_tags = ImageTags.from_template(template, image_field)
    elements = [
        element
        for element in templates.parse_elements(template)
        if image_tags.has_tag(element.get("toName", ""))
    ]
    controls = [element for element in elements if element.tag in _DRAWING_TAGS]
    per_region_tags = [
        element
        for kind in VALUE_FIELDS
        for element in elements
        if element.tag == kind
        and kind not in _DRAWING_TAGS
        and (kind == "Labels" or is_attribute_true(element, "perRegion"))
    ]
    names = [tag.get("name", "") for tag in controls + per_region_tags if tag.tag in VALUE_FIELDS]
    if controls and label_tag not in (None, NO_TAG, *names):
        allowed = ", ".join([*names, NO_TAG])
        raise BfalError(f"label_tag must be one of {allowed}, not {label_tag!r}")

    class_tags = {}
    for control in controls:
        image_name = control.get("toName", "")
        has_own_labels = control.tag in VALUE_FIELDS
        candidates = [control] if has_own_labels else []
        candidates += [
            element
            for element in per_region_tags
            if element.get("toName") == image_name
            and not (has_own_labels and element.tag == "Labels")
        ]
        tags = [parse_class_tag(element, image_name) for element in candidates]
        tags = [tag for tag in tags if label_tag in (None, tag.name)]
        preferred = filter(_offers_several_choices, tags)
        class_tags[control.get("name", "")] = next(preferred, tags[0] if tags else None)
    return RegionTags(class_tags)


def _offers_several_choices(tag: ClassTag) -> bool:
    # `choices` is None for a tag whose choices come from the task.
    return bool(tag.signature) and len(tag.choices or ()) != 1

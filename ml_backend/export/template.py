"""Labeling templates: building one for exported tasks, and adding choices to a team's own."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from ml_backend.review.errors import ConflictError
from ml_backend.studio.class_tags import (
    PARENT_ATTRIBUTE,
    REGION_CONTROLS,
    SHAPE_TAGS,
    VALUE_FIELDS,
    ClassTag,
    RegionTags,
)
from ml_backend.studio.templates import build_choice_attributes, parse_choice_name

Parents = Mapping[str, str]  # parent names by class name
NO_PARENTS: Parents = MappingProxyType({})

# The names in Label Studio's own template for image classification.
CHOICES_TAG = ClassTag("choice", "image", "Choices", None)
NEW_CONTROL_NAME = "bfal_class"
MAX_INLINE_CHOICES = 20
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# An XML parser would normalize these whitespace characters to spaces.
_ENTITIES = {'"': "&quot;", "\t": "&#9;", "\n": "&#10;", "\r": "&#13;"}


class _Element(NamedTuple):
    type: str
    attributes: dict[str, str]
    control_name: str | None  # its own `name`, or that of its nearest ancestor that has one
    end_offset: int  # in bytes: the start of its closing tag, or the end of an empty tag
    is_empty_tag: bool


def make_template(class_names: Iterable[str], parents: Parents = NO_PARENTS) -> str:
    """Return a template that classifies whole images as one of `class_names`."""
    choices = _format_choices(sorted(set(class_names)), "Choice", parents)
    layout = "select" if len(choices) > MAX_INLINE_CHOICES else "inline"
    lines = "".join(f"    {choice}\n" for choice in choices)
    return (
        '<View>\n  <Image name="image" value="$image" maxWidth="720px"/>\n'
        f'  <Choices name="{CHOICES_TAG.name}" toName="{CHOICES_TAG.to_name}" layout="{layout}">\n'
        f"{lines}  </Choices>\n</View>\n"
    )


def make_region_template(
    class_names: Iterable[str], shapes: Sequence[str] = SHAPE_TAGS, parents: Parents = NO_PARENTS
) -> str:
    """Return a template with a control for each of `shapes`, labelled with `class_names`."""
    labels = _format_choices(sorted(set(class_names)), "Label", parents)
    lines = "".join(f"    {label}\n" for label in labels)
    controls = "".join(
        f'  <{shape}Labels name="{shape.lower()}" toName="image">\n{lines}  </{shape}Labels>\n'
        for shape in shapes
    )
    return f'<View>\n  <Image name="image" value="$image" zoom="true"/>\n{controls}</View>\n'


def add_choices(
    template: str,
    control_name: str | None,
    class_names: Sequence[str],
    new_type: str = "Choices",
    parents: Parents = NO_PARENTS,
) -> str:
    """Append `class_names` to a control of `template`, and leave all other bytes unchanged.

    Args:
        control_name: the control to extend, or None to add one of `new_type`.
        parents: written as attributes of the new choices.
    """
    if (control := _find_control(template, control_name)) is None:
        template = _add_control(template, new_type)
        return add_choices(template, NEW_CONTROL_NAME, class_names, parents=parents)
    child_type = "Label" if control.type in REGION_CONTROLS else "Choice"
    return _append_children(template, control, _format_choices(class_names, child_type, parents))


def add_class_choices(
    template: str, tag: ClassTag | None, class_names: Sequence[str], parents: Parents
) -> str:
    """Append `class_names` to the control `tag`, below their `parents` if it is nested.

    Without a `tag`, add a control, which is a Taxonomy if there are `parents`.
    """
    if tag is None and any(name in parents for name in class_names):
        template = _add_control(template, "Taxonomy")
        tag = ClassTag(NEW_CONTROL_NAME, "", "Taxonomy", {}, nested=True)
    if tag is None or not tag.nested:
        return add_choices(template, tag.name if tag else None, class_names)
    names_by_parent = defaultdict[str | None, list[str]](list)
    for name in class_names:
        parent = parents.get(name)
        # A choice that gained children would stop being a class, and lose its annotations' labels.
        is_class = parent and (parent in class_names or tag.accepts_name(parent))
        is_group = parent in tag.parents.values()
        names_by_parent[parent if is_group or not is_class else None].append(name)
    for parent, names in names_by_parent.items():
        if parent and parent not in tag.parents.values():
            template = add_choices(template, tag.name, [parent])
        group = _find_choice(template, tag.name, parent) if parent else None
        if group:
            template = _append_children(template, group, _format_choices(names, "Choice"))
        else:
            template = add_choices(template, tag.name, names)
    return template


def add_region_labels(
    template: str, tags: RegionTags, class_names: Sequence[str], parents: Parents = NO_PARENTS
) -> str:
    """Add the missing `class_names` to every control that holds a region's class."""
    for tag in {tag.name: tag for tag in tags.class_tags.values() if tag}.values():
        if missing_names := [name for name in class_names if not tag.accepts_name(name)]:
            template = add_class_choices(template, tag, missing_names, parents)
    if None in tags.class_tags.values():
        template = add_choices(template, None, class_names, "Labels")
    return template


def _format_choices(
    class_names: Iterable[str], tag_type: str, parents: Parents = NO_PARENTS
) -> list[str]:
    """Return an empty XML tag of `tag_type` for each of `class_names`."""
    tags = []
    for name in class_names:
        attributes = build_choice_attributes(name)
        if name in parents:
            attributes[PARENT_ATTRIBUTE] = parents[name]
        text = " ".join(f'{key}="{escape(value, _ENTITIES)}"' for key, value in attributes.items())
        tags.append(f"<{tag_type} {_INVALID_XML_CHARACTERS.sub('', text)}/>")
    return tags


def _add_control(template: str, control_type: str) -> str:
    """Append an empty control named NEW_CONTROL_NAME, for the only image of `template`."""
    elements = _parse_elements(template)
    images = [element.attributes.get("name", "") for element in elements if element.type == "Image"]
    if len(images) != 1:
        raise ConflictError(
            f"the template has {len(images)} Image tags, not one: add a {control_type} tag yourself"
        )
    attributes = f'name="{NEW_CONTROL_NAME}" toName={quoteattr(images[0])}'
    addition = f"  <{control_type} {attributes}>\n  </{control_type}>\n"
    end = elements[-1].end_offset
    source = template.strip().encode()
    return (source[:end] + addition.encode() + source[end:]).decode()


def _append_children(template: str, element: _Element, children: Iterable[str]) -> str:
    """Return `template` with the XML tags `children` at the end of `element`."""
    source = template.strip().encode()
    addition = "".join(f"  {child}\n  " for child in children)
    start = end = element.end_offset
    if element.is_empty_tag:
        start -= len("/>")
        addition = f">\n  {addition}</{element.type}>"
    return (source[:start] + addition.encode() + source[end:]).decode()


def _find_control(template: str, name: str | None) -> _Element | None:
    controls = (element for element in _parse_elements(template) if element.type in VALUE_FIELDS)
    return next((control for control in controls if name and control.control_name == name), None)


def _find_choice(template: str, control_name: str, displayed_name: str) -> _Element | None:
    """Return a choice of the control that has `displayed_name`, preferring one with children."""
    choices = [
        element
        for element in _parse_elements(template)
        if (element.type, element.control_name) == ("Choice", control_name)
        and parse_choice_name(element.attributes.get("value", "")) == displayed_name
    ]
    return min(choices, key=lambda choice: choice.is_empty_tag, default=None)


def _parse_elements(template: str) -> list[_Element]:
    """Return the elements of the stripped `template`, in the order in which they close."""
    source = template.strip().encode()
    parser = expat.ParserCreate()
    open_elements: list[tuple[dict[str, str], str | None, int]] = []
    elements: list[_Element] = []

    def open_element(_: str, attributes: dict[str, str]) -> None:
        outer_name = open_elements[-1][1] if open_elements else None
        open_elements.append((attributes, attributes.get("name", outer_name), len(elements)))

    def close_element(element_type: str) -> None:
        attributes, control_name, earlier_count = open_elements.pop()
        offset = parser.CurrentByteIndex
        is_empty_tag = earlier_count == len(elements) and source.endswith(b"/>", 0, offset)
        elements.append(_Element(element_type, attributes, control_name, offset, is_empty_tag))

    parser.StartElementHandler = open_element
    parser.EndElementHandler = close_element
    try:
        parser.Parse(source, True)
    except expat.ExpatError as error:
        raise ConflictError(f"cannot parse the source project's template: {error}") from None
    return elements

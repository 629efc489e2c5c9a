"""Parse any labeling template: its elements, its choices' names, and the tags of the image."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from xml.etree import ElementTree

from ml_backend.json_objects import Json

_WORD_JOINER = "\N{WORD JOINER}"

_LIST_ITEM = re.compile(r"(.+)\[(\d+)\]")


def parse_elements(template: str) -> list[ElementTree.Element]:
    """Return all elements of `template`, or an empty list if it is not valid XML."""
    try:
        return list(ElementTree.fromstring(template.strip()).iter())
    except ElementTree.ParseError:
        return []


def build_choice_attributes(name: str) -> dict[str, str]:
    """Return the attributes of a Choice that displays and stores `name` literally.

    The editor replaces "$word" in a `value` by task data, but leaves an `alias` unchanged.
    """
    if "$" in name:
        return {"value": name.replace("$", f"${_WORD_JOINER}"), "alias": name}
    return {"value": name}


def parse_choice_name(value: str) -> str:
    """Return the name that `build_choice_attributes` encoded as `value`."""
    return value.replace(_WORD_JOINER, "")


@dataclass(frozen=True)
class ImageTags:
    """The Image tags that show the pool's image.

    `item_indices` maps a tag's name to the image's index in its `valueList`, or to None. If
    `item_indices` itself is None, the template has no other image, and every tag counts.
    """

    item_indices: Mapping[str, int | None] | None = None

    @classmethod
    def from_template(cls, template: str, image_field: str | None) -> Self:
        """Find the tags that show `image_field`, such as `left` or `photos[1]`.

        The default is the template's only field that holds a single image.
        """
        # The editor ignores the case of attribute names.
        images = [
            {name.lower(): value for name, value in element.items()}
            for element in parse_elements(template)
            if element.tag.lower() == "image"
        ]
        if image_field:
            variables = {"$" + image_field.removeprefix("$")}
        else:
            variables = {image["value"] for image in images if image.get("value", "")[:1] == "$"}
        if len(variables) != 1:
            return cls()
        variable = variables.pop()
        list_item = _LIST_ITEM.fullmatch(variable)
        item_indices: dict[str, int | None] = {}
        for image in images:
            if image.get("value") == variable:
                item_indices[image.get("name", "")] = None
            elif list_item and image.get("valuelist") == list_item[1]:
                item_indices[image.get("name", "")] = int(list_item[2])
        # A single tag may show a preview of the field. With several, nothing says which one does.
        has_several = len(images) > 1 or any("valuelist" in image for image in images)
        return cls(item_indices if item_indices or has_several else None)

    def get_item_index(self, tag_name: str) -> int | None:
        """Return the index of the pool's image in the tag's list, or None if it shows no list."""
        return (self.item_indices or {}).get(tag_name)

    def has_tag(self, tag_name: str) -> bool:
        """Return whether the Image tag `tag_name` shows the pool's image."""
        return self.item_indices is None or tag_name in self.item_indices

    def filter_results(self, results: object) -> list[Json]:
        """Return the well-formed `results` about the pool's image. Label Studio stores any JSON."""
        return list(filter(self._applies_to, results)) if isinstance(results, list) else []

    def _applies_to(self, result: object) -> bool:
        match result:
            case {"type": str(), "from_name": str(), "to_name": str(name), "value": dict(), **rest}:
                expected_index = self.get_item_index(name)
                if expected_index is None:
                    return self.has_tag(name)
                # The editor shows a region without `item_index` on the first image.
                return (rest.get("item_index") or 0) == expected_index
        return False

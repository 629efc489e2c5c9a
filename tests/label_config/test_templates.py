import re
from pathlib import Path

import pytest

from label_config import load_template
from ml_backend.errors import BfalError
from ml_backend.studio.pair_template import add_tile_pages, supports_tile_pages, upgrade_template
from ml_backend.studio.pairs import PairTask, build_pair_data

FORMAT_1_PAIRS = Path(__file__).with_name("format1_pairs.xml").read_text()
FORMAT_2_PAGES = Path(__file__).with_name("format2_picker_and_pages.xml").read_text()


def find_required_fields(template):
    """Label Studio requires the task fields of named tags, and not those of a Header."""
    return set(re.findall(r'name="\w+"[^>]* value="\$(\w+)', template))


def test_picker_template_is_the_plain_template_with_a_picker():
    picker = re.compile(r' +<View className="bfal-naming">.*?</View>\n', re.DOTALL)
    assert picker.subn("", load_template(picker=True)) == (load_template(), 1)


def test_pair_data_has_every_required_field():
    required = find_required_fields(load_template(picker=True))
    data = build_pair_data(PairTask("a", 1, 2), "q.png", "s.png")
    assert {"query", "sample", "classes"} <= required <= data.keys()


def test_tile_pages_add_no_field_and_keep_an_admins_edits():
    edited = load_template(picker=True).replace("same category", "same breed")
    mixed = add_tile_pages(edited)
    assert supports_tile_pages(mixed) and not supports_tile_pages(edited)
    assert "same breed" in mixed and add_tile_pages(mixed) == mixed
    assert find_required_fields(mixed) == find_required_fields(edited)
    with pytest.raises(BfalError, match="need bfal's own template"):
        add_tile_pages('<View><Image name="query" value="$query"/></View>')


def test_released_templates_are_upgraded():
    assert upgrade_template(FORMAT_1_PAIRS) == load_template().strip()
    assert not supports_tile_pages(FORMAT_2_PAGES)
    assert upgrade_template(FORMAT_2_PAGES) == add_tile_pages(load_template(picker=True))
    for current in (load_template(), add_tile_pages(load_template()), "<View/>"):
        assert upgrade_template(current) == current


def test_upgrade_keeps_an_admins_edits_and_replaces_the_tile_parts():
    upgraded = upgrade_template(FORMAT_2_PAGES.replace("same category", "same breed"))
    assert supports_tile_pages(upgraded) and "same breed" in upgraded
    assert "Mark those that do" not in upgraded
    assert upgraded.count('name="marked"') == upgraded.count("$examples[3]") == 1

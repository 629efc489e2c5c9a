"""Recognize, extend and upgrade the labeling template of a pair project."""

import re
from hashlib import sha256

import label_config
from ml_backend.errors import BfalError
from ml_backend.studio.formats import FORMATS, lineup, sheet
from ml_backend.studio.pairs import ANSWER_TAG, NAME_TAG, PICKER_TAG

_ANSWERS = f'<Choices name="{ANSWER_TAG}"'
# Label Studio treats a `value` with an index as fixed labels, and then reports the tiles as
# missing. An `apiUrl`, which Choices ignore, tells it that the labels come with each task.
_LINEUP_ANSWERS = f'{_ANSWERS} value="$examples[{lineup.OPTIONS_INDEX}]" apiUrl="unused"'
_HIDDEN_PICKER = (
    '<View style="display: none">'
    f'<Taxonomy name="{PICKER_TAG}" toName="query" value="$classes"/>'
    f'<TextArea name="{NAME_TAG}" toName="query"/></View>'
)
_TILE_PARTS = re.compile(
    r" *<Style>[^<]*\.bfal-(tile|lineup|sheet)\b[^<]*</Style>\n?"
    r'| *<View className="bfal-marks">.*?</View>\n?',
    re.DOTALL,
)
# The digests of the templates that earlier releases stored, and whether each has the picker.
_RELEASED_TEMPLATES = {
    "0a237098f3b77004": False,
    "dcde298dffe61824": True,
    "73c1c131bccafccd": False,
    "3d6a3b054c2b8f0d": True,
}


def is_pair_template(template: str) -> bool:
    """Return whether `template` shows both `$query` and `$sample`."""
    return {"query", "sample"} <= set(re.findall(r"""value\s*=\s*["']\$(\w+)""", template))


def supports_tile_pages(template: str) -> bool:
    """Return whether `template` can show the lineups and sheets of this release."""
    return _has_tile_controls(template) and ".bfal-invert" in template


def add_tile_pages(template: str) -> str:
    """Return `template` with the current parts for lineups and sheets.

    Raises:
        BfalError: `template` is neither bfal's own nor an edited copy of it.
    """
    if supports_tile_pages(template):
        return template
    if not _is_own_template(template):
        raise BfalError(
            "lineups and sheets need bfal's own template: add --no-picker or --picker to restore "
            "it, or use --pages pairs"
        )
    base = _upgrade_base(_TILE_PARTS.sub("", template).replace(_LINEUP_ANSWERS, _ANSWERS))
    parts = "".join(map(label_config.load_template_part, ("tiles", *FORMATS)))
    return _append_element(base.replace(_ANSWERS, _LINEUP_ANSWERS), parts)


def upgrade_template(template: str) -> str:
    """Return the current version of a template that an earlier release stored.

    The parts for lineups and sheets are replaced. The rest is replaced only if it is unedited.
    """
    if _has_tile_controls(template) and _is_own_template(template):
        return add_tile_pages(template)
    return _upgrade_base(template)


def build_hidden_picker_template() -> str:
    """Return the plain template with hidden picker controls, which stored annotations may need."""
    return _append_element(label_config.load_template(), f"  {_HIDDEN_PICKER}\n")


def _upgrade_base(template: str) -> str:
    """Return the current equivalent of an unedited released template, or else `template`."""
    without_whitespace = "".join(template.replace(_HIDDEN_PICKER, "").split())
    has_picker = _RELEASED_TEMPLATES.get(sha256(without_whitespace.encode()).hexdigest()[:16])
    if has_picker is None:
        return template
    if _HIDDEN_PICKER in template:
        return build_hidden_picker_template().strip()
    return label_config.load_template(picker=has_picker).strip()


def _is_own_template(template: str) -> bool:
    return _ANSWERS in template and 'className="bfal-answers"' in template


def _has_tile_controls(template: str) -> bool:
    indices = (lineup.OPTIONS_INDEX, sheet.OPTIONS_INDEX)
    return all(f"$examples[{index}]" in template for index in indices)


def _append_element(template: str, element: str) -> str:
    """Insert `element` before the closing tag of the root View."""
    before, closing_tag, _ = template.rpartition("</View>")
    return before + element + closing_tag

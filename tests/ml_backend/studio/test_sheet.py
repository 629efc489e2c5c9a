"""What a sheet's annotation means, in the current layout and in that of version 1."""

import pytest

from ml_backend.studio.formats.sheet import parse_result
from ml_backend.studio.pairs import TILE_VERSION, Tile
from tests.e2e.pages import build_result


def parse_sheet(version, marks, choice, checks=(False, None, None, None, True)):
    """Return a letter for each tile, or the error. `checks` are the tiles' expected answers."""
    tiles = [Tile(1, 2, "image", "a", "b", expected, version) for expected in checks]
    yes, unsure, error = parse_result(build_result(marks.split(), choice), tiles)
    letters = ("y" if i in yes else "u" if i in unsure else "n" for i in range(len(tiles)))
    return error or "".join(letters)


@pytest.mark.parametrize(
    ("marks", "choice", "expected", "expected_in_version_1"),
    [
        ("2 5", None, "nynny", "uuuuu"),
        ("2 5", "yes", "nynny", "nynny"),
        ("2 5", "no", "nynny", "careless"),
        ("1 2", "no", "careless", "nnyyy"),
        ("1 2 invert", None, "nnyyy", "uuuuu"),
        ("1 3? invert", "yes", "nyuyy", "invalid"),
        ("2 5", "unsure", "uuuuu", "uuuuu"),
        ("invert", None, "careless", "uuuuu"),
        ("", None, "careless", "uuuuu"),
        ("5 6", None, "invalid", "uuuuu"),
    ],
)
def test_marks_are_the_answer(marks, choice, expected, expected_in_version_1):
    assert parse_sheet(TILE_VERSION, marks, choice) == expected
    assert parse_sheet(1, marks, choice) == expected_in_version_1


@pytest.mark.parametrize("choice", [None, "no"])
def test_no_marks_mean_that_none_match(choice):
    assert parse_sheet(TILE_VERSION, "", choice, checks=(False, None, None)) == "nnn"

"""A yes/no question, and a page that shows one or several."""

from dataclasses import dataclass, field
from typing import Literal

from bfal_core.log import Format

Kind = Literal["image", "classes", "recheck"]


@dataclass(frozen=True)
class Question:
    """Is the row `query` of the same class as the row `sample`?

    `examples` are more members of the sample's class. `value` is the strategy's score.
    """

    query: int
    sample: int
    kind: Kind = field(default="image", compare=False)
    examples: tuple[int, ...] = field(default=(), compare=False)
    value: float = field(default=0.0, compare=False)
    is_probe: bool = field(default=False, compare=False)  # drawn at random, to measure accuracy

    @property
    def pair(self) -> frozenset[int]:
        return frozenset((self.query, self.sample))


@dataclass(frozen=True)
class Page:
    """A lineup's questions share their query, and a sheet's their sample."""

    kind: Format
    questions: list[Question]
    value: float = field(default=0.0, compare=False)  # errors that it is expected to mend
    seconds: float = field(default=0.0, compare=False)  # that it is expected to take


@dataclass(frozen=True)
class Timing:
    """Seconds of human time. A pair's total is from the paper's user study; the rest is assumed."""

    page: float = 1.75  # to load a page and take in its first image
    tile: float = 0.6  # to compare one more image
    click: float = 0.4  # to mark one on a sheet
    guard: float = 0.0  # for what else a sheet holds, such as tiles that catch inattention

    def make_pair_page(self, question: Question) -> Page:
        return Page("pair", [question], question.value, self.page + self.tile)

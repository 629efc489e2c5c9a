"""The answers in their order, and which pairs and images are not to be asked about again."""

from collections import defaultdict
from collections.abc import Iterable, Set
from fractions import Fraction

from bfal_core.log import Answer, Entry, Format, SetAside, Weights

# How much one "not sure" counts against its query and its sample. On a pair, the sample gets half.
# The image that all questions of a page share gets no more from a full page than from one pair.
_UNSURE_WEIGHTS: dict[Format, tuple[Fraction, Fraction]] = {
    "pair": (Fraction(1), Fraction(1, 2)),
    "lineup": (Fraction(1, 6), Fraction(1, 2)),
    "sheet": (Fraction(1), Fraction(1, 32)),
}

MAX_UNSURE_ANSWERS = 2  # after which an image is no longer shown


def get_annotator_weights(entries: Iterable[Entry]) -> dict[str | None, float]:
    """They hold for the whole log, wherever in it they were set."""
    learned: dict[str | None, float] = {}
    aside: dict[str | None, float] = {}
    for entry in entries:
        if type(entry) is Weights:
            learned = dict(entry.weights)
        elif type(entry) is SetAside:
            aside[entry.by] = 0
    return learned | aside


def sort_pair(first: int, second: int) -> tuple[int, int]:
    return (first, second) if first < second else (second, first)


class AnswerHistory:
    def __init__(self) -> None:
        self.answers: list[Answer] = []
        self.annotators: set[str | None] = set()
        self._pairs: set[tuple[int, int]] = set()
        self._discounted: set[tuple[int, int, str | None]] = set()
        self._unsure_counts: dict[int, Fraction] = defaultdict(Fraction)

    def add(self, answer: Answer, counts: bool) -> None:
        pair = sort_pair(answer.query, answer.sample)
        self.answers.append(answer)
        self.annotators.add(answer.by)
        # A pair whose answer does not count is asked again, until it comes back to that person.
        if counts or (*pair, answer.by) in self._discounted:
            self._pairs.add(pair)
        if not counts:
            self._discounted.add((*pair, answer.by))
        elif answer.same is None:
            self._count_unsure(answer)
        else:
            self._unsure_counts.pop(answer.sample, None)

    def remove_answers(self, rows: Set[int]) -> None:
        """Remove the answers that compare two of `rows`, so that they can be asked again."""
        self.answers[:] = [a for a in self.answers if not rows >= {a.query, a.sample}]
        self._pairs = {pair for pair in self._pairs if not rows >= set(pair)}

    def has_pair(self, query: int, sample: int) -> bool:
        return sort_pair(query, sample) in self._pairs

    def is_unclear(self, row: int) -> bool:
        """Return whether `row` got "not sure" so often that it is no longer shown."""
        return self._unsure_counts.get(row, 0) >= MAX_UNSURE_ANSWERS

    def _count_unsure(self, answer: Answer) -> None:
        """Add a "not sure" to the counts of its two rows.

        A skip counts only against the query that its page was about, so that an image that does
        not load is not asked about without end.
        """
        query_weight, sample_weight = _UNSURE_WEIGHTS[answer.format]
        if not answer.is_skipped:
            self._unsure_counts[answer.sample] += sample_weight
        if not answer.is_skipped or answer.format != "sheet":
            self._unsure_counts[answer.query] += query_weight

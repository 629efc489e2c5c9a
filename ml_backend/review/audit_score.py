"""Estimate the one-to-one accuracy of the labels from an audit's answers.

A label is right if the image is in its class's category, and no larger class has that category:

    accuracy = purity * (1 - d)

Purity is the fraction of drawn images that match their own class. d is the fraction of those whose
class duplicates a larger one. Each image is compared with only the most similar of its L larger
classes, so d is extrapolated. If the duplicate has the similarity rank r with probability

    P(r) = r^-s / (1^-s + ... + L^-s)

then d = (matches found) / (sum of P(r) over the comparisons made), among images with L > 0. The
exponent s is not identifiable from so few ranks, so each bound takes its own worst case.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from ml_backend.review.accuracy_interval import (
    Proportion,
    compute_clopper_pearson_interval,
    compute_posterior_interval,
    multiply_proportions,
)
from ml_backend.store.audits import Draw

RANK_EXPONENT = 1.0  # Zipf's law, for the estimate
MIN_RANK_EXPONENT = 0.5  # for the lower bound; the upper bound assumes that no match is missed
# A class's exemplar may not be of its commonest category. The upper bound allows that the best
# matching of classes to categories makes this fraction of the images outside their class right.
MAX_REMATCHED_FRACTION = 0.1

Measure = Literal["accuracy", "purity"]
Outcome = Literal["yes", "no", "unsure", "pending"]


@dataclass(frozen=True)
class AuditResult:
    """Counts of drawn images, and the estimate of what the audit measures."""

    measure: Measure  # "purity" in audits of formats 1 and 2, which could not find duplicates
    right: int
    wrong: int
    unsure: int
    waiting: int
    unasked: int  # included in `right`: there was no image to compare them with
    duplicated: int  # included in `wrong`: they match both their own class and a larger one
    mistakes: list[Draw]  # the first draw of each image that does not match its own class
    accuracy: Proportion | None


@dataclass(frozen=True)
class _Check:
    """One image against one class: the first question, and its repeats."""

    draws: list[Draw]

    @property
    def votes(self) -> tuple[int, int]:
        """The numbers of yes and no answers."""
        verdicts = [draw.verdict for draw in self.draws]
        return verdicts.count("yes"), verdicts.count("no")

    @property
    def outcome(self) -> Outcome:
        """The majority's answer. An image that is alone in its class matches that class."""
        first = self.draws[0]
        yes, no = self.votes
        if first.sample is None:
            return "yes"
        if any(draw.verdict is None for draw in self.draws):
            return "pending"
        if yes + no < len(self.draws):
            return "unsure"
        if yes == no:
            return "no" if first.rank else "unsure"
        return "yes" if yes > no else "no"


@dataclass(frozen=True)
class _Image:
    """A drawn image's checks against its own class, and against larger classes by rank."""

    own: _Check
    others: list[_Check]

    @property
    def first_draw(self) -> Draw:
        return self.own.draws[0]

    @property
    def is_pending(self) -> bool:
        return any(check.outcome == "pending" for check in (self.own, *self.others))

    @property
    def is_duplicated(self) -> bool:
        return self.own.outcome == "yes" and any(check.outcome == "yes" for check in self.others)

    @property
    def is_unsure(self) -> bool:
        if self.own.outcome == "yes" and not self.is_duplicated:
            return any(check.outcome == "unsure" for check in self.others)
        return self.own.outcome == "unsure"


def score_draws(draws: Sequence[Draw], repeats: bool = True) -> AuditResult:
    """Count the right and wrong images among `draws`, and estimate the labels' accuracy.

    With `repeats`, the interval allows for annotator errors.
    """
    all_images = _group_by_image(draws)
    images = _drop_unreached_images(all_images)
    decided = [image for image in images if not image.is_unsure]
    pure = [image for image in decided if image.own.outcome == "yes"]
    right = [image for image in pure if not image.is_duplicated and not image.is_pending]
    duplicated = sum(image.is_duplicated for image in pure)
    mistakes = [image.first_draw for image in decided if image.own.outcome == "no"]
    is_purity = any(draw.larger_class_count is None for draw in draws)
    accuracy = None
    if pure or mistakes:
        purity = _estimate_purity(images, repeats)
        unique_fraction = _estimate_unique_fraction(pure)
        if is_purity or not pure:
            accuracy = purity
        elif unique_fraction:
            accuracy = multiply_proportions(purity, unique_fraction)
            rematched = MAX_REMATCHED_FRACTION * (1 - purity.estimate)
            # No matching makes a mixed class entirely right, so the bound stays below 1.
            rematched = min(rematched, (1 - accuracy.high) / 2)
            accuracy = accuracy._replace(high=accuracy.high + rematched)
    return AuditResult(
        measure="purity" if is_purity else "accuracy",
        right=len(right),
        wrong=len(mistakes) + duplicated,
        unsure=len(images) - len(decided),
        waiting=sum(image.is_pending for image in all_images),
        unasked=sum(image.first_draw.sample is None and not image.others for image in right),
        duplicated=duplicated,
        mistakes=mistakes,
        accuracy=accuracy,
    )


@lru_cache(maxsize=4096)
def compute_rank_probability(rank: int, class_count: int, exponent: float) -> float:
    """Return the probability that the duplicate has similarity `rank` among `class_count`."""
    weights = np.arange(1.0, class_count + 1) ** -exponent
    return float(weights[rank - 1] / weights.sum())


def _group_by_image(draws: Sequence[Draw]) -> list[_Image]:
    """Group `draws` into images in order, omitting any whose own class is not asked about."""
    draws_by_image = defaultdict[str, dict[int, list[Draw]]](dict)
    for draw in draws:
        draws_by_image[draw.image].setdefault(draw.rank, []).append(draw)
    return [
        _Image(_Check(by_rank[0]), [_Check(by_rank[rank]) for rank in sorted(by_rank) if rank])
        for by_rank in draws_by_image.values()
        if 0 in by_rank
    ]


def _drop_unreached_images(images: list[_Image]) -> list[_Image]:
    """Keep the images up to the last answered one, while first questions are still open.

    An image without a sample needs no answer. Counted out of turn, it would bias upwards.
    """
    first_draws = [image.first_draw for image in images]
    if all(draw.sample is None or draw.verdict for draw in first_draws):
        return images
    answered_counts = (count for count, draw in enumerate(first_draws, 1) if draw.verdict)
    return images[: max(answered_counts, default=0)]


def _estimate_purity(images: Sequence[_Image], repeats: bool) -> Proportion:
    """Estimate the fraction of images that match their own class."""
    checks = [image.own for image in images if not image.is_unsure]
    unsure = len(images) - len(checks)
    # Omitting pending repeats would bias upwards, so they count as wrong in the estimate.
    votes = [check.votes for check in checks if check.draws[0].verdict]
    lone = sum(check.draws[0].sample is None for check in checks)
    right = sum(check.outcome == "yes" for check in checks)
    if repeats:
        low, high = compute_posterior_interval(votes, lone, unsure)
    else:
        wrong = sum(check.outcome == "no" for check in checks)
        low, high = compute_clopper_pearson_interval(right, wrong, unsure)
    estimate = (right + unsure / 2) / (len(votes) + lone + unsure)
    return Proportion(estimate, min(low, estimate), max(high, estimate))


def _estimate_unique_fraction(images: Sequence[_Image]) -> Proportion | None:
    """Estimate 1 - d from `images` that match their own class, or None if nothing measures it."""
    eligible_count = sum(bool(image.first_draw.larger_class_count) for image in images)
    if not eligible_count:
        return Proportion(1, 1, 1)
    votes = []  # as (no, yes), because here a no supports the label
    compared = []  # (rank, number of larger classes) of each comparison
    reached_count = 0
    for image in images:
        checks = [check for check in image.others if any(check.votes)]
        reached_count += bool(checks)
        compared += [(c.draws[0].rank, c.draws[0].larger_class_count or 0) for c in checks]
        for check in checks:
            votes.append(check.votes[::-1])
            if check.outcome == "yes":  # An image counts once, however many classes it matches.
                break
    if not votes:
        return None

    def compute_exposure(exponent: float) -> float:
        return sum(compute_rank_probability(*each, exponent) for each in compared)

    def compute_unique_fraction(match_count: float, exposure: float) -> float:
        return 1 - min(match_count / exposure, 1) * eligible_count / len(images)

    low, high = compute_posterior_interval(votes)
    match_count = sum(yes > no for no, yes in votes)
    estimate = compute_unique_fraction(match_count, compute_exposure(RANK_EXPONENT))
    low = compute_unique_fraction((1 - low) * len(votes), compute_exposure(MIN_RANK_EXPONENT))
    high = compute_unique_fraction((1 - high) * len(votes), reached_count)
    return Proportion(estimate, min(low, estimate), max(high, estimate))

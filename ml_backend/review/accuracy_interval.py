"""Intervals for the accuracy of labels, from a random sample checked by imperfect annotators.

This is the latent class model of Dawid and Skene, with one confusion matrix for all annotators. A
label is correct with probability p. A correct label gets a no with probability a, and an incorrect
one a yes with probability b. An image with y yes and n no answers has the likelihood
p (1-a)^y a^n + (1-p) b^y (1-b)^n. Repeated questions make a and b identifiable.
"""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrik, betaincinv, gammaincinv

TAIL_PROBABILITY = 0.025
# The prior of a and b is Beta(1, 19): a mean of 5%, and below 15% with probability 0.95.
ERROR_PRIOR_BETA = 19
# The probability that an audit of the planned size confirms a true claim.
POWER = 0.8
# At an annotator error rate of 5%: a draw's information relative to an exact check, and the
# probability that two errors outvote a correct label.
EFFECTIVE_SAMPLE_FRACTION = 0.9
FALSE_REJECTION_RATE = 2 * 0.05**2
# At that rate, the expected number of false matches with larger classes for each drawn image.
FALSE_MATCH_RATE = 12 * 0.05**3

VoteCounts = tuple[int, int]  # the yes and no answers about one image

# Both grids are finest where the posterior can be narrowest.
_ACCURACY_GRID = np.sin(np.linspace(0, np.pi / 2, 601)) ** 2
_ERROR_RATE_GRID = np.linspace(0, np.sqrt(0.5), 29) ** 2


class Proportion(NamedTuple):
    """An estimate with the bounds of its 95% interval."""

    estimate: float
    low: float
    high: float


def multiply_proportions(first: Proportion, second: Proportion) -> Proportion:
    """Estimate the product of two independent proportions.

    The distances to the bounds add in quadrature (the MOVER method of Zou and Donner, 2008).
    """
    estimate = first.estimate * second.estimate
    below = math.hypot(
        (first.estimate - first.low) * second.estimate,
        (second.estimate - second.low) * first.estimate,
    )
    above = math.hypot(
        (first.high - first.estimate) * second.high,
        (second.high - second.estimate) * first.estimate,
    )
    return Proportion(estimate, max(estimate - below, 0), min(estimate + above, 1))


def compute_posterior_interval(
    votes: Iterable[VoteCounts], known_right: int = 0, unsure: int = 0
) -> tuple[float, float]:
    """Compute the 95% interval of the accuracy p.

    Args:
        votes: The answers about each checked image.
        known_right: The number of further labels that are certainly correct.
        unsure: The number of images answered with "not sure". These are not missing at random, so
            they count as wrong for the lower bound and as right for the upper bound.
    """
    counts = Counter(votes)
    log_likelihood = _compute_log_likelihood(frozenset(counts.items()))
    # The priors Beta(0, 1) and Beta(1, 0) give the Clopper-Pearson bounds if a = b = 0.
    low = _compute_quantile(log_likelihood, known_right - 1, unsure, TAIL_PROBABILITY)
    high = _compute_quantile(log_likelihood, known_right + unsure, -1, 1 - TAIL_PROBABILITY)
    has_right = known_right or any(yes > no for yes, no in counts)
    has_wrong = any(yes < no for yes, no in counts)
    return low if has_right else 0.0, high if has_wrong else 1.0


def compute_clopper_pearson_interval(right: int, wrong: int, unsure: int) -> tuple[float, float]:
    """Compute the exact binomial 95% interval, which assumes that every answer is correct."""
    low = betaincinv(right, wrong + unsure + 1, TAIL_PROBABILITY) if right else 0.0
    high = betaincinv(right + unsure + 1, wrong, 1 - TAIL_PROBABILITY) if wrong else 1.0
    return float(low), float(high)


@lru_cache(maxsize=64)
def compute_sample_size(
    claim: float, accuracy: float, max_size: int, detection_rate: float
) -> int | None:
    """Compute the number of draws whose lower bound reaches `claim` with probability POWER.

    Args:
        claim: The accuracy to demonstrate.
        accuracy: The assumed true accuracy, with no category in several classes.
        max_size: The result is None if this many draws are too few.
        detection_rate: The probability that a draw from a duplicate class finds the larger one.
    """
    sizes = EFFECTIVE_SAMPLE_FRACTION * np.arange(1, max_size + 1)
    wrong = np.ceil(bdtrik(POWER, sizes, 1 - accuracy * (1 - FALSE_REJECTION_RATE)))
    purity = 1 - wrong / sizes
    purity_margin = purity - betaincinv(sizes - wrong, wrong + 1, TAIL_PROBABILITY)
    max_matches = gammaincinv(1 + FALSE_MATCH_RATE * sizes, 1 - TAIL_PROBABILITY)
    duplicate_margin = max_matches / (sizes * detection_rate)
    lower_bounds = purity - np.hypot(purity_margin, duplicate_margin)
    insufficient = np.flatnonzero(~(lower_bounds >= claim))  # includes NaN
    size = int(insufficient[-1]) + 2 if len(insufficient) else 1
    return size if size <= max_size else None


@lru_cache(maxsize=32)
def _compute_log_likelihood(counts: frozenset[tuple[VoteCounts, int]]) -> NDArray[np.float64]:
    """Compute the log likelihood of each cell of _ACCURACY_GRID, with a and b integrated out."""
    prior = -np.diff((1 - _ERROR_RATE_GRID) ** ERROR_PRIOR_BETA)
    joint = np.zeros((len(_ACCURACY_GRID) - 1, len(prior), len(prior)))
    for votes, count in counts:
        joint += count * _compute_vote_log_likelihood(*votes)
    peak = joint.max(axis=(1, 2))
    return np.asarray(peak + np.log(np.exp(joint - peak[:, None, None]) @ prior @ prior))


@lru_cache(maxsize=8)
def _compute_vote_log_likelihood(yes: int, no: int) -> NDArray[np.float64]:
    """Compute the log likelihood of one image's answers, on the grid of (p, a, b)."""
    p = _compute_midpoints(_ACCURACY_GRID)[:, None, None]
    b = _compute_midpoints(_ERROR_RATE_GRID)
    a = b[:, None]
    return np.asarray(np.log(p * (1 - a) ** yes * a**no + (1 - p) * b**yes * (1 - b) ** no))


def _compute_quantile(
    log_likelihood: NDArray[np.float64], right: int, wrong: int, level: float
) -> float:
    """Compute the `level` quantile of p under the prior p^right (1-p)^wrong."""
    p = _compute_midpoints(_ACCURACY_GRID)
    log_density = log_likelihood + right * np.log(p) + wrong * np.log1p(-p)
    mass = np.cumsum(np.exp(log_density - log_density.max()) * np.diff(_ACCURACY_GRID))
    return float(np.interp(level * mass[-1], np.append(0, mass), _ACCURACY_GRID))


def _compute_midpoints(edges: NDArray[np.float64]) -> NDArray[np.float64]:
    return (edges[1:] + edges[:-1]) / 2

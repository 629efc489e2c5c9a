"""Strategies, by name."""

from collections.abc import Callable

from bfal_core.baselines.gbs import GeneralizedBinarySearch
from bfal_core.baselines.margins import MaxMinMargin, RatioMargin, SimpleMargin
from bfal_core.baselines.paper import Paper
from bfal_core.baselines.uncertainty import BestVersusSecondBest, Entropy, Random
from bfal_core.state import LearnerState
from bfal_core.strategies.base import Strategy
from bfal_core.strategies.voi import ValueOfInformation

STRATEGIES: dict[str, Callable[[LearnerState], Strategy]] = {
    "voi": ValueOfInformation,
    "paper": Paper,
    "bvsb": BestVersusSecondBest,
    "entropy": Entropy,
    "random": Random,
    "simple-margin": SimpleMargin,
    "maxmin-margin": MaxMinMargin,
    "ratio-margin": RatioMargin,
    "gbs": GeneralizedBinarySearch,
}

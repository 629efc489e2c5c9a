"""Compare strategies on one pool, and report their curves as a table, a CSV file and a plot."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from rich.progress import Progress
from rich.table import Table

from bfal_core import INDEXES, STRATEGIES, StrategyOptions
from bfal_core.questions.question import Timing
from ml_backend.errors import BfalError
from ml_backend.project.annotators import LOADING_SECONDS
from ml_backend.settings import PAGE_MODES
from ml_backend.simulation.annotator import ANNOTATORS, YesNoAnnotator, find_lookalikes
from ml_backend.simulation.data import LabelledPool
from ml_backend.simulation.run import (
    TILE_ERROR_FACTOR,
    CurvePoint,
    get_checkpoints,
    iter_learning_curve,
    iter_page_learning_curve,
)

MIXED_RUN = ("voi", "mixed")

# For each strategy and kind of feedback, one curve for each seed.
Curves = Mapping[tuple[str, str], Sequence[Sequence[CurvePoint]]]
GOALS = (0.9, 0.95, 0.98)


@dataclass(frozen=True)
class Comparison:
    """The validated arguments of `bfal simulate`: a run for each strategy, feedback and seed."""

    strategies: Sequence[str]
    feedbacks: Sequence[str]
    answers: int
    seeds: int
    error_rate: float | None
    lookalike_errors: bool
    in_flight: int
    index: str
    options: StrategyOptions  # for the strategies other than voi
    pages: str = "pairs"  # mixed adds a run, which lasts as long as one of pairs
    tile_seconds: float = Timing.tile

    def __post_init__(self) -> None:
        _validate_names("strategy", self.strategies, STRATEGIES)
        _validate_names("feedback", self.feedbacks, ANNOTATORS)
        _validate_names("index", [self.index], INDEXES)
        _validate_names("pages", [self.pages], PAGE_MODES)
        if not 0 < self.tile_seconds <= 60:
            raise BfalError(f"tile_seconds must be above 0 and at most 60, not {self.tile_seconds}")
        if self.error_rate is not None and not 0 <= self.error_rate <= 1:
            raise BfalError(f"error_rate must be from 0 to 1, not {self.error_rate}")
        if self.options.kernel == "precomputed":
            raise BfalError("a precomputed kernel can only be given to the Learner, in Python")
        if set(self.strategies) == {"voi"} and self.options != StrategyOptions():
            raise BfalError("the options of the papers' strategies do nothing for voi")

    def describe_conditions(self, pool: LabelledPool) -> Iterator[str]:
        """Yield a line with the assumed time and error rate of each kind of feedback."""
        for feedback in self.feedbacks:
            annotator = ANNOTATORS[feedback](pool.truth, self.error_rate)
            cost = f"{annotator.seconds:.1f} s an answer"
            yield f"{feedback}: {cost}, {annotator.error_rate:.1%} wrong"
        if self.pages == "mixed":
            annotator = YesNoAnnotator(pool.truth, self.error_rate)
            timing = self._build_timing(annotator)
            error_rate = min(TILE_ERROR_FACTOR * annotator.error_rate, 1)
            yield (
                f"mixed pages (assumed): {timing.page - LOADING_SECONDS:.1f} s a page, "
                f"{timing.tile:.1f} s a tile, {timing.click:.1f} s a click, {error_rate:.1%} wrong"
            )
            yield f"Every page also takes {LOADING_SECONDS} s to load."

    def _build_timing(self, annotator: YesNoAnnotator) -> Timing:
        """Return page timings in which one tile takes as long as a pair, plus the loading time."""
        page = LOADING_SECONDS + max(annotator.seconds - self.tile_seconds, 0)
        return Timing(page, self.tile_seconds, guard=self.tile_seconds)

    def run(
        self, pool: LabelledPool, progress: Progress
    ) -> dict[tuple[str, str], list[list[CurvePoint]]]:
        """Return the learning curve of each seed, by strategy and feedback."""
        keys = list(product(self.strategies, self.feedbacks))
        if self.pages == "mixed":
            keys.append(MIXED_RUN)
        total = self.seeds * self.answers
        bars = {key: progress.add_task(", ".join(key), total=total) for key in keys}
        checkpoints = get_checkpoints(self.answers)
        curves: dict[tuple[str, str], list[list[CurvePoint]]] = {key: [] for key in keys}
        for key, seed in product(keys, range(self.seeds)):
            curve = []
            points = self._iter_points(pool, *key, seed, checkpoints)
            for checkpoint, point in zip(checkpoints, points, strict=True):
                curve.append(point)
                progress.update(bars[key], completed=seed * self.answers + checkpoint)
            curves[key].append(curve)
        return curves

    def _iter_points(
        self, pool: LabelledPool, strategy: str, feedback: str, seed: int, checkpoints: list[int]
    ) -> Iterator[CurvePoint]:
        options = None if strategy == "voi" else self.options
        learner = pool.create_learner(seed, strategy=strategy, index=self.index, options=options)
        lookalikes = find_lookalikes(pool.features, pool.truth) if self.lookalike_errors else None
        loading_seconds = LOADING_SECONDS if self.pages == "mixed" else 0.0
        if (strategy, feedback) == MIXED_RUN:
            yes_no = YesNoAnnotator(pool.truth, self.error_rate, seed, lookalikes)
            times = [count * (yes_no.seconds + loading_seconds) for count in checkpoints]
            timing = self._build_timing(yes_no)
            return iter_page_learning_curve(learner, yes_no, timing, times, self.in_flight)
        annotator = ANNOTATORS[feedback](pool.truth, self.error_rate, seed, lookalikes)
        return iter_learning_curve(learner, annotator, checkpoints, self.in_flight, loading_seconds)


def _validate_names(parameter: str, names: Sequence[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            raise BfalError(f"{parameter} must be one of {', '.join(allowed)}, not {name!r}")


def build_summary_table(curves: Curves, by_time: bool = False) -> Table:
    """Return the means over seeds, with the answers or minutes after which each goal stays met."""
    table = Table("Strategy", "Feedback", box=None, pad_edge=False)
    for heading in ("Answers", "Minutes", "Accuracy", "Classes", *(f"To {g:.0%}" for g in GOALS)):
        table.add_column(heading, justify="right")
    for key, runs in curves.items():
        answers, seconds, accuracy, classes = _stack_points(runs).mean(axis=0).T
        cells = [f"{answers[-1]:,.0f}", f"{seconds[-1] / 60:.1f}", f"{accuracy[-1]:.1%}"]
        cells.append(f"{classes[-1]:.0f}")
        min_later_accuracy = np.minimum.accumulate(accuracy[::-1])[::-1]
        for goal in GOALS:
            index = np.searchsorted(min_later_accuracy, goal)
            if index == len(accuracy):
                cells.append("-")
            else:
                cells.append(
                    f"{seconds[index] / 60:.1f} min" if by_time else f"{answers[index]:,.0f}"
                )
        table.add_row(*key, *cells)
    return table


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Turn an OSError in the block into a BfalError that names the output `directory`."""
    try:
        yield
    except OSError as error:
        raise BfalError(f"cannot write to the folder {directory}: {error.strerror}") from None


def write_csv(curves: Curves, path: Path) -> None:
    """Write one row for each distinct point of each curve."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["strategy", "feedback", "seed", *(spec.name for spec in fields(CurvePoint))]
        )
        for key, runs in curves.items():
            for seed, points in enumerate(runs):
                for point in dict.fromkeys(points):
                    writer.writerow([*key, seed, *(round(value, 4) for value in astuple(point))])


def write_plot(curves: Curves, title: str, path: Path) -> None:
    """Write a plot of accuracy against answers and against time."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    by_answers, by_time = figure.subplots(1, 2, sharey=True)
    plot_curves(by_answers, curves, by_time=False)
    plot_curves(by_time, curves, by_time=True)
    by_time.legend(loc="lower right")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)


def plot_curves(axes: Axes, curves: Curves, by_time: bool) -> None:
    """Plot the mean of each curve, in a band from its worst seed to its best."""
    for (strategy, feedback), runs in curves.items():
        values = _stack_points(runs)
        cost = values[:, :, 1].mean(axis=0) / 60 if by_time else values[:, :, 0].mean(axis=0)
        accuracy = 100 * values[:, :, 2]
        color = f"C{list(STRATEGIES).index(strategy)}"
        style = {"yes-no": "-", "pick": "--"}.get(feedback, ":")
        axes.plot(cost, accuracy.mean(axis=0), style, color=color, label=f"{strategy}, {feedback}")
        axes.fill_between(
            cost, accuracy.min(axis=0), accuracy.max(axis=0), color=color, alpha=0.12, lw=0
        )
    axes.set_xlabel("Minutes of the annotator's time" if by_time else "Answers")
    axes.set_ylabel("Accuracy (%)")
    axes.grid(alpha=0.3)


def _stack_points(runs: Sequence[Sequence[CurvePoint]]) -> NDArray[np.float64]:
    """Return an array of shape (seeds, checkpoints, fields of a point)."""
    return np.array([[astuple(point) for point in points] for points in runs], np.float64)

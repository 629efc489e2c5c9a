"""Reproduce Joshi, Porikli and Papanikolopoulos (2012), with the default strategy alongside.

    OMP_NUM_THREADS=1 python -m benchmarks.papers DATA [EXPERIMENT...] --plot docs/images/papers.png

Prints the tables of docs/papers.md. The runs of the papers' strategies are cached.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import cache, paper_runs, pools
from benchmarks.paper_runs import Run
from bfal_core import STRATEGIES
from ml_backend.simulation.comparison import plot_curves
from ml_backend.simulation.run import CurvePoint

# Yes/no answers, and as many picks of a class as take the same time.
BUDGETS = {"usps": (600, 292), "pendigits": (600, 292), "caltech101": (1500, 88)}


class Report:
    """Prints tables and collects plots, leaving out the strategies in `without`."""

    def __init__(self, results, without):
        self.results = results
        self.without = without
        self.plots = {}

    def print_table(self, headings, runs, format_cells):
        """Print a row for each of {name: run}, with `format_cells(results)` as its cells."""
        pools.print_headings(*headings)
        for name, run in self._filter_runs(runs).items():
            pools.print_row(name, *format_cells(self.results(run)))
        print()

    def add_plot(self, title, runs, by_time=False):
        curves = {
            (run.strategy, run.feedback): [
                [CurvePoint(*p) for p in r["curve"]] for r in self.results(run)
            ]
            for run in self._filter_runs(runs).values()
        }
        self.plots[title] = curves, by_time

    def save_plots(self, path):
        columns = min(len(self.plots), 3)
        rows = -(-len(self.plots) // columns)
        figure = Figure(figsize=(13, 3.3 * rows), layout="constrained")
        for subplot, (title, (curves, by_time)) in enumerate(self.plots.items(), 1):
            axes = figure.add_subplot(rows, columns, subplot, title=title)
            plot_curves(axes, curves, by_time)
            axes.set_ylim(bottom=max(axes.get_ylim()[0], axes.get_ylim()[1] - 70))
            axes.legend(loc="lower right", fontsize=7)
        figure.savefig(path, dpi=80)

    def _filter_runs(self, runs):
        return {name: run for name, run in runs.items() if run.strategy not in self.without}


def build_runs(strategies, data, feedback, answers, **settings):
    return {f"`{s}`": Run(data, s, feedback, answers, **settings) for s in strategies.split()}


def format_mean(values, digits=1):
    return f"{np.mean(values):,.{digits}f} ± {np.std(values, ddof=len(values) > 1):,.{digits}f}"


def compute_mean_curve(results):
    """Return the mean answers, seconds, accuracy and class count at each checkpoint."""
    return np.mean([result["curve"] for result in results], axis=0).T


def format_accuracy(results, fraction=1.0):
    """Format the accuracy in percent after a fraction of the run's answers."""
    curves = (np.array(result["curve"]).T for result in results)
    return format_mean([100 * np.interp(fraction * c[0, -1], c[0], c[2]) for c in curves])


def format_progress(results):
    return [
        *(format_accuracy(results, s) for s in (0.25, 0.5, 1)),
        f"{compute_mean_curve(results)[3, -1]:.0f}",
    ]


def reproduce_table3(report):
    """Labels to match 350 random ones, both counting 100 to start with"""
    for data in ("usps", "pendigits", "letter"):
        runs = build_runs("random bvsb voi", data, "pick", 250, start=100)
        goal = compute_mean_curve(report.results(runs["`random`"]))[2, -1]

        def format_cells(results, goal=goal):
            answers, _, accuracy, _ = compute_mean_curve(results)
            labels = 100 + np.interp(goal, np.maximum.accumulate(accuracy), answers, right=np.nan)
            saved = (
                ["over 350", "none"]
                if np.isnan(labels)
                else [f"{labels:.0f}", f"{1 - labels / 350:.0%}"]
            )
            return [format_accuracy(results), *saved]

        report.print_table(
            [data, "Accuracy at 350", "Labels to match", "Saved"], runs, format_cells
        )
        report.add_plot(f"Table 3: {data}, after 100 labels", runs)


def reproduce_figure6(report):
    """Classes of Caltech-101 met, by labels"""
    runs = build_runs("random bvsb entropy voi", "caltech101", "pick", 300, start=2)

    def format_cells(results):
        met = (
            format_mean([result["met"][n // 10] for result in results], 0) for n in (100, 200, 300)
        )
        return [*met, format_accuracy(results)]

    report.print_table(["caltech101", "100", "200", "300", "Accuracy at 300"], runs, format_cells)
    report.add_plot("Fig. 6: caltech101", runs)


def reproduce_figure10(report):
    """Accuracy after a quarter, a half and all of the same human time"""
    for data, (answers, picks) in BUDGETS.items():
        runs = build_runs("paper random voi", data, "yes-no", answers)
        picking = build_runs("paper bvsb random", data, "pick", picks)
        runs |= {f"{name}, pick": run for name, run in picking.items()}
        minutes = compute_mean_curve(report.results(runs["`random`"]))[1, -1] / 60
        times = (f"{fraction * minutes:.0f} min" for fraction in (0.25, 0.5, 1))
        report.print_table([data, *times, "Classes"], runs, format_progress)
        report.add_plot(f"Fig. 10: {data}", runs, by_time=True)


def reproduce_figure11(report):
    """Accuracy by yes/no answers, on part of Caltech-101"""
    for classes in (50, 70):
        runs = build_runs("paper bvsb voi", "caltech101", "yes-no", 600, classes=classes)
        report.print_table(
            [f"{classes} classes", "150", "300", "600", "Classes"], runs, format_progress
        )
    report.add_plot("Fig. 11: caltech101, 70 classes", runs)


def reproduce_figure13(report):
    """Accuracy by labels, of which some are wrong"""
    clean = Run("usps", "random", "pick", BUDGETS["usps"][1])
    runs = {"`random`, none wrong": clean}
    for rate in (0.2, 0.1):
        noisy = build_runs("paper voi", "usps", "pick", clean.answers, error_rate=rate)
        runs |= {f"{name}, {rate:.0%} wrong": run for name, run in noisy.items()}
    report.print_table(["usps", "73", "146", "292", "Classes"], runs, format_progress)
    report.add_plot("Fig. 13: usps, 10% wrong but for random", {"clean": clean} | noisy)


def reproduce_figure14(report):
    """Accuracy by yes/no answers, and classes that end ahead of `random`"""
    runs = build_runs("random paper voi", "scene13", "yes-no", 400)

    def compute_recalls(results):
        return np.mean([result["by_class"] for result in results], axis=0)

    def format_cells(results):
        ahead = compute_recalls(results) > compute_recalls(report.results(runs["`random`"]))
        return [*format_progress(results), f"{ahead.sum()} of 13"]

    report.print_table(["scene13", "100", "200", "400", "Classes", "Ahead"], runs, format_cells)


def reproduce_figure15(report):
    """The standard deviation of the classes' fractions of 100 queries"""
    runs = build_runs("random paper bvsb voi", "pendigits", "pick", 100, imbalanced=True)

    def format_cells(results):
        deviations = [np.std(np.divide(r["picks"], sum(r["picks"])), ddof=1) for r in results]
        return [format_mean(deviations, 3), format_accuracy(results)]

    report.print_table(["pendigits", "Deviation", "Accuracy"], runs, format_cells)


def reproduce_table4(report):
    """Human time until all 101 classes are met, from 20 labels"""
    runs = build_runs("paper voi", "caltech101", "yes-no", 8000, start=20, until_all_met=True)
    runs["`paper`, `misses=None`"] = replace(runs["`paper`"], misses=None)

    def format_cells(results):
        ends = np.array([result["curve"][-1] for result in results])
        met = format_mean([result["met"][-1] for result in results], 0)
        return [
            format_mean(ends[:, 1], 0),
            met,
            f"{ends[:, 3].mean():.0f}",
            format_mean(100 * ends[:, 2]),
        ]

    report.print_table(["caltech101", "Seconds", "Met", "Classes", "Accuracy"], runs, format_cells)


def reproduce_figure16(report):
    """CPU time to choose a query, and for a step with training; 200 labels after 100"""
    pairs = "bvsb exact, bvsb lsh, bvsb annoy, bvsb hyperplane, voi exact, voi lsh"
    for data in ("usps", "cifar10"):
        runs = {
            f"`{strategy}`, `{index}`": Run(data, strategy, "pick", 200, start=100, index=index)
            for strategy, index in map(str.split, pairs.split(","))
        }

        def format_cells(results):
            times = (
                np.mean([r[key] for r in results]) for key in ("choice_seconds", "step_seconds")
            )
            return [*(f"{1000 * seconds:.1f}" for seconds in times), format_accuracy(results)]

        report.print_table([data, "Choice, ms", "Step, ms", "Accuracy"], runs, format_cells)


def compare_strategies(report):
    """Every strategy, by yes/no answers"""
    for data, answers in (("usps", 600), ("scene13", 400)):
        runs = build_runs(" ".join(STRATEGIES), data, "yes-no", answers)
        headings = (f"{fraction * answers:.0f}" for fraction in (0.25, 0.5, 1))
        report.print_table([data, *headings, "Classes"], runs, format_progress)
        report.add_plot(f"Every strategy: {data}", runs)


EXPERIMENTS = {
    "table3": reproduce_table3,
    "figure10": reproduce_figure10,
    "figure6": reproduce_figure6,
    "figure11": reproduce_figure11,
    "figure13": reproduce_figure13,
    "figure14": reproduce_figure14,
    "figure15": reproduce_figure15,
    "table4": reproduce_table4,
    "figure16": reproduce_figure16,
    "lecture": compare_strategies,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("experiments", nargs="*", help=f"default: {' '.join(EXPERIMENTS)}")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--without", nargs="+", default=[], choices=STRATEGIES, metavar="STRATEGY")
    cache.add_argument(parser)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    for name in set(args.experiments) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {name}")
    report = Report(
        partial(paper_runs.get_results, args.data, args.cache, args.seeds), args.without
    )
    for name in args.experiments or EXPERIMENTS:
        print(f"## {name}: {EXPERIMENTS[name].__doc__}\n")
        EXPERIMENTS[name](report)
    if args.plot and report.plots:
        report.save_plots(args.plot)


if __name__ == "__main__":
    main()

"""Accuracy against yes/no answers: bfal beside scikit-activeml, with a simulated annotator.

    python -m benchmarks.answers_saved DATA [POOL...] --plot docs/images/curves.png

Needs scikit-activeml. "Best peer" is the best of six at each point, chosen in hindsight: three
rules, each opening a new class after five misses or after a miss on every class.
"""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import cache, pools
from benchmarks.peers import RULES, BaselineLearner
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import (
    compute_accuracy,
    compute_class_accuracies,
    iter_learning_curve,
)

ANSWER_COUNTS = [0, 25, 50, 75, 100, 150, 200, 300, 400, 500, 650, 800, 1000]
CHECKPOINTS = [200, 500, 1000]
CHECKPOINT_INDICES = [ANSWER_COUNTS.index(checkpoint) for checkpoint in CHECKPOINTS]


def compute_accuracies(labels, truth):
    return compute_accuracy(labels, truth), compute_class_accuracies(labels, truth).mean()


def run_bfal(pool, seed):
    """Return (answer counts, 3): accuracy, mean accuracy per class, and class count."""
    learner = pool.create_learner(seed)
    curve = iter_learning_curve(learner, YesNoAnnotator(pool.truth), ANSWER_COUNTS)
    return [[*compute_accuracies(learner.labels(), pool.truth), point.classes] for point in curve]


def run_baselines(pool):
    """Return (rules, answer counts, 2): each rule's best so far, by either way to open a class."""
    peer = BaselineLearner(pool)
    is_same_class = YesNoAnnotator(pool.truth).is_same_class
    runs = [
        [
            compute_accuracies(labels, pool.truth)
            for labels in peer.iter_labels(ANSWER_COUNTS, is_same_class, rule, misses)
        ]
        for rule, misses in product(RULES, (5, None))
    ]
    best = np.reshape(runs, (len(RULES), 2, -1, 2)).max(axis=1)
    return np.maximum.accumulate(best, axis=1).tolist()


def compute_savings(curve, best):
    """Return how many times fewer answers reach the best peer's accuracy at the checkpoints.

    The accuracy is capped at 99%. Each ratio is clipped to [1/4, 8], and the mean is geometric.
    """
    min_later_accuracy = np.minimum.accumulate(curve[::-1])[::-1]
    ratios = []
    for goal in np.minimum(best[CHECKPOINT_INDICES], 0.99):
        level = min(
            goal, min_later_accuracy[-1]
        )  # if bfal ends lower, compare at its final accuracy
        ratios.append(
            max(_interpolate_answers(best, level), 1)
            / max(_interpolate_answers(min_later_accuracy, level), 1)
        )
    return float(np.exp(np.log(np.clip(ratios, 0.25, 8)).mean()))


def _interpolate_answers(curve, level):
    first = int(np.argmax(curve >= level))
    around = slice(max(first - 1, 0), first + 1)
    return np.interp(level, curve[around], ANSWER_COUNTS[around])


def main():
    parser = pools.build_parser(__doc__)
    parser.add_argument("--plot", type=Path)
    cache.add_argument(parser)
    args = parser.parse_args()
    figure = Figure(figsize=(13, 6), layout="constrained")
    ratios = {}
    sides = ("bfal", "Peer")
    pools.print_headings(
        "Pool",
        *(f"{side} at {answers:,}" for answers in CHECKPOINTS for side in sides),
        *(f"{side} per class" for side in sides),
        *("Classes found", "Answers saved"),
    )
    for subplot, (name, pool) in enumerate(pools.iter_pools(args, pools.TUNED), 1):
        mean = np.mean([run_bfal(pool, seed) for seed in range(args.seeds)], axis=0)
        key = cache.hash_array(pool.features), ANSWER_COUNTS
        by_rule = np.array(cache.load_or_compute(args.cache, key, partial(run_baselines, pool)))
        best = by_rule.max(axis=0)
        ratios[name] = compute_savings(mean[:, 0], best[:, 0])
        accuracies = [
            *(side[at, 0] for at in CHECKPOINT_INDICES for side in (mean, best)),
            mean[-1, 1],
            best[-1, 1],
        ]
        pools.print_row(
            f"`{name}`",
            *(f"{100 * accuracy:.1f}" for accuracy in accuracies),
            *(f"{mean[-1, 2]:.0f}", f"{ratios[name]:.1f}x"),
        )
        axes = figure.add_subplot(
            2, 4, subplot, title=name, xlabel="Answers", ylabel="Accuracy (%)"
        )
        axes.plot(ANSWER_COUNTS, 100 * mean[:, 0], label="bfal", linewidth=2.5)
        for rule, curve in zip(RULES, by_rule, strict=True):
            axes.plot(ANSWER_COUNTS, 100 * curve[:, 0], label=rule, linewidth=1)
        axes.set_ylim(
            bottom=100 * best[ANSWER_COUNTS.index(75), 0] - 10, top=min(axes.get_ylim()[1], 100.5)
        )
        axes.grid(alpha=0.3)
    print(f"Geometric mean: {np.exp(np.log(list(ratios.values())).mean()):.2f}x")
    if args.plot:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.savefig(args.plot, dpi=85)


if __name__ == "__main__":
    main()

"""Human time to a named pool of specialist images, for bfal and for its alternatives.

    OMP_NUM_THREADS=1 python -m benchmarks.specialist FILE.npz... --plot docs/images/specialist.png

`bfal embed DIRECTORY --output FILE.npz` writes a file, from a subdirectory for each true class.
Annotators are simulated: docs/benchmarks.md has the method. Each run is cached, so delete `bfal/`
in the cache directory after a change to the learner.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath

import numpy as np
from matplotlib.figure import Figure

from benchmarks import cache, pools, preannotation
from benchmarks.picker import PAIR_SECONDS, TIMING, SimulatedPicker
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.data import LabelledPool
from ml_backend.simulation.run import iter_learning_curve, iter_page_learning_curve

BUDGET_SECONDS_PER_IMAGE = 3.0
CHECKPOINT_COUNT = 121
MAX_TARGET = 0.98
OPEN_PAGES = 2  # the next page is chosen while one is on the screen


def read_pool(path):
    """Return the pool in a file of `bfal embed`. An image's directory is its true class."""
    with np.load(path) as file:
        directories = [PurePosixPath(name).parent.name for name in file["names"]]
        truth = np.unique(directories, return_inverse=True)[1]
        features = file["features"].astype(np.float32)
        return LabelledPool(features, truth, file["feature_blocks"].tolist())


def get_checkpoint_times(pool):
    """Return equally spaced times in seconds, from 0 to the pool's budget."""
    return np.linspace(0, BUDGET_SECONDS_PER_IMAGE * len(pool.truth), CHECKPOINT_COUNT)


def name_classes(labels, confidence, truth):
    """Return the accuracy once every class has a typed name, and the seconds that this takes."""
    picker = SimulatedPicker(truth, seed=0)
    by_confidence = np.argsort(-confidence, kind="stable")
    names = []
    correct_count = 0
    for class_id in np.unique(labels[labels >= 0]):
        true_classes = truth[by_confidence[labels[by_confidence] == class_id]]
        names.append(preannotation.choose_name(true_classes))
        picker.name_group(names[-1])
        correct_count += np.count_nonzero(true_classes == names[-1])
    merge_count = len(names) - len(set(names))
    return correct_count / len(truth), picker.seconds + TIMING.click * merge_count


def run_bfal(pages, pool, seed, times):
    """Return a (4, times) list: accuracy by name, class count, overconfidence and coverage.

    The first row includes the time for naming. The others describe the learner before naming.
    """
    learner = pool.create_learner(seed)
    annotator = YesNoAnnotator(pool.truth, None, seed)
    if pages == "mixed":
        points = iter_page_learning_curve(learner, annotator, TIMING, times, OPEN_PAGES)
    else:
        answer_counts = (times / PAIR_SECONDS).astype(int)
        loading_seconds = PAIR_SECONDS - annotator.seconds
        points = iter_learning_curve(learner, annotator, answer_counts, OPEN_PAGES, loading_seconds)
    named_accuracy = np.zeros(len(times))
    diagnostics = []
    for point in points:
        confidence = learner.confidence()
        accuracy, naming_seconds = name_classes(learner.labels(), confidence, pool.truth)
        named_accuracy[times >= point.seconds + naming_seconds] = accuracy
        low, high = learner.estimate()
        overconfidence = confidence.mean() - point.accuracy
        diagnostics.append([point.classes, overconfidence, low <= point.accuracy <= high])
    return [named_accuracy.tolist(), *np.transpose(diagnostics).tolist()]


BFAL_METHODS = {
    "bfal, pairs": partial(run_bfal, "pairs"),
    "bfal, mixed": partial(run_bfal, "mixed"),
}
# Each returns an accuracy curve for each of its settings.
ALTERNATIVES = {
    "Retrained": partial(preannotation.run_retraining, preannotation.review_with_ranked_list),
    "Retrained, grids": partial(preannotation.run_retraining, preannotation.review_with_grid),
    "Clusters, grids": preannotation.run_clustering,
}
METHODS = BFAL_METHODS | ALTERNATIVES
REFERENCE_METHOD = "Retrained"


def load_or_run(cache_directory, path, method, seed):
    """Return the result of one method on one pool with one seed, from the cache if it is there."""
    pool = pools.shuffle_pool(read_pool(path), seed)
    times = get_checkpoint_times(pool)
    key = cache.hash_array(pool.features), cache.hash_array(times), method, seed
    directory = cache_directory / ("bfal" if method in BFAL_METHODS else "alternatives")
    return cache.load_or_compute(directory, key, partial(METHODS[method], pool, seed, times))


def get_accuracy_curves(results):
    """Return each method's curve. An alternative has its best setting at each time."""
    return {
        method: result[0] if method in BFAL_METHODS else result.max(axis=0)
        for method, result in results.items()
    }


def get_time_to_reach(target, curve, times):
    """Return the time from which `curve` stays at or above `target`; infinity if it ends below."""
    if curve[-1] < target:
        return np.inf
    if curve.min() >= target:
        return times[0]
    last_below = np.flatnonzero(curve < target)[-1]
    crossing = slice(last_below, last_below + 2)
    return np.interp(target, curve[crossing], times[crossing])


def print_pool_row(name, pool, results):
    """Print the minutes to the reference's accuracy at half the budget, and bfal's diagnostics."""
    minutes = get_checkpoint_times(pool) / 60
    curves = get_accuracy_curves(results)
    reference_accuracy = curves[REFERENCE_METHOD][CHECKPOINT_COUNT // 2 :].min()
    target = min(np.floor(100 * reference_accuracy) / 100, MAX_TARGET)
    durations = [get_time_to_reach(target, curve, minutes) for curve in curves.values()]
    diagnostics = [results[method][1:] for method in BFAL_METHODS]
    pools.print_row(
        name,
        f"{target:.0%}",
        *(f"{each:.1f}" if each < np.inf else f"> {minutes[-1]:.0f}" for each in durations),
        pool.class_count,
        " / ".join(f"{class_counts[-1]:.0f}" for class_counts, _, _ in diagnostics),
        " / ".join(f"{100 * overconfidence.max():z.0f}" for _, overconfidence, _ in diagnostics),
        " / ".join(f"{coverage.mean():.0%}" for _, _, coverage in diagnostics),
    )


def plot_pool(axes, name, pool, results):
    """Plot each method's accuracy against human time, scaled to the last three quarters."""
    minutes = get_checkpoint_times(pool) / 60
    curves = get_accuracy_curves(results)
    for method, curve in curves.items():
        style = "-" if method in BFAL_METHODS else "--"
        axes.plot(minutes, 100 * curve, style, label=method, linewidth=1.3)
    bottom = 100 * np.median([curve[CHECKPOINT_COUNT // 4] for curve in curves.values()]) - 15
    top = 100 * max(curve.max() for curve in curves.values()) + 1
    axes.set(title=name, xlabel="Minutes", xlim=(0, minutes[-1]), ylim=(max(bottom, 0), top))
    axes.grid(alpha=0.3)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each in a process")
    parser.add_argument("--plot", type=Path)
    cache.add_argument(parser)
    args = parser.parse_args()
    figure = Figure(figsize=(2.2 * max(len(args.files), 4), 2.7), layout="constrained")
    all_axes = figure.subplots(1, len(args.files), squeeze=False)[0]
    pools.print_headings(
        "Pool", "Target", *METHODS, "Classes", "Found", "Overconfidence", "Coverage"
    )
    with ProcessPoolExecutor(args.jobs) as executor:
        futures = {
            run: executor.submit(load_or_run, args.cache, *run)
            for run in product(args.files, METHODS, range(args.seeds))
        }
        for path, axes in zip(args.files, all_axes, strict=True):
            results = {}
            for method in METHODS:
                runs = [futures[path, method, seed].result() for seed in range(args.seeds)]
                results[method] = np.mean(runs, axis=0)
            pool = read_pool(path)
            print_pool_row(path.stem, pool, results)
            plot_pool(axes, path.stem, pool, results)
    if args.plot:
        all_axes[0].set_ylabel("Accuracy (%)")
        handles, labels = all_axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=len(METHODS))
        figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()

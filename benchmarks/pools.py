"""The labelled pools of the benchmarks, and their tables. `benchmarks.data` builds DATA."""

import argparse
from pathlib import Path

import numpy as np

from ml_backend.simulation.data import LabelledPool, read_features

POOL_SIZE = 5000
# The learner's defaults were chosen on these.
TUNED = [
    "caltech101",
    "grocery",
    "scene13",
    "usps",
    "pendigits",
    "letter",
    "cifar10",
    "near-copies",
]
TUNED_PHOTOS = ["grocery-default", "caltech101-default"]


def build_parser(description, seeds=2):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the directory that benchmarks.data built")
    parser.add_argument("pools", nargs="*", help="names of its .npz files, without the suffix")
    parser.add_argument("--seeds", type=int, default=seeds)
    return parser


def iter_pools(args, default, size=POOL_SIZE):
    """Yield (name, pool) for each requested pool, with `size` random rows in random order."""
    for name in args.pools or default:
        if name == "near-copies":
            yield name, _make_burst_pool(_read_pool(args.data, "cifar10", size, seed=2))
        else:
            yield name, _read_pool(args.data, name, size, seed=1)


def _read_pool(data, name, size, seed):
    if not (path := data / f"{name}.npz").exists():
        raise SystemExit(f"there is no {path}: run python -m benchmarks.data {data} {name}")
    return read_features(path, size, seed)


def _make_burst_pool(pool):
    """Return a pool of bursts of 1 to 19 shots, each an image's features plus a little noise."""
    size = len(pool.truth)
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(size), rng.integers(1, 20, size))[:size])
    features = pool.features[rows].astype(np.float32)
    return LabelledPool(rng.normal(features, 0.15 * features.std(axis=0)), pool.truth[rows])


def shuffle_pool(pool, seed):
    rows = np.random.default_rng(seed).permutation(len(pool.truth))
    return LabelledPool(pool.features[rows], pool.truth[rows], pool.feature_blocks)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_headings(*headings):
    print_row(*headings)
    print_row(*["---"] * len(headings))

"""The default model against transformers with PyTorch, from image files to vectors, on one core.

    python -m benchmarks.embedding DIRECTORY --torch-python VENV/bin/python [--images 64]

VENV has torch, transformers and Pillow. Both sides run the same models at the same resolutions.
They alternate for several rounds after a warm-up, and each side's best round counts.
"""

import argparse
import json
import subprocess
import time
from contextlib import ExitStack, closing
from itertools import batched
from pathlib import Path

import numpy as np
import psutil

from benchmarks.pools import print_headings, print_row
from bfal_core.projection import normalize_rows
from ml_backend.embedding import find_model
from ml_backend.embedding.batch import Batch, ImageRequest
from ml_backend.embedding.workers import LocalWorkers
from ml_backend.images.discovery import find_images
from ml_backend.images.fetch import ImageFetcher
from ml_backend.images.urls import build_local_url
from ml_backend.pool.display import SERVED_SIDE
from ml_backend.pool.intake import Intake

WARM_UP_IMAGES = 8


def make_torch_embedder(stack, python, model):
    """Start `torch_baseline.py`, and return a function from file paths to class tokens."""
    script = Path(__file__).with_name("torch_baseline.py")
    command = [python, "-P", script, str(model.resolution), str(model.second.resolution)]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def embed_files(files):
        print(json.dumps(files), file=process.stdin, flush=True)
        return np.array(json.loads(process.stdout.readline()))

    return embed_files


def make_bfal_embedder(stack, model, core_count):
    """Return a function that runs each stage of `model` on files, and returns the first's rows."""
    workers = stack.enter_context(closing(LocalWorkers(core_count)))
    fetcher = ImageFetcher("", 0, Path("/"))

    def run_stage(stage, files):
        requests = [ImageRequest(build_local_url(file), "", frozenset()) for file in files]
        batches = batched(requests, Intake.batch_size)
        futures = [
            workers.submit_batch(Batch(stage, fetcher, batch, SERVED_SIDE)) for batch in batches
        ]
        return np.array([outcome.vector for future in futures for outcome in future.result()])

    def embed_files(files):
        if model.second:
            run_stage(model.second, files)
        return run_stage(model, files)

    return embed_files


def get_child_cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def compare_embedders(embedders, files, round_count):
    """Print each embedder's rates, and the cosines of its leading columns to the first one's."""
    wall_seconds = {name: [] for name in embedders}
    cpu_seconds = {name: [] for name in embedders}
    vectors = {}
    for _ in range(round_count):
        for name, embed_files in embedders.items():
            cpu_start = get_child_cpu_seconds()
            wall_start = time.perf_counter()
            vectors[name] = embed_files(files)
            wall_seconds[name].append(time.perf_counter() - wall_start)
            cpu_seconds[name].append(get_child_cpu_seconds() - cpu_start)
    reference = normalize_rows(next(iter(vectors.values())))
    print_headings("Runtime", "Images a second", "Per CPU second", "Mean cosine", "Least cosine")
    for name in embedders:
        wall_rate = len(files) / min(wall_seconds[name])
        cpu_rate = len(files) / min(cpu_seconds[name])
        cosines = (normalize_rows(vectors[name][:, : reference.shape[1]]) * reference).sum(axis=1)
        rates = f"{wall_rate:.2f}", f"{cpu_rate:.2f}"
        print_row(name, *rates, f"{cosines.mean():.3f}", f"{cosines.min():.3f}")


def list_image_paths(directory):
    return [str(directory.resolve() / name) for name in find_images(directory)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--torch-python", required=True)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    paths = np.random.default_rng(0).permutation(list_image_paths(args.directory))
    files = paths[: args.images].tolist()
    model = find_model()
    with ExitStack() as stack:
        embedders = {
            "PyTorch": make_torch_embedder(stack, args.torch_python, model),
            "bfal": make_bfal_embedder(stack, model, core_count=1),
        }
        for embed_files in embedders.values():
            embed_files(files[:WARM_UP_IMAGES])
        compare_embedders(embedders, files, args.rounds)


if __name__ == "__main__":
    main()

"""Build the benchmarks' pools from public sources, or say where to put each file.

    python -m benchmarks.data DATA [POOL...] [--offline]

Downloads are kept in DATA/sources, images in DATA/photos/SET/CLASS, and each pool in DATA/POOL.npz.
What is there already is used as it is.
"""

import argparse
import io
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tarfile import TarError
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import requests
from rich.progress import Progress

from benchmarks import sources
from ml_backend.atomic_write import write_atomic
from ml_backend.embedding import DEFAULT_MODEL, SMALL_MODEL, find_model
from ml_backend.embedding.folder import embed_files
from ml_backend.errors import BfalError
from ml_backend.images.discovery import find_images


class ImagePoolSpec(NamedTuple):
    source: Callable
    model: str = DEFAULT_MODEL
    side: int | None = None
    per_class: int | None = None


POOLS = {
    "usps": sources.read_usps,
    "pendigits": sources.read_pendigits,
    "letter": sources.read_letter,
    "grocery-default": ImagePoolSpec(sources.iter_grocery, per_class=15),
    "caltech101-default": ImagePoolSpec(sources.iter_caltech101, per_class=15),
    "caltech101": ImagePoolSpec(sources.iter_caltech101, SMALL_MODEL, 154),
    "grocery": ImagePoolSpec(sources.iter_grocery, SMALL_MODEL, 154),
    "scene13": ImagePoolSpec(sources.iter_scene13, SMALL_MODEL, 154),
    "cifar10": ImagePoolSpec(sources.iter_cifar10, SMALL_MODEL, 112),
}


def fetch_source_file(directory, offline, name):
    """Return the path of a source's file, after downloading it if it is missing."""
    path = directory / name
    url = sources.URLS.get(name)
    if path.exists():
        return path
    instruction = f"download {url}" if url else sources.BY_HAND[name]
    if url and not offline:
        try:
            response = requests.get(url, timeout=60)
            response.raise_for_status()
        except requests.RequestException as error:
            instruction = f"{error}; {instruction}"
        else:
            write_atomic(path, response.content)
            return path
    raise BfalError(f"{instruction}, and put it at {path}")


def write_images(images, directory):
    """Write (class, suffix, bytes) triples into a directory, which appears atomically."""
    temporary = directory.with_suffix(".part")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    for number, (name, suffix, data) in enumerate(images):
        (temporary / name).mkdir(exist_ok=True)
        (temporary / name / f"{number:05}{suffix}").write_bytes(data)
    if not any(temporary.iterdir()):
        raise ValueError("the source holds no images")
    temporary.rename(directory)


def embed_pool(spec, data, get_path):
    directory = data / "photos" / spec.source.__name__.removeprefix("iter_")
    if not directory.exists():
        write_images(spec.source(get_path), directory)
    classes = defaultdict(list)
    rng = np.random.default_rng(0)
    for path in find_images(directory):
        classes[Path(path).parent].append(path)
    sampled = (rng.permutation(paths)[: spec.per_class].tolist() for paths in classes.values())
    with Progress(transient=True) as progress:
        model = find_model(spec.model, spec.side)
        paths = [p for some in sampled for p in some]
        features, paths, unreadable = embed_files(directory, paths, model, progress)
    for path, reason in unreadable.items():
        raise BfalError(f"{directory / path}: {reason}")
    return features, [Path(path).parent.name for path in paths]


def build_pool(data, name, offline=False):
    pool = POOLS[name]
    source_paths = []

    def get_path(file):
        source_paths.append(fetch_source_file(data / "sources", offline, file))
        return source_paths[-1]

    try:
        features, labels = (
            embed_pool(pool, data, get_path) if isinstance(pool, ImagePoolSpec) else pool(get_path)
        )
    except (OSError, EOFError, ValueError, KeyError, BadZipFile, TarError) as error:
        raise BfalError(
            f"{error!r}; check {' and '.join(map(str, source_paths or [data]))}"
        ) from None
    classes, truth = np.unique(labels, return_inverse=True)
    buffer = io.BytesIO()
    arrays = {"X": np.float32(features), "y": truth, "classes": classes.astype(str)}
    if isinstance(pool, ImagePoolSpec):
        arrays["feature_blocks"] = find_model(pool.model).feature_blocks or [features.shape[1]]
    np.savez_compressed(buffer, **arrays)
    write_atomic(data / f"{name}.npz", buffer.getvalue())
    return f"{len(truth):,} rows in {len(classes)} classes"


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("pools", nargs="*", help=f"default: {' '.join(POOLS)}")
    parser.add_argument("--offline", action="store_true", help="download no data set")
    args = parser.parse_intermixed_args(arguments)
    has_failed = False
    for name in set(args.pools) - set(POOLS):
        parser.error(f"there is no pool {name}")
    (args.data / "sources").mkdir(parents=True, exist_ok=True)
    for name in args.pools or POOLS:
        try:
            is_built = (args.data / f"{name}.npz").exists()
            outcome = "already built" if is_built else build_pool(args.data, name, args.offline)
        except BfalError as error:
            outcome = f"not built: {error}"
            has_failed = True
        print(f"{name}: {outcome}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

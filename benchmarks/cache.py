"""A disk cache for slow results that seldom change: the peers' and the papers' strategies'."""

import hashlib
import json
from pathlib import Path

from platformdirs import user_cache_path

from ml_backend.atomic_write import write_atomic


def add_argument(parser):
    default = user_cache_path("bfal") / "benchmarks"
    parser.add_argument("--cache", type=Path, default=default, help="delete it to run all again")


def hash_array(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def load_or_compute(directory, key, compute):
    """Return the cached result for `key`, or call `compute` and cache its JSON."""
    path = directory / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        write_atomic(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())

"""The CPU time to load metadata of 20 columns, and to select and count the images of a filter.

    python -m benchmarks.metadata [ROWS]

The pool's list of images and the labels are made up in memory, so no database is read.
"""

import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bfal_core import Class
from ml_backend.images.urls import build_photo_url
from ml_backend.pool.image_table import ImageDetails
from ml_backend.project import Snapshot
from ml_backend.project.metadata_reader import MetadataReader
from ml_backend.review.classes import ClassOverview, filter_class_overview

COLUMN_COUNT = 20
CLASS_COUNT = 100


def make_reader(path, row_count):
    """Write a metadata file to `path`, and return a reader of it for a pool of `row_count`."""
    names = [f"day{row % 50}/{row}.jpg" for row in range(row_count)]
    moduli = [7 ** (column % 7 + 1) for column in range(COLUMN_COUNT)]
    with path.open("w") as file:
        print("image", *(f"c{column}" for column in range(COLUMN_COUNT)), sep=",", file=file)
        for row, name in enumerate(names):
            file.write(",v".join([name, *[str(row % modulus) for modulus in moduli]]) + "\n")
    images = [
        ImageDetails(row + 1, build_photo_url(name), row, f"{row + 1:016x}", "2026-01-01", "", "")
        for row, name in enumerate(names)
    ]
    pool = SimpleNamespace(
        source_sync=SimpleNamespace(add_step=lambda *_: None),
        revision=1,
        listing_revision=1,
        list_image_details=lambda: images,
        photo_directory=path.parent,
        is_fully_read=True,
    )
    store = SimpleNamespace(get_metadata=lambda _: "", set_metadata=lambda *_: None)
    return MetadataReader(store, pool, lambda: SimpleNamespace(metadata=path))


def main():
    row_count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    rng = np.random.default_rng(0)
    snapshot = Snapshot(
        labels=rng.integers(1, CLASS_COUNT + 1, row_count),
        confidence=rng.random(row_count, np.float32),
        confirmed=np.zeros(row_count, bool),
        classes=tuple(Class(i, None, i, ()) for i in range(1, CLASS_COUNT + 1)),
    )
    overview = ClassOverview(snapshot)
    with tempfile.TemporaryDirectory() as directory:
        project = SimpleNamespace(metadata=make_reader(Path(directory, "plots.csv"), row_count))
        started_at = time.process_time()
        project.metadata.get_table()
        print(f"Loading: {time.process_time() - started_at:.1f} s")
    started_at = time.process_time()
    classes = filter_class_overview(project, overview, ["c0=v1", "c7=v1"], recent=True)
    for class_id in list(classes.summaries)[:30]:
        classes.get_preview_rows(class_id, 3, 3)
    print(f"Filtering, with 30 previews: {1000 * (time.process_time() - started_at):.0f} ms")


if __name__ == "__main__":
    main()

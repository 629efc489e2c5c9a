"""A real pool of files on disk, with its source project in memory."""

from concurrent.futures import Future

from ml_backend.embedding.batch import embed_batch
from ml_backend.images.urls import build_local_url
from ml_backend.pool import Pool
from tests.images import decode_image_number, encode_numbered_image
from tests.ml_backend.pool.fake_studio import FakeStudio


class InlineWorkers:
    capacity = 1

    def __init__(self):
        self.urls = []
        self.encoded = []  # the URLs that were passed to the model

    def submit_batch(self, batch):
        outcomes = embed_batch(batch)
        for request, outcome in zip(batch.requests, outcomes, strict=True):
            self.urls.append(request.url)
            if getattr(outcome, "vector", None) is not None:
                self.encoded.append(request.url)
        future = Future()
        future.set_result(outcomes)
        return future

    def close(self):
        pass


class Photos:
    def __init__(self, directory):
        self.studio = FakeStudio()
        self.root = directory / "root"
        self.directory = directory / "pool"
        self.root.mkdir()

    def add(self, name, data):
        (self.root / name).write_bytes(data)
        return self.studio.add(build_local_url(name))[0]

    def add_numbered(self, count):
        for number in range(1, count + 1):
            self.add(f"{number}.png", encode_numbered_image(number))

    def swap_files(self, one, other):
        for old, new in ((one, "between"), (other, one), ("between", other)):
            (self.root / old).rename(self.root / new)

    def open_pool(self, **options):
        options = {"model": "pixels", "document_root": self.root} | options
        return Pool(self.directory, self.studio, 1, **options)

    def embed_pool(self, **options):
        self.workers = InlineWorkers()
        pool = self.open_pool(**options)
        list(pool.embed_all(self.workers))
        return pool


def decode_numbers(pool):
    return [decode_image_number(vector) for vector in pool.get_features()]

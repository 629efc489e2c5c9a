"""A real backend and its API on a precomputed pool, with a Label Studio that is unreachable."""

import csv
import io
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import numpy as np
import requests
from PIL import Image

from bfal_core import Open, log
from ml_backend.embedding import PIXELS, find_model
from ml_backend.embedding.batch import EmbeddedImage
from ml_backend.embedding.encoder import load_encoder, preprocess_image
from ml_backend.images.fetch import ImageFetcher, ImageFile
from ml_backend.images.urls import build_local_url
from ml_backend.pool.feature_set import FeatureSet
from ml_backend.pool.image_table import ImageTable, SourceTask
from ml_backend.pool.intake import Intake
from ml_backend.project import Backend
from ml_backend.project.recording import record_task
from ml_backend.settings import Options, Settings
from ml_backend.store import Store, data_dir
from ml_backend.store.log import LogChange
from ml_backend.store.store import HAS_ITEM_ALIASES
from ml_backend.studio.pairs import NAME_TAG, PairTask, build_pair_data, get_task_alias
from ml_backend.web.server import serve_in_thread
from tests.e2e.helpers import find_free_port, make_choice_result, wait_until
from tests.e2e.proxy import Proxy

SOURCE = 1
PAIR = 2
MODEL = find_model(PIXELS)


def fill_pool(directory, urls, get_features, root=None):
    """Store source tasks 1, 2, ... with `urls`, and the features `get_features(task_id)`."""
    pool_directory = directory / "pools" / str(SOURCE) / MODEL.identity
    pool_directory.mkdir(parents=True)
    table = ImageTable(pool_directory)
    table.upsert_tasks(SourceTask(task, url, "2026-01-01") for task, url in enumerate(urls, 1))
    fetcher = ImageFetcher("http://127.0.0.1", SOURCE, root)

    def embed_image(task_id, url):
        file = fetcher.fetch_file(url, {}) if root else ImageFile(url.encode(), None)
        return EmbeddedImage(get_features(task_id), file.digest, file.etag, file.browser_url)

    intake = Intake(table, fetcher, FeatureSet(table.database, MODEL.identity))
    while jobs := intake.get_due_jobs(10_000):
        intake.record_outcomes(jobs, [embed_image(job.id, job.url) for job in jobs])


def add_answers(store, answers, annotator=1, pool=None, name=None):
    """Record each (query task id, sample task id, choice) as a polled task with one annotation.

    With a `pool`, the tasks carry their items, as bfal's do. `name` is typed into the picker. A
    pair that matches an unasked draw becomes the audit's question.
    """
    now = datetime.now(UTC).isoformat()
    first_id = max(store.pairs.get_task_ids(), default=0) + 1
    with store.transaction():
        for task_id, (query, sample, choice) in enumerate(answers, first_id):
            result = make_choice_result(choice)
            if name:
                result.append({"from_name": NAME_TAG, "value": {"text": [name]}})
            annotation = {"id": task_id, "result": result, "completed_by": annotator}
            annotation |= {"created_at": now, "updated_at": now, "lead_time": 1.5}
            items = tuple(map(pool.get_item_for_task, (query, sample))) if pool else ()
            drawn_pairs = [(draw.image, draw.sample) for draw in store.audits.get_unasked_draws()]
            kind = "audit" if items in drawn_pairs else "image"
            data = build_pair_data(PairTask(str(task_id), query, sample, kind, *items), "", "")
            payload = {"id": task_id, "data": data, "annotations": [annotation]}
            record_task(store, payload, store.pairs.get_revision())


def fill_log(directory, founders, answers):
    """Store a log with the classes {class id: founder's task id}, followed by `answers`."""
    entries = [log.to_json(Open(*founder), get_task_alias) for founder in founders.items()]
    with closing(Store(data_dir.get_database_path(directory, PAIR))) as store:
        store.log.save_changes(LogChange(f"model:{n}", entry) for n, entry in enumerate(entries, 1))
        store.set_metadata(HAS_ITEM_ALIASES, True)
        add_answers(store, answers)


class ApiClient(requests.Session):
    """An authenticated session whose relative URLs are the project's API routes."""

    def __init__(self, backend, project=PAIR):
        super().__init__()
        self.trust_env = False
        self.backend = backend
        self.project = backend.get_project(project)
        self.url = backend.settings.local_url
        self.token = backend.settings.api_token
        self.base = f"{self.url}/api/projects/{project}/"
        self.pages = f"{self.url}/projects/{project}/"
        self.headers["Authorization"] = f"Bearer {self.token}"

    def request(self, method, url, **options):
        return super().request(method, url if "://" in url else self.base + url, **options)

    def request_json(self, method, route, **body):
        reply = self.request(method, route, json=body or None)
        assert reply.ok, reply.text
        return reply.json()

    def get_table(self, route="export", **params):
        reply = self.get(route, params=params)
        assert reply.ok, reply.text
        return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"), newline="")))

    def add_answers(self, *answers, **options):
        add_answers(self.project.store, answers, pool=self.project.pool, **options)
        self.project.get_snapshot()

    def get_task_id(self, item):
        """Return the id of a source task that shows `item`."""
        return self.project.pool.get_task_id(self.project.pool.get_row_for_item(item))

    def get_labels(self):
        return {int(row["task_id"]): row for row in self.get_table()}

    def get_class_id(self, image):
        return int(self.get_labels()[image]["class_id"])


@contextmanager
def serve_offline(directory, document_root=None, **options):
    """Serve the data `directory` that `fill_pool` and `fill_log` wrote, and yield an ApiClient."""
    with Proxy("") as studio:
        studio.down = True
        settings = Settings(
            directory,
            studio.url,
            "token",
            port=find_free_port(),
            model=PIXELS,
            document_root=document_root,
        )
        with Backend(settings) as backend, serve_in_thread(backend):
            backend.open_project(PAIR, SOURCE, Options(**options))
            connection = {
                "backend_url": settings.local_url,
                "backend_token": backend.settings.api_token,
            }
            with data_dir.publish_connection(directory, connection), ApiClient(backend) as api:
                yield api


def make_pattern_image(kind, seed):
    """Return the fixed random 8 x 8 pattern of `kind`, with noise that depends on `seed`."""
    pixels = np.random.default_rng(kind).integers(0, 2, (8, 8)) * 200
    pixels = pixels + np.random.default_rng([kind, seed]).integers(0, 30, (8, 8))
    return Image.fromarray(pixels.astype(np.uint8)).convert("RGB")


@contextmanager
def serve_patterns(directory, kinds=3, each=12, names=(), **options):
    """Serve `each` pattern images of `kinds` classes, and yield an ApiClient.

    Task t has the pattern (t - 1) % kinds. Class k has task k as founder, and one more confirmed
    image. `names` replace the names of the first files.
    """
    root = directory / "files"
    task_ids = range(1, kinds * each + 1)
    paths = [f"photos/{name}" for name in names]
    paths += [f"photos/kind {(t - 1) % kinds}/{t}.png" for t in task_ids[len(names) :]]
    images = [make_pattern_image((task - 1) % kinds, task) for task in task_ids]
    for path, image in zip(paths, images, strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / path, "PNG")
    vectors = load_encoder(MODEL)([preprocess_image(MODEL, image) for image in images])
    fill_pool(directory / "data", map(build_local_url, paths), lambda task: vectors[task - 1], root)
    founders = range(1, kinds + 1)
    answers = [(task + kinds, task, "yes") for task in founders]
    answers += [(task, task - 1, "no") for task in founders[1:]]
    fill_log(directory / "data", dict(zip(founders, founders, strict=True)), answers)
    with serve_offline(directory / "data", root, **options) as api:
        yield api


@contextmanager
def serve_mislabelled(directory, wrong_labels, each=20):
    """Serve patterns with a file of labels that are correct except `wrong_labels`, by task id."""
    names = {task: f"kind {(task - 1) % 3}" for task in range(1, 3 * each + 1)} | wrong_labels
    lines = "".join(f"{task}.png,{name}\n" for task, name in names.items())
    path = directory / "labels.csv"
    path.write_text(f"image,label\n{lines}")
    with serve_patterns(directory, each=each, labels=path) as api:
        wait_until(
            "the labels", lambda: len(api.project.get_snapshot().imported_labels) == len(names)
        )
        yield api


def add_crowd_answers(api, naysayer):
    """Add correct answers by annotator 2, then only no by the annotator `naysayer`.

    Returns the class id of each task from before the second batch.
    """
    pairs = [(image, (image + by) % 3 + 1) for image in range(7, 37) for by in (2, image % 2)]
    api.add_answers(*((q, s, "no" if (q - s) % 3 else "yes") for q, s in pairs), annotator=2)
    class_ids = {image: row["class_id"] for image, row in api.get_labels().items()}
    api.add_answers(*((query + 18, sample, "no") for query, sample in pairs), annotator=naysayer)
    return class_ids

"""A real learner thread, queue and sender, with a fake pool and a list in place of Label Studio."""

from types import SimpleNamespace

import numpy as np

from ml_backend.pool import ImageCounts
from ml_backend.project.learner_thread import LearnerThread
from ml_backend.project.queue import PageQueue, QueueSizePolicy
from ml_backend.project.recording import record_task
from ml_backend.project.sender import Sender
from ml_backend.settings import Options
from tests.e2e.helpers import wait_until
from tests.ml_backend.project.payloads import make_annotation

IMAGE_COUNT = 1000
CLASS_COUNT = 8


class FakePool:
    """Row r is source task r + 1 and the item `#task`. The first `row_count` are embedded."""

    revision = 0
    regions = None
    feature_blocks = None
    is_source_deleted = False

    def __init__(self):
        noise = np.random.default_rng(0).normal(0, 0.2, (IMAGE_COUNT, CLASS_COUNT))
        self.features = np.eye(CLASS_COUNT)[np.arange(IMAGE_COUNT) % CLASS_COUNT] + noise
        self.identity = "features"
        self.row_count = 0
        self.prioritized_tasks = set()
        self.prioritize_tasks = self.prioritized_tasks.update

    @property
    def is_fully_read(self):
        return ImageCounts(IMAGE_COUNT, self.row_count, 0).is_fully_read

    is_final = is_fully_read

    def get_features_and_blocks(self):
        return self.get_features(), self.feature_blocks

    def get_features(self, start=0):
        return self.features[start : self.row_count]

    def get_row_for_task(self, task_id):
        return task_id - 1 if task_id <= self.row_count else None

    def get_row_for_item(self, item):
        return self.get_row_for_task(int(item[1:]))

    def get_task_id(self, row):
        return row + 1

    def get_origin(self, task_id):
        return task_id, None

    def get_item(self, row):
        return f"#{row + 1}"

    def get_items(self, rows):
        return list(map(self.get_item, rows))

    def get_stored_item(self, row):
        return SimpleNamespace(item=self.get_item(row), task_id=row + 1)

    def get_removed_rows(self):
        return []

    def get_display_url(self, row, small=False):
        return f"{row}.jpg"

    def is_display_url_current(self, row, url):
        return True

    def get_thumbnail(self, row):
        return b"jpeg"


class Rig:
    """`sent` has the data of each created task, and task ids count from 1."""

    def __init__(self, store):
        self.store = store
        self.pool = FakePool()
        self.options = Options()
        self.sent = []
        self.studio = SimpleNamespace(import_tasks=self._import_tasks, patch=lambda *_, **__: None)
        self.queue = PageQueue(
            store, self._get_options, lambda: QueueSizePolicy(store.pairs, uses_webhook=True)
        )
        self.queue.mark_synced(np.inf)
        metadata = SimpleNamespace(describe_image=lambda _: "", get_latest_table=lambda **_: None)
        self.sender = Sender(
            self.studio, 1, store, self.pool, self.queue, metadata, self._get_options, lambda: None
        )
        namer = SimpleNamespace(propose_classes=lambda *_: False, get_offered_names=lambda *_: [])
        self.learner = LearnerThread(
            1,
            store,
            self.pool,
            self.queue,
            namer,
            metadata,
            self._get_options,
            lambda: True,
            self.sender.thread.wake_up,
        )
        self.learner.thread.start()
        self.sender.thread.start()

    def close(self):
        for thread in (self.learner.thread, self.sender.thread):
            thread.stop()
            thread.join()

    def embed_rows(self, row_count):
        """Set the pool's row count, and return the learner's after its next round."""
        self.pool.row_count = row_count
        self.learner._submit_call(lambda _: None).result()  # A snapshot would not wait for a refit.
        return len(self.learner.get_snapshot().labels)

    def wait_for_open_tasks(self):
        return wait_until("open tasks", self.store.pairs.list_open_tasks)

    def answer_next_pair(self, verdict=None):
        """Answer the oldest pair, correctly unless `verdict` is given. No thread is woken."""
        task = self.wait_for_open_tasks()[0]
        is_same = (task.page.query - task.page.sample) % CLASS_COUNT == 0
        verdict = verdict or ("yes" if is_same else "no")
        annotation = make_annotation(task.id, verdict, at=2 * task.id)
        payload = {"id": task.id, "annotations": [annotation]}
        record_task(self.store, payload, self.store.pairs.get_revision())

    def _get_options(self):
        return self.options

    def _import_tasks(self, project_id, task_data):
        first_id = len(self.sent) + 1
        self.sent.extend(task_data)
        return list(range(first_id, len(self.sent) + 1))

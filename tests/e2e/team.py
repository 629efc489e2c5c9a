"""A team's projects in a real Label Studio, with a bfal server and a simulated annotator."""

import base64
import io
import os
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import requests
from PIL import Image

from ml_backend.project import Backend, backend, label_reader, pair_setup, pair_sync
from ml_backend.settings import Options, Settings, build_extra_params
from ml_backend.store import Store, data_dir
from ml_backend.studio import callbacks, projects
from ml_backend.web.server import serve_in_thread
from tests.e2e.helpers import BFAL_COMMAND, find_free_port, get_next_task, submit_answer, wait_until

COLOURS = ("red", "green", "blue", "gold")
SOURCE_TEMPLATE = f"""<View><Image name="photo" value="$image"/>
<Choices name="colour" toName="photo">{"".join(f'<Choice value="{c}"/>' for c in COLOURS)}</Choices>
</View>"""


def shorten_poll_intervals(monkeypatch):
    """Shorten the poll intervals, so that tests do not wait for them."""
    monkeypatch.setattr(pair_sync, "FULL_SYNC_INTERVAL_SECONDS", 0.5)
    monkeypatch.setattr(pair_sync, "FULL_SYNC_TIME_FRACTION", 1)
    monkeypatch.setattr(label_reader, "POLL_INTERVAL_SECONDS", 1.0)
    monkeypatch.setattr(label_reader, "MAX_DUTY_CYCLE", 1)
    monkeypatch.setattr(backend, "DISCOVERY_INTERVAL_SECONDS", 0.5)
    monkeypatch.setattr(pair_setup, "MODEL_DELAY_SECONDS", 600)


def make_image_url(colour, number):
    """Return a data URL of a flat image. Each `number` gives a different size, and so item."""
    file = io.BytesIO()
    Image.new("RGB", (16 + number % 64, 16 + number // 64), colour).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Team:
    """A source project of four colours, with precomputed features, so nothing is embedded."""

    def __init__(self, local_studio, directory, images=80, studio_url=None, noise=0.1):
        self.studio = local_studio.client
        self.settings = Settings(
            data_dir=directory / "data",
            studio_url=studio_url or local_studio.url,
            studio_token=local_studio.owner.token,
            port=find_free_port(),
        )
        body = {"title": "Colours", "label_config": SOURCE_TEMPLATE}
        self.source = self.studio.post("/api/projects/", json=body)["id"]
        labels = np.arange(images) % len(COLOURS)
        data = [
            {"image": make_image_url(COLOURS[label], number)} for number, label in enumerate(labels)
        ]
        self.images = self.studio.import_tasks(self.source, data)
        self.truth = {task: COLOURS[label] for task, label in zip(self.images, labels, strict=True)}
        self.features = directory / f"features-{self.source}.npz"
        points = np.eye(8)[labels] + np.random.default_rng(0).normal(0, noise, (images, 8))
        np.savez(self.features, features=points, task_ids=self.images)
        self.pair = self.backend = None

    def make_params(self, **options):
        return build_extra_params(
            self.settings, self.source, Options(features=self.features, **options)
        )

    def connect(self, picker=None, **options):
        params = self.make_params(**options)
        self.pair = projects.ensure_pair_project(self.studio, self.source, params, picker=picker)

    def add_webhook(self, url=None):
        url = url or self.settings.backend_url
        callbacks.ensure_webhook(self.studio, self.pair, url, self.secret)

    @property
    def secret(self):
        return data_dir.load_secrets(self.settings).webhook_secret

    @contextmanager
    def serve_in_process(self, *other_projects):
        """Run bfal in this process, for this pair project and `other_projects` only."""
        only = frozenset([self.pair, *other_projects])
        with (
            Backend(self.settings, discover=True, only=only) as self.backend,
            serve_in_thread(self.backend),
        ):
            yield self.backend

    @contextmanager
    def serve_in_subprocess(self):
        """Run `bfal serve`, and yield its process once it responds."""
        settings = self.settings
        command = [*BFAL_COMMAND, "serve", "--data-dir", settings.data_dir]
        command += ["--port", str(settings.port), "--project", str(self.pair)]
        variables = {
            "LABEL_STUDIO_URL": settings.studio_url,
            "LABEL_STUDIO_API_KEY": settings.studio_token,
        }
        with ExitStack() as stack:
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | variables))
            stack.callback(process.kill)
            wait_until("bfal serve", self._is_up)
            yield process

    def _is_up(self):
        try:
            return requests.get(f"{self.settings.local_url}/health", timeout=60).ok
        except requests.ConnectionError:
            return False

    @property
    def project(self):
        def find_project():
            return next((p for p in self.backend.list_projects() if p.id == self.pair), None)

        return wait_until("the project to be served", find_project)

    def wait_for_task(self):
        return wait_until("a pair", lambda: get_next_task(self.studio, self.pair))

    def get_true_answer(self, task):
        query, sample = (self.truth[task["data"][side]] for side in ("query_task", "sample_task"))
        return "yes" if query == sample else "no"

    def answer_pairs(self, count=1):
        """Answer truthfully, and return the annotations."""
        tasks = (self.wait_for_task() for _ in range(count))
        return [
            submit_answer(self.studio, task["id"], self.get_true_answer(task)) for task in tasks
        ]

    def list_pair_tasks(self):
        params = {"project": self.pair, "fields": "all", "page_size": 1000, "resolve_uri": "false"}
        return self.studio.get("/api/tasks/", params=params)["tasks"]

    def get_studio_answers(self):
        """Return {annotation id: (query, sample, choice)}, without using bfal's parsing."""
        answers = {}
        for task in self.list_pair_tasks():
            for annotation in task["annotations"]:
                choices = [
                    i["value"]["choices"] for i in annotation["result"] if i["from_name"] == "same"
                ]
                choice = choices[0][0] if choices else "unsure"
                if not annotation["was_cancelled"] and choice in ("yes", "no", "unsure"):
                    data = task["data"]
                    answers[annotation["id"]] = (data["query_task"], data["sample_task"], choice)
        return answers

    def read_store(self, read):
        """Return read(store), for a bfal that runs in another process."""
        store = Store(data_dir.get_database_path(self.settings.data_dir, self.pair))
        try:
            return read(store)
        finally:
            store.close()

    def assert_answers_equal(self, count):
        """Assert that Label Studio, bfal's store and the learner have the same `count` answers."""
        expected = self.get_studio_answers()
        assert len(expected) == count
        project = self.project
        wait_until("equal answers", lambda: get_stored_answers(project.store) == expected)
        wait_until("the learner", lambda: len(project.get_snapshot().labels))
        get_task_id = project.pool.get_task_id
        learned = [
            (get_task_id(entry.query), get_task_id(entry.sample), "yes" if entry.same else "no")
            for key, entry in project.call_learner(lambda learner: learner.log).items()
            if key.startswith("annotation") and getattr(entry, "same", None) is not None
        ]
        assert sorted(learned) == sorted(a for a in expected.values() if a[2] != "unsure")
        assert project.get_status().answers == count

    def get_class_of(self, image):
        snapshot = self.project.get_snapshot()
        class_id = snapshot.labels[self.project.pool.get_row_for_task(image)]
        return next((item for item in snapshot.classes if item.id == class_id), None)


def get_stored_answers(store):
    return {a.annotation: (a.query, a.sample, a.verdict) for a in store.pairs.iter_answers()}

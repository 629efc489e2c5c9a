import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from ml_backend.embedding import PIXELS, EmbeddingModel, find_model
from ml_backend.embedding.batch import Batch, FailedImage, ImageRequest, embed_batch
from ml_backend.embedding.workers import (
    PAUSE_SECONDS,
    LocalWorkers,
    WorkerCrashError,
    embed_with_crash_isolation,
    record_answer_time,
)
from ml_backend.errors import BfalError
from ml_backend.images.fetch import ImageFetcher
from tests.e2e.helpers import wait_until
from tests.images import decode_image_number, encode_numbered_image, run_file_server


def make_batch(*urls, model=PIXELS):
    return Batch(
        find_model(model), ImageFetcher("http://studio.test", 1), tuple(map(ImageRequest, urls))
    )


def get_worker_processes(pid=None):
    """Return the worker processes, without loky's two resource trackers."""
    children = psutil.Process(pid).children()
    return {child for child in children if "resource_tracker" not in " ".join(child.cmdline())}


def test_downloads_overlap_and_outcomes_keep_their_order():
    together = threading.Barrier(4, timeout=60)
    with run_file_server() as server:
        for number in range(4):
            server.files[f"/{number}"] = lambda _, n=number: (
                together.wait(),
                encode_numbered_image(n),
            )[1]
        *outcomes, missing = embed_batch(make_batch(*(f"{server.url}/{n}" for n in range(5))))
    assert [decode_image_number(outcome.vector) for outcome in outcomes] == [0, 1, 2, 3]
    assert missing == FailedImage("the server answered with status 404", is_transient=False)


def test_only_the_image_that_crashes_a_worker_is_lost():
    def embed_or_crash(batch):
        if ImageRequest("poison") in batch.requests:
            raise WorkerCrashError
        return [request.url for request in batch.requests]

    first, poison, last = embed_with_crash_isolation(embed_or_crash, make_batch("a", "poison", "b"))
    assert (first, poison.reason, last) == ("a", "the image crashed its decoder", "b")


def test_a_worker_has_low_priority_is_replaced_and_reports_errors(tmp_path):
    before = get_worker_processes()
    with run_file_server() as server, closing(LocalWorkers(cores=1)) as workers:
        server.files["/7"] = encode_numbered_image(7)
        batch = make_batch(*[f"{server.url}/7"] * 2)
        workers.submit_batch(batch).result()
        (worker,) = get_worker_processes() - before
        assert worker.nice() == min(psutil.Process().nice() + 10, 19)
        worker.kill()
        assert decode_image_number(workers.submit_batch(batch).result()[0].vector) == 7
        missing_model_batch = Batch(EmbeddingModel(str(tmp_path), 14, "0"), batch.fetcher, (), 100)
        with pytest.raises(BfalError, match="does not hold"):
            workers.submit_batch(missing_model_batch).result()
    assert get_worker_processes() <= before


def test_with_a_gpu_one_process_holds_the_model_and_the_others_decode(monkeypatch):
    monkeypatch.setattr("ml_backend.embedding.workers._has_gpu_runtime", lambda: True)
    before = get_worker_processes()
    with run_file_server() as server, closing(LocalWorkers(cores=1)) as workers:
        server.files |= {f"/{number}": encode_numbered_image(number) for number in range(3)}
        batch = make_batch(*(f"{server.url}/{number}" for number in range(4)))
        for _ in range(2):
            *outcomes, missing = workers.submit_batch(batch).result()
            assert [decode_image_number(outcome.vector) for outcome in outcomes] == [0, 1, 2]
            assert isinstance(missing, FailedImage)
            _, holder = sorted(get_worker_processes() - before, key=lambda child: child.pid)
            holder.kill()
    assert get_worker_processes() <= before


PARENT = """
import sys
from ml_backend.embedding.workers import LocalWorkers
from tests.ml_backend.embedding.test_workers import make_batch
LocalWorkers(cores=1).submit_batch(make_batch(sys.argv[1])).result()
"""


def test_a_busy_worker_ends_when_its_parent_is_killed(pytestconfig):
    release = threading.Event()
    with run_file_server() as server:
        server.files["/slow"] = lambda _: release.wait() and None
        command = [sys.executable, "-c", PARENT, f"{server.url}/slow"]
        with subprocess.Popen(command, cwd=pytestconfig.rootpath) as parent:
            wait_until("the download", lambda: server.seen)
            (worker,) = get_worker_processes(parent.pid)
            children = psutil.Process(parent.pid).children()
            os.kill(parent.pid, signal.SIGKILL)

        def has_exited(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until("the children to end", lambda: all(map(has_exited, [worker, *children])))
        release.set()


def test_closing_ends_a_busy_worker():
    release = threading.Event()
    with run_file_server() as server:
        server.files["/slow"] = lambda _: release.wait() and None
        workers = LocalWorkers(cores=1)
        future = workers.submit_batch(make_batch(f"{server.url}/slow"))
        wait_until("the download", lambda: server.seen)
        workers.close()
        release.set()
    with pytest.raises(BfalError, match="stopped"):
        future.result()


@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="needs Linux's autogroups")
def test_a_worker_has_low_priority_only_while_answers_arrive(monkeypatch):
    monkeypatch.setattr("ml_backend.embedding.workers._answered_at", -math.inf)
    before = get_worker_processes()
    with closing(LocalWorkers(cores=1)) as workers:

        def read_autogroup():
            workers.submit_batch(make_batch()).result()
            (worker,) = get_worker_processes() - before
            return Path(f"/proc/{worker.pid}/autogroup").read_text()

        own = Path("/proc/self/autogroup").read_text()
        assert read_autogroup() == own
        record_answer_time()
        wait_until("the low priority", lambda: read_autogroup().endswith("nice 10\n"))
        monkeypatch.setattr("ml_backend.embedding.workers.LOW_PRIORITY_SECONDS", 0)
        wait_until("the normal priority", lambda: read_autogroup().endswith("nice 0\n"))
        assert Path("/proc/self/autogroup").read_text() == own


def test_an_answer_pauses_a_worker(monkeypatch):
    monkeypatch.setattr("ml_backend.embedding.workers._paused_at", -math.inf)
    monkeypatch.setattr("ml_backend.embedding.workers.MAX_CORES_FOR_PAUSE", math.inf)
    with closing(LocalWorkers(cores=1)) as workers:
        workers.submit_batch(make_batch()).result()
        started = time.monotonic()
        record_answer_time()
        assert workers.submit_batch(make_batch()).result() == []
        assert time.monotonic() - started >= PAUSE_SECONDS


def test_a_containers_cpu_quota_limits_the_processes(monkeypatch):
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda _: 1)
    with closing(LocalWorkers()) as workers:
        assert workers.capacity == 2


def test_a_worker_does_not_import_the_learner():
    script = "import sys, ml_backend.embedding.workers; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)

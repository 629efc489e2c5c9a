"""`bfal embed` on a real Dask scheduler with two worker processes."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

from ml_backend.pool import Pool
from tests.e2e.helpers import BFAL_COMMAND, find_free_port, wait_until
from tests.e2e.up_process import is_listening
from tests.images import decode_image_number, encode_numbered_image, run_file_server

IMAGE_COUNT = 256
DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def run_process(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class DownloadLimiter:
    """Serves some images, then blocks, so that a process can be killed during a batch."""

    def __init__(self):
        self.allowed_count = 0
        self.blocked_count = 0
        self._changed = threading.Condition()

    def allow_downloads(self, count):
        with self._changed:
            self.allowed_count = count
            self._changed.notify_all()

    def send_reply(self, handler):
        with self._changed:
            self.blocked_count += 1
            self._changed.wait_for(lambda: self.allowed_count > 0, timeout=300)
            self.blocked_count -= 1
            self.allowed_count -= 1
        return encode_numbered_image(int(handler.path[1:]))


def test_embedding_resumes_and_survives_the_loss_of_a_worker(local_studio, studio, tmp_path):
    template = '<View><Image name="image" value="$image"/></View>'
    source = studio.post("/api/projects/", json={"title": "Many", "label_config": template})["id"]
    pool = Pool(tmp_path / "pools" / str(source), studio, source, model="pixels")
    port = find_free_port()
    limiter = DownloadLimiter()
    scheduler = f"tcp://127.0.0.1:{port}"
    command = [*BFAL_COMMAND, "embed", "--source-project", str(source), "--scheduler", scheduler]
    command += ["--data-dir", str(tmp_path), "--model", "pixels"]
    login = {"LABEL_STUDIO_URL": studio.url, "LABEL_STUDIO_API_KEY": local_studio.owner.token}
    options = {"env": os.environ | login, "stdout": subprocess.PIPE, "text": True}
    worker = [*DASK, "worker", scheduler, *LOOPBACK, "--no-nanny", "--nthreads", "1"]

    with run_file_server() as web, ExitStack() as stack:
        web.files = {f"/{number}": limiter.send_reply for number in range(IMAGE_COUNT)}
        ids = studio.import_tasks(source, [{"image": web.url + path} for path in web.files])
        stack.enter_context(run_process(*DASK, "scheduler", *LOOPBACK, "--port", str(port)))
        workers = [stack.enter_context(run_process(*worker, cwd=tmp_path)) for _ in range(2)]
        wait_until("the scheduler", lambda: is_listening(port))

        limiter.allow_downloads(100)
        with run_process(*command, **options) as first:
            wait_until("the first batches", lambda: pool.row_count >= 32)
            first.send_signal(signal.SIGKILL)
        embedded_paths = {f"/{ids.index(task_id)}" for task_id in pool.get_task_ids()}
        web.seen.clear()

        with run_process(*command, **options) as second:
            # A worker downloads 8 at once, so more than that means that both are in a batch.
            wait_until("both workers to be busy", lambda: limiter.blocked_count > 8)
            limiter.allow_downloads(48)
            wait_until(
                "the second run's batches",
                lambda: not limiter.allowed_count and limiter.blocked_count > 8,
            )
            workers[0].kill()
            limiter.allow_downloads(10 * IMAGE_COUNT)
            assert f"{IMAGE_COUNT} of {IMAGE_COUNT} images" in second.communicate(timeout=300)[0]
            assert second.returncode == 0

    assert [
        ids[decode_image_number(vector)] for vector in pool.get_features()
    ] == pool.get_task_ids().tolist()
    assert sorted(pool.get_task_ids()) == ids
    assert not embedded_paths & {path for path, _ in web.seen}

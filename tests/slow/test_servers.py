"""The main job, from the command line and a browser, on the servers that teams have."""

import csv
import io
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

import boto3
import pytest

from ml_backend.studio import projects
from ml_backend.studio.client import StudioClient
from tests.e2e.helpers import (
    BFAL_COMMAND,
    find_free_port,
    get_next_task,
    log_in,
    make_choice_result,
    submit_answer,
    wait_until,
)
from tests.e2e.proxy import Proxy
from tests.offline import make_pattern_image
from tests.slow import servers

CLASS_NAMES = ("ant", "bee", "cow")
TEMPLATE = f"""<View><Choices name="kind" toName="photo" showInline="true">
{"".join(f'<Choice value="{kind}" alias="k{n}"/>' for n, kind in enumerate(CLASS_NAMES))}</Choices>
<Image name="photo" value="$image"/></View>"""
S3_CREDENTIALS = {
    "aws_access_key_id": "made-up",
    "aws_secret_access_key": "made-up",
    "region_name": "us-east-1",
}
# The mock S3 is on loopback, and so is bfal.
PRIVATE_ADDRESSES = {"SSRF_PROTECTION_ENABLED": "false", "ML_BLOCK_LOCAL_IP": "false"}


class Job:
    """A source project of 36 images in a bucket, the first of each class labelled."""

    def __init__(self, studio, token, s3_url, directory):
        self.studio = studio
        self.directory = directory
        self.s3 = boto3.client("s3", endpoint_url=s3_url, **S3_CREDENTIALS)
        self.s3.create_bucket(Bucket="photos")
        for number in range(36):
            file = io.BytesIO()
            make_pattern_image(number % 3, number).resize((256, 256), 0).save(file, "PNG")
            key = f"{number:02} {CLASS_NAMES[number % 3]}.png"
            self.s3.put_object(
                Bucket="photos", Key=key, Body=file.getvalue(), ContentType="image/png"
            )
        self.source = studio.create_project(title="Animals", label_config=TEMPLATE)
        storage = {
            "bucket": "photos",
            "s3_endpoint": s3_url,
            "use_blob_urls": True,
            **S3_CREDENTIALS,
        }
        storage = studio.post("/api/storages/s3/", json=storage | {"project": self.source})
        studio.post(f"/api/storages/s3/{storage['id']}/sync")
        tasks = studio.iter_tasks(self.source)
        self.keys = {task["id"]: task["data"]["image"].split("/")[-1] for task in tasks}
        for number, task in enumerate(list(self.keys)[:3]):
            result = make_choice_result(f"k{number}", "kind", "photo")
            studio.post(f"/api/tasks/{task}/annotations/", json={"result": result})
        self.environment = os.environ | {
            "LABEL_STUDIO_URL": studio.url,
            "LABEL_STUDIO_API_KEY": token,
            "BFAL_DATA_DIR": str(directory / "bfal"),
            "BFAL_PORT": str(find_free_port()),
            "BFAL_MODEL": "pixels",
        }

    def run_bfal(self, *arguments):
        command = [*BFAL_COMMAND, *map(str, arguments)]
        run = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    @contextmanager
    def run_server(self):
        with subprocess.Popen([*BFAL_COMMAND, "serve"], env=self.environment) as process:
            try:
                wait_until("bfal serve", (self.directory / "bfal" / "connection.json").exists)
                yield
            finally:
                process.terminate()

    def get_status(self):
        return json.loads(self.run_bfal("status", "--json"))

    def get_true_class(self, task):
        return self.keys[task][3:-4]

    def answer_pair(self, studio, task):
        query, sample = (
            self.get_true_class(task["data"][side]) for side in ("query_task", "sample_task")
        )
        return submit_answer(studio, task["id"], "yes" if query == sample else "no")


def label_all_tasks(page, url, project):
    page.goto(projects.make_project_url(url, project))
    page.get_by_text("Label All Tasks").click()
    page.wait_for_timeout(9000)


def run_main_job(server, url, token, directory, page):
    studio = StudioClient(url, token)
    with (
        servers.run_s3(directory) as s3_url,
        (job := Job(studio, token, s3_url, directory)).run_server(),
    ):
        job.run_bfal("connect", "--source-project", job.source)
        pair = projects.find_pair_project(studio, job.source)
        wait_until("pairs", lambda: studio.count_tasks(pair) >= 2)
        assert "failed" not in job.run_bfal("doctor")

        log_in(page, f"{url}/", server.owner.email, server.owner.password)
        label_all_tasks(page, url, pair)
        page.wait_for_function(
            "[...document.querySelectorAll('.bfal img')].filter(i => i.naturalWidth).length > 1"
        )
        page.wait_for_timeout(1500)
        assert page.locator(".bfal-answers").is_visible()
        page.keyboard.press("u")
        page.keyboard.press("Control+Enter")
        wait_until("the answer from the browser", lambda: job.get_status()["answers"] == 1)
        page.goto("about:blank")

        colleague = servers.sign_up(url)
        owner_task, colleague_task = (
            wait_until("a pair", lambda s=s: get_next_task(s, pair, {}))
            for s in (studio, colleague)
        )
        assert owner_task["id"] != colleague_task["id"]
        job.answer_pair(colleague, colleague_task)
        job.answer_pair(studio, owner_task)

        # One object is deleted without its task, and another with it.
        *_, orphan, deleted = job.keys
        for task in (orphan, deleted):
            job.s3.delete_object(Bucket="photos", Key=job.keys[task])
        studio.delete_tasks(job.source, [deleted])
        annotations = [
            job.answer_pair(studio, wait_until("a pair", lambda: get_next_task(studio, pair, {})))
            for _ in range(10)
        ]
        studio.delete(f"/api/annotations/{annotations[0]['id']}/")
        wait_until("the deleted task", lambda: job.get_status()["images"] == 35)
        annotation_count = sum(
            task["total_annotations"]
            for task in studio.iter_tasks(pair, include=["total_annotations"])
        )
        wait_until(
            f"{annotation_count} answers", lambda: job.get_status()["answers"] == annotation_count
        )
        assert annotation_count >= 12

        rows = csv.DictReader(io.StringIO(job.run_bfal("export").lstrip("\ufeff")))
        labels = {int(row["task_id"]): row["class_name"] for row in rows}
        assert labels.keys() == job.keys.keys() - {deleted}
        assert all(labels[task] == job.get_true_class(task) for task in labels.keys() - {orphan})

        for _ in range(2):
            job.run_bfal("export", "--to-label-studio")
        for task in studio.iter_tasks(job.source, include=["predictions", "result"]):
            if task["id"] != orphan:
                [prediction] = task["predictions"]
                alias = f"k{CLASS_NAMES.index(job.get_true_class(task['id']))}"
                assert prediction["result"][0]["value"] == {"choices": [alias]}
        label_all_tasks(page, url, job.source)
        page.locator("label:has(input:checked)", has_text="ant").wait_for()


@pytest.mark.parametrize("version", ["1.13.1", "1.17.0", "1.23.2"])
def test_on_sqlite(version, tmp_path, page):
    with servers.run_stock_studio(version, tmp_path / "studio", **PRIVATE_ADDRESSES) as server:
        run_main_job(server, server.url, server.owner.token, tmp_path, page)


def test_on_postgresql_behind_a_proxy_with_a_sub_path(tmp_path, page):
    port = find_free_port()
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(f"http://127.0.0.1:{port}", "/tools/studio", timeout=90))
        variables = stack.enter_context(servers.run_postgres()) | PRIVATE_ADDRESSES
        variables["LABEL_STUDIO_HOST"] = proxy.url
        server = stack.enter_context(
            servers.run_stock_studio("1.23.2", tmp_path / "studio", port, **variables)
        )
        run_main_job(server, proxy.url, server.owner.token, tmp_path, page)
        assert proxy.longest < 30


def test_imports_in_the_background(tmp_path):
    with (
        servers.run_stock_studio("1.23.2", tmp_path, EDITION="Enterprise") as server,
        Proxy(server.url) as proxy,
    ):
        studio = StudioClient(proxy.url, server.owner.token)
        project = studio.create_project(title="Animals", label_config=TEMPLATE)
        ids = studio.import_tasks(project, [{"image": name} for name in "abc"])
        assert "/imports/" in proxy.seen[-1][1]
        listed = {task["id"]: task["data"]["image"] for task in studio.iter_tasks(project)}
        assert [listed[task] for task in ids] == list("abc")

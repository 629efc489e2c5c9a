"""A backup of `bfal up` restores its project in another location, with only the images at hand."""

import csv
import json
import re
import shutil
import zipfile
from pathlib import Path

import requests

from tests.commands import run_bfal
from tests.e2e.helpers import get_next_task, submit_answer, wait_until
from tests.e2e.up_process import UpProcess
from tests.offline import make_pattern_image

FLAGS = ("--model", "pixels")


def answer_pairs(up, count):
    expected = up.call_api("status").json()["answers"] + count
    for _ in range(count):
        task = wait_until("a pair", lambda: get_next_task(up.studio, up.pair))
        is_same = (task["data"]["query_task"] - task["data"]["sample_task"]) % 4 == 0
        submit_answer(up.studio, task["id"], "yes" if is_same else "no")
    wait_until("the answers", lambda: up.call_api("status").json()["answers"] == expected)


def test_a_backup_and_the_images_restore_a_project(tmp_path):
    old = tmp_path / "old"
    new = tmp_path / "new"
    backup = tmp_path / "backup.zip"
    (old / "photos").mkdir(parents=True)
    for number in range(1, 41):
        make_pattern_image(number % 4, number).save(old / "photos" / f"{number:02} ä.png")
    (old / "labels.csv").write_text("image,label\n01 ä.png,listed\n")
    with UpProcess(old / "data", old / "photos", *FLAGS, "--labels", old / "labels.csv") as up:
        answer_pairs(up, 8)
        up.call_api("junk", "POST", images=[40])
        expected = [up.call_api(route).content for route in ("answers", "edits")]
        names = {each["id"]: each["name"] for each in up.call_api("classes").json() if each["name"]}
        run_bfal("backup", backup, "--data-dir", up.data_dir)
    with zipfile.ZipFile(backup) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    secrets = re.findall(r'": "(.+)"', (up.data_dir / "secrets.json").read_text())
    secrets += [up.connection["studio_token"], up.connection["studio_password"]]
    assert len(secrets) == 4 and not any(secret.encode() in content for secret in secrets)

    shutil.copytree(old / "photos", new / "images", copy_function=shutil.copyfile)
    shutil.rmtree(old)
    assert (
        "bfal up FOLDER --model pixels"
        in run_bfal("restore", backup, "--data-dir", new / "data").stdout
    )
    with UpProcess(new / "data", new / "images", *FLAGS) as up:
        wait_until("the features", lambda: up.call_api("status").json()["embedded"] == 40)
        assert [up.call_api(route).content for route in ("answers", "edits")] == expected
        classes = up.call_api("classes").json()
        assert {each["id"]: each["name"] for each in classes if each["name"]} == names
        task = get_next_task(up.studio, up.pair)
        headers = {"Authorization": f"Token {up.connection['studio_token']}"}
        assert requests.get(up.studio.url + task["data"]["query"], headers=headers).ok
        answer_pairs(up, 2)
        status = up.call_api("status").json()
        assert (status["by_webhook"], status["problems"]) == (True, [])

        # A second restore finds the same Label Studio, and so keeps its later answers.
        run_bfal("restore", backup, "--data-dir", up.data_dir)
        wait_until("the later answers", lambda: up.call_api("status").json()["answers"] == 10)


def test_a_backup_of_format_2_moves_into_a_new_label_studio(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "ml_backend/store/format2/project.zip", tmp_path
    )
    report = json.loads((tmp_path / "report.json").read_text())
    images = tmp_path / "files" / "photos"
    make_pattern_image(0, 0).save(images / "000 shifts all task ids.png")
    (tmp_path / "new").mkdir()
    shutil.copytree(tmp_path / "data" / "files", tmp_path / "new" / "files")

    def read_decided_labels(rows):
        return {row["image"]: row["class_id"] for row in rows if row["source"] == "confirmed"}

    def has_restored_labels():
        labels = read_decided_labels(csv.DictReader(up.call_api("export").text.splitlines()))
        return read_decided_labels(report["export"]).items() <= labels.items()

    with UpProcess(tmp_path / "new", images, *FLAGS) as up:
        run_bfal("restore", tmp_path / "backup.zip", "--data-dir", up.data_dir)
        wait_until("the restored labels", has_restored_labels)
        assert len(up.call_api("edits").json()) == len(report["edits"])
    with up:
        status = up.call_api("status").json()
        assert (status["answers"], status["pages"]) == (report["status"]["answers"], "mixed")
        task = wait_until("a page", lambda: get_next_task(up.studio, up.pair))
        submit_answer(up.studio, task["id"], "no")
        wait_until(
            "the answer", lambda: up.call_api("status").json()["answers"] > status["answers"]
        )
        assert up.call_api("status").json()["problems"] == []

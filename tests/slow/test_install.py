"""Install bfal with plain pip outside the checkout, and run it with empty caches."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.e2e.helpers import get_shown_task_id, log_in, wait_for_pair, wait_until
from tests.e2e.up_process import UpProcess

ROOT = Path(__file__).parents[2]
PHOTOS_PER_CLASS = 15
ANSWER_COUNT = 10


def install_bfal(source, directory):
    """Install bfal into a new virtual environment in `directory`, and return its `bin`."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip_wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT]
        subprocess.run(pip_wheel, cwd=directory, check=True)
        [requirement] = directory.glob("bfal-*.whl")
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    pip = directory / "venv/bin/pip"
    subprocess.run([pip, "install", "--quiet", "--no-compile", requirement], check=True)
    subprocess.run([pip, "check"], check=True)
    return pip.parent


def write_photos(directory):
    """Write random crops of scikit-learn's two sample photos, and return {file name: class}."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    classes = {}
    for class_name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        for top, left in rng.integers(0, 120, (PHOTOS_PER_CLASS, 2)):
            name = f"{len(classes):02}.jpg"
            Image.fromarray(photo[top : top + 300, left : left + 400]).save(directory / name)
            classes[name] = class_name
    return classes


@pytest.mark.parametrize(
    ("source", "model"), [("wheel", "default"), ("git", "facebook/dinov2-small")]
)
def test_installed_bfal_labels_photos_and_exports_them(source, model, page, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    bin_directory = install_bfal(source, tmp_path)
    bfal = bin_directory / "bfal"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", os.defpath)
    classes = write_photos(tmp_path / "photos")

    with UpProcess(tmp_path / "data", tmp_path / "photos", "--model", model, program=[bfal]) as up:
        assert "Installing Label Studio" in up.log.read_text()
        tasks = up.studio.iter_tasks(up.connection["source_project"])
        truth = {task["id"]: classes[Path(task["data"]["image"]).name] for task in tasks}
        login = [up.connection["studio_email"], up.connection["studio_password"]]
        log_in(page, f"{up.studio.url}/projects/{up.pair}/data?labeling=1", *login)
        for _ in range(ANSWER_COUNT):
            wait_for_pair(page)
            data = up.studio.get(f"/api/tasks/{get_shown_task_id(page)}/")["data"]
            is_same = truth[data["query_task"]] == truth[data["sample_task"]]
            page.keyboard.press("y" if is_same else "n")
        wait_until("the answers", lambda: up.call_api("status").json()["answers"] == ANSWER_COUNT)
        wait_until("the features", lambda: not up.call_api("status").json()["embedding"], 900)
        for item in up.call_api("classes").json():
            image, *_ = up.call_api(f"classes/{item['id']}/images").json()
            up.call_api(f"classes/{item['id']}", "PATCH", name=truth[image["task_id"]])

    export = [bfal, "export", "--data-dir", up.data_dir]
    table = subprocess.check_output(export, encoding="utf-8-sig")
    rows = csv.DictReader(io.StringIO(table))
    assert {int(row["task_id"]): row["class_name"] for row in rows} == truth

    subprocess.run([*export, "--format", "model", "--output", "model"], check=True)
    subprocess.run([bfal, "predict", "model", "photos", "--output", "predicted.csv"], check=True)
    with Path("predicted.csv").open(encoding="utf-8-sig") as file:
        assert [row["class_name"] for row in csv.DictReader(file)] == list(classes.values())
    # Label Studio is installed in the cache, and not beside bfal.
    assert not list(tmp_path.glob("venv/lib/*/site-packages/label_studio"))

"""The shell examples of the pages on review, exports and the API, run unchanged."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.offline import make_pattern_image, serve_patterns

DOCS = Path(__file__).parents[3] / "docs"


def run_examples(name, directory):
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)
    # tests/e2e/test_export.py has the example that needs a Label Studio, and
    # tests/slow/test_loaders.py the one that needs regions and Ultralytics.
    script = "".join(block for block in blocks if not re.search("--to-label-studio|yolo", block))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "BFAL_DATA_DIR": str(directory / "data")}
    environment["PYTHONPATH"] = str(DOCS.parent)
    run = subprocess.run(
        ["bash", "-euc", script], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_review(tmp_path):
    with serve_patterns(tmp_path):
        assert "Advice" in run_examples("review.md", tmp_path)


def test_exporting(tmp_path):
    with serve_patterns(tmp_path):
        run_examples("exporting.md", tmp_path)
    assert len(list(tmp_path.glob("dataset/*/*.png"))) == 6
    assert len(json.loads((tmp_path / "tasks.json").read_text())) == 36
    assert "kind 0/1.png" in (tmp_path / "labels.csv").read_text("utf-8-sig")
    assert len((tmp_path / "answers.csv").read_bytes().splitlines()) == 6


@pytest.mark.skipif(not shutil.which("curl"), reason="the examples use curl")
def test_api(tmp_path):
    make_pattern_image(0, seed=99).save(tmp_path / "new.png")
    with serve_patterns(tmp_path) as api:
        assert '"class_name":"Granny Smith"' in run_examples("api.md", tmp_path)
        assert api.get_labels()[2]["class_name"] == "Granny Smith"
    assert (tmp_path / "confident.jsonl").exists()

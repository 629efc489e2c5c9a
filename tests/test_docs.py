"""The manual's links are valid, and its examples of input files parse as it describes."""

import re
from pathlib import Path

import pytest

from ml_backend.images.urls import build_local_url
from ml_backend.pool.labels import read_labels
from ml_backend.pool.own_features import read_own_features

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def read_example(page, language, after=""):
    text = (ROOT / "docs" / page).read_text()
    text = text[text.index(after) :]
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return not target.exists() or (anchor and anchor not in list_anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page))
    assert list(filter(is_broken, links)) == []


def test_the_example_of_own_features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_example("models.md", "python", after="## Your own features"), {})
    features, names, _ = read_own_features(tmp_path / "by_name.npz")
    assert (features.shape, names[0]) == ((3, 512), "cats/1.jpg")
    assert read_own_features(tmp_path / "by_task.npz")[1] == [17, 18, 19]


def test_the_example_of_a_file_of_labels(tmp_path):
    (file := tmp_path / "labels.csv").write_text(read_example("imported-labels.md", "csv"))
    images = [
        (1, build_local_url("photos/cats/1.jpg"), 0),
        (2, build_local_url("photos/dogs/1.jpg"), 1),
    ]
    assert read_labels(file, images) == {1: "Siamese", 2: "Golden retriever"}

"""The report: its contents, and what it must neither hold nor change."""

import re
from dataclasses import replace
from html import unescape

import pytest

from ml_backend.errors import BfalError
from ml_backend.formatting import format_interval
from ml_backend.review.class_quality import Confusion, get_class_qualities
from ml_backend.store.store import SPLITS
from ml_backend.web.report import document
from tests.commands import run_bfal, write_up_connection
from tests.offline import serve_patterns

MARKUP = '</text></svg><script>alert("x")</script>'


@pytest.fixture
def api(tmp_path):
    with serve_patterns(tmp_path) as api:
        yield api


def get_report(api, query=""):
    reply = api.get(f"export/report?{query}")
    assert reply.ok, reply.text
    return reply.text


def get_text(report):
    return " ".join(unescape(re.sub(r"<.*?>", " ", report.partition("<body>")[2])).split())


def get_stored_ranks(api):
    return api.project.store.get_metadata(SPLITS)


def test_report_is_self_contained_and_stores_no_split(api, tmp_path):
    api.request_json("PATCH", "classes/1", name=MARKUP)
    api.request_json("POST", "junk", images=[36])
    output = tmp_path / "report.html"
    run_bfal("export", "--data-dir", tmp_path / "data", "--output", output)
    report = output.read_text()
    text = get_text(report)
    assert "6 confirmed by a person 29 inferred by the model 1 without a class (1 junk)" in text
    assert "5 times: 3 yes, 2 no and 0 not sure" in text
    assert "100% (7 of 7) of the held-out images" in text
    assert MARKUP in text
    assert len(re.findall(r"M\d+ \d+h0", report)) == 35
    assert report.count('src="data:image/jpeg') == report.count("src=") == 3 * 8
    for forbidden in ("<script", "href", "://", "url(", api.token, str(tmp_path), "photos/"):
        assert forbidden not in report
    assert get_stored_ranks(api) is None


@pytest.mark.parametrize("query", ["split=50/25/25", "split=50/25/25&split_by=subdirectory"])
def test_score_uses_the_stored_split_and_leaves_it_unchanged(api, query):
    junk = api.request_json("POST", "junk", images=[34, 35, 36])
    api.get_table(f"export?{query}")
    api.request_json("POST", f"edits/{junk['id']}/undo")  # These images have no stored rank.
    stored = get_stored_ranks(api)
    text = get_text(get_report(api))
    assert get_stored_ranks(api) == stored
    held_out_count = sum(row["split"] != "train" for row in api.get_table(f"export?{query}"))
    assert f"trained on {36 - held_out_count} images" in text
    assert f"of {held_out_count}) of the held-out images" in text
    # Each class is one subdirectory, so a split by those holds out only unseen classes.
    assert ("The model says instead" in text) == ("split_by" in query)


def test_filter_restricts_counts_classes_and_the_map(api):
    directory = api.get_labels()[2]["subdirectory"]
    report = get_report(api, f"where=subdirectory={directory}")
    assert "Images 12 12 with a class Classes 1 " in get_text(report)
    assert len(re.findall(r"M\d+ \d+h0", report)) == 12
    assert api.get("export/report?where=subdirectory=").status_code == 409


def test_report_is_bounded_and_names_what_it_omits(api, monkeypatch):
    monkeypatch.setattr(document, "MAX_CLASSES", 2)
    monkeypatch.setattr(document, "MAX_THUMBNAILS", 5)
    get_thumbnail = api.project.pool.get_thumbnail
    labels = api.project.get_snapshot().labels

    def fail_for_first_class(row):
        # Deleting the files would race with the watcher, which takes them out of the pool.
        if labels[row] == 1:
            raise FileNotFoundError(row)
        return get_thumbnail(row)

    monkeypatch.setattr(api.project.pool, "get_thumbnail", fail_for_first_class)
    report = get_report(api)
    assert report.count("<img") == 2
    assert "2 examples could not be read" in report
    assert "Not listed: 1 smaller class, with 12 images" in report


def test_report_shows_the_audit_parents_precision_and_confusions(api, monkeypatch):
    api.request_json("POST", "parents", classes=[1, 2], name=MARKUP)
    api.request_json("POST", "audit", size=5)
    while draws := api.project.store.audits.get_unasked_draws():
        pairs = [(api.get_task_id(draw.image), api.get_task_id(draw.sample)) for draw in draws]
        api.add_answers(*((q, s, "no" if (q - s) % 3 else "yes") for q, s in pairs))
    qualities = dict(get_class_qualities(api.project, api.project.get_snapshot()))
    qualities[1] = replace(qualities[1], confusions=[Confusion(3, 4)])
    monkeypatch.setattr(document, "get_class_qualities", lambda *_: qualities)
    audit = api.request_json("GET", "audit")
    text = get_text(get_report(api))
    assert f"Audited accuracy {format_interval(audit['low'], audit['high'])}" in text
    assert "5 right, 0 wrong and 0 not sure" in text
    assert f"class 1 in {MARKUP} Confused with: class 3 (4)" in text
    assert format_interval(*qualities[1].precision[1:]) in text
    assert "User 1" not in text


def test_stopped_project_gives_a_report_and_a_split_is_refused(tmp_path):
    with serve_patterns(tmp_path):
        write_up_connection(tmp_path)
    command = ("export", "--data-dir", tmp_path / "data", "--format", "report")
    assert run_bfal(*command).stdout.count("<img") == 3 * 8
    with pytest.raises(BfalError, match="takes only --where"):
        run_bfal(*command, "--split", "80/20")

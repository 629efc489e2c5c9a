"""Under a real `bfal up`, confirmed labels stay with their photos."""

import csv
import io
import signal

from PIL import Image

from ml_backend.images.urls import parse_local_path
from tests.e2e.helpers import get_shown_task_id, log_in, wait_for_pair, wait_until
from tests.e2e.up_process import UpProcess
from tests.offline import make_pattern_image

CLASS_COUNT = 5


def write_photos(directory):
    directory.mkdir()
    for number in range(1, 31):
        image = make_pattern_image(number % CLASS_COUNT, number).resize(
            (64, 64), Image.Resampling.NEAREST
        )
        image.save(directory / f"photo-{number:02}.png")


def renumber_photos(directory):
    (directory / "photo-03.png").unlink()
    for number in range(4, 31):
        (directory / f"photo-{number:02}.png").rename(directory / f"photo-{number - 1:02}.png")


def get_confirmed_labels(up, directory):
    """Return {file content: class}, or None until the export matches the directory."""
    rows = list(csv.DictReader(io.StringIO(up.call_api("export").content.decode("utf-8-sig"))))
    files = [directory / parse_local_path(row["image"]).removeprefix("photos/") for row in rows]
    if sorted(files) != sorted(directory.iterdir()) or not all(row["class_id"] for row in rows):
        return None
    entry = zip(files, rows, strict=True)
    return {
        f.read_bytes(): (r["class_id"], r["class_name"])
        for f, r in entry
        if r["source"] == "confirmed"
    }


def answer_pairs(up, page, true_classes, count):
    """Answer `count` pairs by the content that their URLs serve."""
    before = up.call_api("status").json()["answers"]
    for _ in range(count):
        wait_for_pair(page)
        data = up.studio.get(f"/api/tasks/{get_shown_task_id(page)}/")["data"]
        shown = (
            page.request.get(up.studio.url + data[side]).body() for side in ("query", "sample")
        )
        page.keyboard.press("y" if len({true_classes[photo] for photo in shown}) == 1 else "n")
    wait_until("the answers", lambda: up.call_api("status").json()["answers"] == before + count)


def test_renumbering_renaming_and_importing_again(page, tmp_path):
    write_photos(directory := tmp_path / "photos")
    true_classes = {
        file.read_bytes(): int(file.stem[-2:]) % CLASS_COUNT for file in directory.iterdir()
    }
    with UpProcess(tmp_path / "data", directory, "--model", "pixels") as up:
        labeling = f"{up.studio.url}/projects/{up.pair}/data?labeling=1"
        log_in(page, labeling, up.connection["studio_email"], up.connection["studio_password"])
        answer_pairs(up, page, true_classes, 10)
        page.goto("about:blank")
        for entry in up.call_api("classes").json():
            up.call_api(f"classes/{entry['id']}", "PATCH", name=f"Kind {entry['id']}")
        before = get_confirmed_labels(up, directory)
        assert len(before) > CLASS_COUNT

        up.stop(signal.SIGTERM)
        before.pop((directory / "photo-03.png").read_bytes(), None)
        renumber_photos(directory)
        up.start()
        assert wait_until("the export", lambda: get_confirmed_labels(up, directory)) == before

        tasks = list(up.studio.iter_tasks(1))
        up.studio.delete_tasks(1, [task["id"] for task in tasks])
        wait_until("the deletion", lambda: up.call_api("status").json()["images"] == 0)
        up.studio.import_tasks(1, [task["data"] for task in reversed(tasks)])
        assert wait_until("the export", lambda: get_confirmed_labels(up, directory)) == before

        for old, new in (("01", "renamed"), ("02", "01"), ("03", "02")):
            (directory / f"photo-{old}.png").rename(directory / f"photo-{new}.png")
        wait_until("the same labels", lambda: get_confirmed_labels(up, directory) == before)

        page.goto(labeling)
        answer_pairs(up, page, true_classes, 3)
        after = get_confirmed_labels(up, directory)
        assert before.items() <= after.items()
        assert len({(true_classes[photo], entry) for photo, entry in after.items()}) == len(
            {*after.values()}
        )
        assert up.call_api("status").json()["problems"] == []


def test_start_after_renumbered_copies_reports_changes_by_content(tmp_path):
    write_photos(directory := tmp_path / "photos")
    with UpProcess(tmp_path / "data", directory, "--model", "pixels") as up:
        wait_until("the features", lambda: up.call_api("status").json()["embedded"] == 30)
        up.stop(signal.SIGTERM)
        kept = [file.read_bytes() for file in sorted(directory.iterdir())][3:]
        for file in directory.iterdir():
            file.unlink()
        for number, photo in enumerate(kept, 1):
            (directory / f"photo-{number:02}.png").write_bytes(photo)
        for number in (200, 201):
            make_pattern_image(0, number).save(directory / f"photo-{number}.png")
        (labels := tmp_path / "labels.csv").write_text("image,label\nphoto-201.png,chair\n")
        up.command += ["--labels", labels]
        up.start()
        wait_until("the label", lambda: b"chair" in up.call_api("export").content)
        wait_until("the changes", lambda: "Images since the last start" in up.log.read_text())
        assert "2 new, 27 moved, 3 gone" in up.log.read_text()
        assert "WARNING" not in up.log.read_text()

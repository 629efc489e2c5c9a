"""`bfal up --regions` on shelves of real photos, with a simulated annotator in a browser.

BFAL_PHOTOS names a zip file with a directory for each class. A class of fewer than twenty photos
is padded with mirror images.
"""

import csv
import io
import json
import os
import signal
import subprocess
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from tests.e2e.helpers import BFAL_COMMAND, get_shown_task_id, log_in, wait_for_pair, wait_until
from tests.e2e.up_process import UpProcess
from tests.regions import get_editor_labels, iter_shelf_photos

pytestmark = pytest.mark.skipif("BFAL_PHOTOS" not in os.environ, reason="set BFAL_PHOTOS")


def write_shelves(directory):
    """Write the shelves with their YOLO files, and return {(photo, region id): (class, box)}."""
    with zipfile.ZipFile(os.environ["BFAL_PHOTOS"]) as archive:
        paths_by_class = defaultdict(list)
        for name in sorted(name for name in archive.namelist() if not name.endswith("/")):
            paths_by_class[Path(name).parent.name].append(name)
        large_classes = [
            class_name for class_name, names in paths_by_class.items() if len(names) >= 10
        ]
        selected = large_classes[:: len(large_classes) // 12][:12]
        products = []
        for class_name in selected:
            photos = [Image.open(archive.open(name)) for name in paths_by_class[class_name][:20]]
            products += [
                (class_name, photo) for photo in [*photos, *map(ImageOps.mirror, photos)][:20]
            ]
        truth = {}
        for number, (photo, boxes) in enumerate(iter_shelf_photos(products)):
            (directory / f"{number}.jpg").write_bytes(photo)
            centred = ((x + w / 2, y + h / 2, w, h) for (x, y, w, h), _ in boxes)
            lines = (" ".join(["0", *(str(n / 100) for n in box)]) for box in centred)
            (directory / f"{number}.txt").write_text("\n".join(lines))
            truth |= {
                (number, str(n)): (class_name, box) for n, (box, class_name) in enumerate(boxes, 1)
            }
    return truth


@pytest.mark.timeout(3600)
def test_sixty_answers_label_the_boxes_of_ten_shelves(page, tmp_path):
    (directory := tmp_path / "shelves").mkdir()
    by_photo = write_shelves(directory)
    with UpProcess(tmp_path / "data", directory, "--regions") as up:
        wait_until("embedding", lambda: up.call_api("status").json()["embedded"] == 240, 3000)
        tasks = {int(Path(t["data"]["image"]).stem): t["id"] for t in up.studio.iter_tasks(1)}
        truth = {(tasks[photo], region): known for (photo, region), known in by_photo.items()}
        login = [up.connection[f"studio_{key}"] for key in ("email", "password")]
        log_in(page, f"{up.studio.url}/projects/{up.pair}/data?labeling=1", *login)
        for _ in range(60):
            wait_for_pair(page)
            data = up.studio.get(f"/api/tasks/{get_shown_task_id(page)}/")["data"]
            one, other = (
                truth[data[f"{s}_task"], data[f"{s}_region"]][0] for s in ("query", "sample")
            )
            page.keyboard.press("y" if one == other else "n")
        wait_until("the answers", lambda: up.call_api("status").json()["answers"] == 60)
        wait_for_pair(page)
        page.screenshot(path=tmp_path / "pair.png")

        # Each class is named after the box that the review page shows first.
        for item in up.call_api("classes").json():
            first = up.call_api(f"classes/{item['id']}/images").json()[0]
            up.call_api(
                f"classes/{item['id']}",
                "PATCH",
                name=truth[first["task_id"], first["region_id"]][0],
            )
        export = [*BFAL_COMMAND, "export", "--data-dir", up.data_dir]
        subprocess.run([*export, "--to-label-studio", "--extend-template"], check=True)
        correct_count = 0
        for task in tasks.values():
            page.goto(f"{up.studio.url}/projects/1/data?task={task}")
            page.locator(".lsf-annotation-button", has_text="bfal").first.click()
            wait_until(
                "bfal's labels",
                lambda: all(v[0] != "0" for v in get_editor_labels(page).values()),
            )
            for region, (label, *box) in get_editor_labels(page).items():
                assert box == pytest.approx(truth[task, region][1], abs=0.01)
                correct_count += label == truth[task, region][0]
        page.screenshot(path=tmp_path / "editor.png")
        classes = len(up.call_api("classes").json())
        print(f"{correct_count} of 240 boxes are correct, in {classes} classes")
        assert correct_count >= 0.95 * 240

        # Without its last box, and without the flag, which the project has kept.
        before = up.call_api("export").content
        up.stop(signal.SIGTERM)
        (directory / "0.txt").write_text((directory / "0.txt").read_text().rpartition("\n")[0])
        up.command.remove("--regions")
        up.start()
        wait_until("the deletion", lambda: up.call_api("status").json()["images"] == 239)
        old, new = (
            {
                (r["task_id"], r["region_id"]): r["class_name"]
                for r in csv.DictReader(io.StringIO(t.decode("utf-8-sig")))
                if r["source"] == "confirmed"
            }
            for t in (before, up.call_api("export").content)
        )
        old.pop((str(tasks[0]), "24"), None)
        assert old == new
        subprocess.run([*export, "--format", "folders", "-o", tmp_path / "crops"], check=True)
        assert len(list(tmp_path.glob("crops/*/*.jpg"))) == 239
        coco = subprocess.check_output([*export, "--format", "coco"])
        assert len(json.loads(coco)["annotations"]) == 239
        (tmp_path / "coco.json").write_bytes(coco)

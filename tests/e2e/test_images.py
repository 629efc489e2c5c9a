"""Every source of images in a real Label Studio: embedded, and displayed in the pair project."""

import base64
import io
import os
import sys
from itertools import count

import pytest
from PIL import Image

from ml_backend.images.discovery import find_images
from ml_backend.images.urls import COPIES_DIRECTORY, build_local_url
from ml_backend.pool import Pool
from ml_backend.studio import projects
from ml_backend.studio.pairs import PairTask, build_pair_data
from tests.e2e.helpers import log_in, wait_for_pair, wait_until
from tests.images import (
    encode_image,
    encode_numbered_image,
    encode_rotated_image,
    is_upright_quadrant_image,
    make_quadrant_image,
    run_file_server,
)

TEMPLATE = '<View><Image name="photo" value="$photo"/></View>'
SIZES = ((width, 64) for width in count(96, 2))
CORS = {"Access-Control-Allow-Origin": "*"}


def encode_unique_image():
    """Return another picture on each call, since equal ones are one item."""
    return encode_image(make_quadrant_image(next(SIZES)))


@pytest.fixture
def source(studio):
    return studio.post("/api/projects/", json={"title": "Photos", "label_config": TEMPLATE})["id"]


def add_local_storage(local_studio, source, name):
    directory = local_studio.document_root / name
    directory.mkdir(exist_ok=True)
    storage = {"project": source, "path": str(directory)}
    local_studio.client.post("/api/storages/localfiles/", json=storage)
    return directory


def import_urls(studio, source, urls):
    return studio.import_tasks(source, [{"photo": url} for url in urls])


def embed_pool(pool, images):
    pool.start()
    try:
        wait_until("embedding", lambda: sum(pool.get_counts()[1:]) == images)
    finally:
        pool.stop()
    assert (pool.get_unreadable_images(), pool.row_count) == ([], images)
    return pool


def assert_all_are_displayed(local_studio, page, source, pool):
    """Show the pool five images at a time, and check the pixels on the screen."""
    studio = local_studio.client
    owner = local_studio.owner
    pair_project = projects.ensure_pair_project(studio, source)
    shown = [
        pool.get_display_url(row % pool.row_count) for row in range(-(-pool.row_count // 5) * 5)
    ]
    groups = [shown[start : start + 5] for start in range(0, len(shown), 5)]
    tasks = [
        build_pair_data(PairTask(str(number), 1, 2), *group[:2], example_urls=group[2:])
        for number, group in enumerate(groups)
    ]
    studio.import_tasks(pair_project, tasks)
    log_in(page, projects.make_labeling_url(studio.url, pair_project), owner.email, owner.password)
    for group in groups:
        wait_for_pair(page)
        frames = page.locator(".bfal .konvajs-content").all()
        for url, frame in zip(group, frames, strict=True):

            def is_displayed(frame=frame):
                screen = page.screenshot(clip=frame.bounding_box())
                return is_upright_quadrant_image(Image.open(io.BytesIO(screen)))

            wait_until(f"the picture of {url[:80]}", is_displayed)
        page.keyboard.press("u")


def test_a_teams_images_from_every_source(local_studio, studio, source, page, tmp_path):
    for name, data in {
        "up load.png": encode_unique_image(),
        "turned.jpg": encode_rotated_image(),
    }.items():
        studio.post(f"/api/projects/{source}/import", files={"file": (name, data)})
    directory = add_local_storage(local_studio, source, f"team-{source}")
    files = {
        "a b#.png": encode_unique_image(),
        "phone.heic": encode_rotated_image("HEIF"),
        "scan.tif": encode_rotated_image("TIFF"),
    }
    for name, data in files.items():
        (directory / name).write_bytes(data)
    with run_file_server() as web, run_file_server() as s3:
        web.files = {
            "/open.png": (200, CORS, encode_unique_image()),
            "/closed.png": encode_unique_image(),
        }
        buckets = {"signed": (True, CORS), "no-cors": (True, {}), "proxied": (False, {})}
        for bucket, (presign, headers) in buckets.items():
            s3.files |= {
                f"/{bucket}": b"",
                f"/{bucket}/my cat.png": (200, headers, encode_unique_image()),
            }
            login = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
            location = {"bucket": bucket, "s3_endpoint": s3.url, "region_name": "us-east-1"}
            storage = {"project": source, "presign": presign, **location, **login}
            studio.post("/api/storages/s3/", json=storage)
        urls = [build_local_url(f"{directory.name}/{name}") for name in files]
        urls += [f"s3://{bucket}/my cat.png" for bucket in buckets]
        urls += [web.url + path for path in web.files]
        urls += ["data:image/png;base64," + base64.b64encode(encode_unique_image()).decode()]
        import_urls(studio, source, urls)

        pool = embed_pool(Pool(tmp_path, studio, source, model="pixels"), len(urls) + 2)
        assert abs(pool.get_features() - pool.get_features()[0]).max() < 0.15
        assert_all_are_displayed(local_studio, page, source, pool)

    copies = [url for _, url, row in pool.iter_images() if ";name=" in pool.get_display_url(row)]
    assert "turned.jpg" in copies[0]
    assert copies[1:] == [*urls[1:3], "s3://no-cors/my cat.png", f"{web.url}/closed.png"]
    assert all(local_studio.owner.token not in str(sent) for _, sent in web.seen + s3.seen)


def test_a_directory_with_unusual_names_and_formats(local_studio, studio, source, page, tmp_path):
    add_local_storage(local_studio, source, COPIES_DIRECTORY)
    directory = add_local_storage(local_studio, source, f"photos-{source}")
    files = {
        "Été 2024/50% + more & $query #1?.PNG": encode_unique_image(),
        'back\\slash "猫" <b>.webp': encode_image(make_quadrant_image(), "WEBP"),
        " space .jpeg": encode_image(make_quadrant_image(), "JPEG"),
        "no extension": encode_unique_image(),
        "really a png.jpg": encode_unique_image(),
        "IMG_1.HEIC": encode_rotated_image("HEIF"),
        "IMG_2.JPG": encode_rotated_image(size=(4000, 3000)),
        "print.tiff": encode_image(make_quadrant_image().convert("CMYK"), "TIFF"),
        "x" * 250 + ".tif": encode_rotated_image("TIFF"),
    }
    if sys.platform == "linux":
        files[os.fsdecode(b"caf\xe9.png")] = encode_unique_image()
    for name, data in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(data)
    import_urls(
        studio,
        source,
        [build_local_url(f"{directory.name}/{name}") for name in find_images(directory)],
    )
    pool = Pool(tmp_path, studio, source, model="pixels", document_root=local_studio.document_root)
    assert_all_are_displayed(local_studio, page, source, embed_pool(pool, len(files)))


def test_tasks_join_and_leave_without_a_restart(studio, source, tmp_path):
    def make_urls(numbers):
        return [
            "data:;base64," + base64.b64encode(encode_numbered_image(n)).decode() for n in numbers
        ]

    def is_caught_up():
        pool.request_sync()
        listed = [(id, url) for id, url, row in pool.iter_images() if row is not None]
        return listed == [(task["id"], task["data"]["photo"]) for task in studio.iter_tasks(source)]

    ids = import_urls(studio, source, make_urls(range(600)))
    pool = Pool(tmp_path, studio, source, model="pixels")
    pool.start()
    try:
        wait_until("the first images", lambda: pool.row_count == 600)
        removed_rows = sorted(pool.get_row_for_task(id) for id in (ids[5], ids[100], ids[-1]))
        for id in (ids[100], ids[-1]):
            studio.delete(f"/api/tasks/{id}/")
        import_urls(studio, source, make_urls([700, 701]))
        studio.patch(f"/api/tasks/{ids[5]}/", json={"data": {"photo": make_urls([702])[0]}})
        wait_until("the changes", lambda: pool.row_count == 603 and is_caught_up())
    finally:
        pool.stop()
    assert pool.get_counts() == (600, 600, 0)
    assert pool.get_removed_rows() == removed_rows

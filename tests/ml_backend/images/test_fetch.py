import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ml_backend.errors import ImageError
from ml_backend.images import urls
from ml_backend.images.fetch import ImageFetcher
from tests.images import run_file_server

AUTH = {"Authorization": "Token secret"}


@settings(derandomize=True, deadline=None)
@given(st.binary(min_size=1).map(lambda name: "photos/a" + os.fsdecode(name.replace(b"/", b""))))
def test_any_file_name_survives_its_url(path):
    assert urls.parse_local_path(urls.build_local_url(path)) == path


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/data/upload/20/c3df4d0e-cat_1.png", "cat_1.png"),
        ("upload/20/c3df4d0e-cat.png", "cat.png"),
        ("/storage-data/uploaded/?filepath=upload/20/c3df4d0e-cat.png", "cat.png"),
        ("https://studio.test/data/local-files/?d=pets/a%20b.png", "pets/a b.png"),
        ("s3://bucket/pets/50% #1.jpg", "bucket/pets/50% #1.jpg"),
        ("https://cdn.test/pets/a%20b.jpg?width=3", "cdn.test/pets/a b.jpg"),
        ("data:image/png;base64,AA/A", ""),
    ],
)
def test_get_file_path_decodes_each_url_form(url, path):
    assert urls.get_file_path(url) == path


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/1/a.png",
        "/team/data/upload/1/a.png",
        "upload/1/a.png",
        "{other}/data/upload/1/a.png",
    ],
)
def test_an_upload_is_found_below_a_sub_path_and_under_another_host_name(url):
    with run_file_server() as studio, run_file_server() as other:
        studio.files["/team/data/upload/1/a.png"] = b"picture"
        original = ImageFetcher(f"{studio.url}/team", 1).fetch_file(
            url.format(other=other.url), AUTH
        )
    assert (original.data, original.browser_url) == (b"picture", "/team/data/upload/1/a.png")
    assert studio.seen[0][1]["Authorization"] == "Token secret"
    assert not other.seen


@pytest.mark.parametrize("prefix", ["", "/team", "https://studio.test/team"])
def test_document_root_is_used_whatever_host_label_studio_has(prefix, tmp_path):
    (tmp_path / "a.png").write_bytes(b"on disk")
    with run_file_server() as studio:
        fetcher = ImageFetcher(f"{studio.url}/team", 1, tmp_path)
        file = fetcher.fetch_file(f"{prefix}/data/local-files/?d=a.png", AUTH)
    assert (file.data, file.browser_url) == (b"on disk", "/team/data/local-files/?d=a.png")
    assert not studio.seen


def test_full_url_of_a_file_outside_document_root_is_downloaded(tmp_path):
    with run_file_server() as studio:
        studio.files["/data/local-files/"] = b"served"
        url = f"{studio.url}/data/local-files/?d=a.png"
        assert ImageFetcher(studio.url, 1, tmp_path).fetch_file(url, AUTH).data == b"served"


def test_another_server_with_label_studios_paths_gets_no_token():
    with run_file_server() as studio, run_file_server() as other:
        other.files["/data/upload/1/a.png"] = b"theirs"
        original = ImageFetcher(studio.url, 1).fetch_file(f"{other.url}/data/upload/1/a.png", AUTH)
    assert original.data == b"theirs"
    assert "Authorization" not in other.seen[0][1]


@pytest.mark.parametrize("url", ["data:image/png;base64,aGk=", "DATA:;base64,aGk", "data:,h%69"])
def test_data_uris(url):
    assert ImageFetcher("", 1).fetch_file(url, {}).data == b"hi"


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("", "no image URL"),
        ("file:///a.jpg", "not an upload"),
        (urls.build_local_url("../outside.jpg"), "No such file"),
        (urls.build_local_url("pipe.jpg"), "not a regular file"),
        (urls.build_local_url("huge.tif"), "limit of 100 MB"),
        (urls.build_local_url("shot.NEF"), "NEF files are not supported"),
    ],
)
def test_an_unreadable_url_raises_with_the_cause(tmp_path, url, reason):
    root = tmp_path / "root"
    root.mkdir()
    (tmp_path / "outside.jpg").write_bytes(b"private")
    os.mkfifo(root / "pipe.jpg")
    (root / "huge.tif").touch()
    os.truncate(root / "huge.tif", 100_000_001)
    with pytest.raises(ImageError, match=reason):
        ImageFetcher("", 1, root).fetch_file(url, {})


@pytest.mark.parametrize("location", ["/caf%C3%A9 1.png", "/café 1.png".encode().decode("latin-1")])
def test_a_redirect_may_be_escaped_or_raw_utf_8(location):
    with run_file_server() as server:
        server.files = {
            "/a.png": (302, {"Location": location}, b""),
            "/café 1.png": b"picture",
        }
        assert (
            ImageFetcher("http://studio.test", 1).fetch_file(f"{server.url}/a.png", {}).data
            == b"picture"
        )


def test_cloud_images_come_through_the_route_that_old_versions_have_too():
    with run_file_server() as studio:
        studio.files["/projects/4/presign/"] = b"picture"
        assert ImageFetcher(studio.url, 4).fetch_file("s3://bucket/a.png", AUTH).data == b"picture"


def test_a_stalled_download_holds_little_memory():
    megabyte = bytes(1_000_000)
    peak_bytes = []

    def send_partial_body(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 90000000\r\n\r\n")
        for _ in range(80):
            handler.wfile.write(megabyte)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])

    with run_file_server() as server:
        server.files["/a.tif"] = send_partial_body
        tracemalloc.start()
        try:
            with pytest.raises(ImageError, match="no reply"):
                ImageFetcher("http://studio.test", 1).fetch_file(f"{server.url}/a.tif", {})
        finally:
            tracemalloc.stop()
    assert peak_bytes[0] < 20_000_000

"""The benchmarks' data is built from small files in each source's format, served on loopback."""

import bz2
import io
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from benchmarks import data, sources

Image.new("RGB", (8, 8), "red").save(_buffer := io.BytesIO(), "JPEG")
JPEG = _buffer.getvalue()


def make_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


CALTECH = {f"101/{name}/image_0001.jpg": JPEG for name in ("ant", "BACKGROUND_Google", "cup")}
GROCERY = {
    "classes.csv": "Class Name (str),Class ID (int)\nAnjou,0\nLeek,1\n",
    **{f"{part}.txt": f"a.jpg, {i % 2}, 7\n" for i, part in enumerate(("train", "val", "test"))},
    "a.jpg": JPEG,
}
CIFAR = {f"cifar-10-batches-bin/data_batch_{i}.bin": bytes([i % 2] * 3073) for i in range(1, 6)}
FILES = {
    "caltech-101.zip": make_zip({"caltech-101/101_ObjectCategories.tar.gz": make_tar(CALTECH)}),
    "grocery.zip": make_zip({f"master/dataset/{name}": part for name, part in GROCERY.items()}),
    "cifar-10-binary.tar.gz": make_tar(CIFAR),
    "usps.bz2": bz2.compress(b"1 1:-1 256:1\n"),
    "usps.t.bz2": bz2.compress(b"10 1:-1 256:1\n"),
    "pendigits.tra": b" 47,100, 8\n",
    "pendigits.tes": b" 88, 92, 2\n",
    "letter-recognition.data": b"T,2,8\nI,5,12\n",
}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The directory that is served in place of every source."""
    (directory := tmp_path / "served").mkdir()
    for name, content in FILES.items():
        (directory / name).write_bytes(content)
    for name, pool in data.POOLS.items():
        if isinstance(pool, data.ImagePoolSpec):
            monkeypatch.setitem(data.POOLS, name, pool._replace(model="pixels", side=None))
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        urls = {name: f"http://127.0.0.1:{server.server_port}/{name}" for name in sources.URLS}
        monkeypatch.setattr(sources, "URLS", urls)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield directory
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("usps", ["0", "9"]),
        ("pendigits", ["8", "2"]),
        ("letter", ["T", "I"]),
        ("caltech101", ["ant", "cup"]),
    ],
)
def test_a_pool_is_built_from_its_download(served, tmp_path, name, labels):
    assert data.main([str(tmp_path), name]) == 0
    pool = np.load(tmp_path / f"{name}.npz")
    assert (pool["classes"][pool["y"]].tolist(), len(pool["X"])) == (labels, 2)


def test_each_archive_gives_its_images_classes(served):
    (served / "scene13.zip").write_bytes(make_zip({"all/coast/1.jpg": JPEG, "all/Thumbs.db": b""}))
    expected = {
        sources.iter_grocery: ["Anjou", "Leek", "Anjou"],
        sources.iter_cifar10: ["automobile", "airplane"] * 2 + ["automobile"],
        sources.iter_scene13: ["coast"],
    }
    assert {s: [image[0] for image in s(served.joinpath)] for s in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "file", "cause"),
    [
        (["usps"], "usps.bz2", "404"),
        (["--offline", "letter"], "letter-recognition.data", "download http://127.0.0.1"),
        (["scene13"], "scene13.zip", "repack"),
    ],
)
def test_a_missing_file_is_named_with_its_path(served, tmp_path, capsys, arguments, file, cause):
    (served / "usps.bz2").unlink()
    assert data.main([str(tmp_path), *arguments]) == 1
    output = capsys.readouterr().out
    assert cause in output
    assert f"put it at {tmp_path / 'sources' / file}" in output
    assert not list(tmp_path.glob("*.npz"))


def test_a_corrupt_file_does_not_stop_the_other_pools(served, tmp_path, capsys):
    (served / "grocery.zip").write_text("<html>Sign in</html>")
    assert data.main([str(tmp_path), "grocery", "letter"]) == 1
    assert "grocery.zip" in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("*.npz")] == ["letter.npz"]

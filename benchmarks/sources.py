"""Where the public data sets are, and how their files are read."""

import io
import tarfile
import zipfile
from pathlib import PurePosixPath

import numpy as np
from PIL import Image
from sklearn.datasets import load_svmlight_files

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
LIBSVM = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass"
URLS = {
    "caltech-101.zip": "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
    "grocery.zip": "https://github.com/marcusklasson/GroceryStoreDataset/archive/master.zip",
    "cifar-10-binary.tar.gz": "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "usps.bz2": f"{LIBSVM}/usps.bz2",
    "usps.t.bz2": f"{LIBSVM}/usps.t.bz2",
    "pendigits.tra": f"{UCI}/pendigits/pendigits.tra",
    "pendigits.tes": f"{UCI}/pendigits/pendigits.tes",
    "letter-recognition.data": f"{UCI}/letter-recognition/letter-recognition.data",
}
BY_HAND = {
    "scene13.zip": "repack http://vision.stanford.edu/Datasets/SceneClass13.rar as a zip",
}

CIFAR = "airplane automobile bird cat deer dog frog horse ship truck"


# Each of these returns (features, labels). `get_path` gives a file's path by its name.


def read_usps(get_path):
    paths = [str(get_path(name)) for name in ("usps.bz2", "usps.t.bz2")]
    train, train_labels, test, test_labels = load_svmlight_files(paths, n_features=256)
    pixels = np.vstack([train.toarray(), test.toarray()])
    return (pixels + 1) / 2, np.concatenate([train_labels, test_labels]).astype(int) - 1


def read_pendigits(get_path):
    rows = np.vstack(
        [np.loadtxt(get_path(f"pendigits.{s}"), int, delimiter=",") for s in ("tra", "tes")]
    )
    return rows[:, :-1], rows[:, -1]


def read_letter(get_path):
    rows = np.loadtxt(get_path("letter-recognition.data"), str, delimiter=",")
    return rows[:, 1:].astype(int), rows[:, 0]


# Each of these yields (class name, file suffix, the image's bytes).


def iter_caltech101(get_path):
    with (
        zipfile.ZipFile(get_path("caltech-101.zip")) as outer,
        outer.open("caltech-101/101_ObjectCategories.tar.gz") as inner,
        tarfile.open(fileobj=inner, mode="r|gz") as archive,
    ):
        for member in archive:
            path = PurePosixPath(member.name)
            if path.match("image_*.jpg") and path.parent.name != "BACKGROUND_Google":
                yield path.parent.name, ".jpg", archive.extractfile(member).read()


def iter_grocery(get_path):
    with zipfile.ZipFile(get_path("grocery.zip")) as archive:
        table = next(name for name in archive.namelist() if name.endswith("dataset/classes.csv"))
        root = table.removesuffix("classes.csv")

        def read_rows(name):
            lines = archive.read(root + name).decode().strip().splitlines()
            return [[cell.strip() for cell in line.split(",")] for line in lines]

        names = {number: name for name, number, *_ in read_rows("classes.csv")}
        for part in ("train", "val", "test"):
            for path, number, *_ in read_rows(f"{part}.txt"):
                yield names[number], ".jpg", archive.read(root + path)


def iter_scene13(get_path):
    with zipfile.ZipFile(get_path("scene13.zip")) as archive:
        for path in map(PurePosixPath, sorted(archive.namelist())):
            if path.match("*/*.jpg"):
                yield path.parent.name, ".jpg", archive.read(str(path))


def iter_cifar10(get_path):
    with tarfile.open(get_path("cifar-10-binary.tar.gz")) as archive:
        for batch in range(1, 6):
            data = archive.extractfile(f"cifar-10-batches-bin/data_batch_{batch}.bin").read()
            for row in np.frombuffer(data, np.uint8).reshape(-1, 1 + 3 * 32 * 32):
                pixels = row[1:].reshape(3, 32, 32).transpose(1, 2, 0)
                buffer = io.BytesIO()
                Image.fromarray(pixels).save(buffer, "PNG")
                yield CIFAR.split()[row[0]], ".png", buffer.getvalue()

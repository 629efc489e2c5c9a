"""Make a folder of images to time bfal on, with a subfolder per class.

    python -m benchmarks.folders SOURCE TARGET --images N [--enlarge]

SOURCE is such a folder, of which whole classes are taken in random order, or else the folder with
Fashion-MNIST's files, whose training images are then followed by their mirror images. The
files are at https://github.com/zalandoresearch/fashion-mnist/tree/master/data/fashion
"""

import argparse
import gzip
import shutil
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

TWELVE_MEGAPIXELS = (4000, 3000)
MAX_NOISE = 6
FASHION_CLASSES = "T-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot"


@cache
def make_noise_image():
    noise = np.random.default_rng(0).integers(0, 2 * MAX_NOISE + 1, TWELVE_MEGAPIXELS[::-1])
    return Image.fromarray(noise.astype(np.uint8)).convert("RGB")


def write_enlarged_image(file, target):
    """Save `file` at 12 megapixels, with noise that gives it a camera JPEG's file size."""
    image = Image.open(file).convert("RGB").resize(TWELVE_MEGAPIXELS)
    ImageChops.add(image, make_noise_image(), offset=-MAX_NOISE).save(target, "JPEG", quality=92)


def write_photos(source, target, count, copy):
    classes = np.random.default_rng(0).permutation(sorted(source.iterdir()))
    for file in islice(
        (file for class_directory in classes for file in sorted(class_directory.iterdir())), count
    ):
        (directory := target / file.parent.name).mkdir(parents=True, exist_ok=True)
        copy(file, directory / file.name)


def read_idx_file(path, header_bytes):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def write_fashion(source, target, count):
    images = read_idx_file(source / "train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_idx_file(source / "train-labels-idx1-ubyte.gz", 8)
    names = np.array(FASHION_CLASSES.split(","))[labels]
    samples = chain(zip(images, names, strict=True), zip(images[..., ::-1], names, strict=True))
    for number, (pixels, name) in enumerate(islice(samples, count)):
        (target / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(target / name / f"{number}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--images", type=int, required=True)
    parser.add_argument("--enlarge", action="store_true", help="to 12 megapixels")
    args = parser.parse_args()
    if any(args.source.glob("train-images-*")):
        write_fashion(args.source, args.target, args.images)
    else:
        copy = write_enlarged_image if args.enlarge else shutil.copyfile
        write_photos(args.source, args.target, args.images, copy)


if __name__ == "__main__":
    main()

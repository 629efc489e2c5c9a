"""The demo pool of `bfal up`: the handwritten digits that come with scikit-learn.

They are from the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak).
"""

import shutil
from pathlib import Path

INSTRUCTION = "The same digit counts as the same, however it is written."
IMAGE_SIZE = 320
# A wide margin keeps the 8 x 8 pixels small on the screen, where they are most legible.
MARGIN = 4
RESOLUTION = 8 + 2 * MARGIN
MAX_PIXEL_VALUE = 16


def render_digits(output_directory: Path) -> None:
    """Write the digits as JPEG files into `output_directory`, unless it exists."""
    if output_directory.exists():
        return
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    staging_directory = output_directory.with_suffix(".new")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    # The data set cycles through 0, 1, 2, ..., so unshuffled file names would reveal the labels.
    digits = np.random.default_rng(0).permutation(load_digits().images)
    for index, digit in enumerate(digits):
        padded = Image.fromarray(np.pad(digit / MAX_PIXEL_VALUE, MARGIN).astype(np.float32))
        upscaled = np.asarray(padded.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS))
        # Higher contrast sharpens the interpolated strokes.
        intensity = np.clip((upscaled - 0.25) * 1.4, 0, 1)
        image = Image.fromarray((255 - 240 * intensity).astype(np.uint8))
        image.save(staging_directory / f"digit-{index:04}.jpg", quality=90)
    staging_directory.rename(output_directory)

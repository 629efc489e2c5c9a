"""Render images that have more than 8 bits per sample, or bands other than RGB, as 8-bit images.

No fixed scale suits such images: a 12-bit camera fills a sixteenth of a 16-bit file, and a thermal
image may span 29,000 to 30,000. Each is scaled from the range that its content uses.
"""

import io
import logging
import math
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ml_backend.errors import ImageError, TooManyPixelsError

MAX_ARRAY_BYTES = 1_200_000_000
# A hyperspectral image is rendered from this many evenly spaced bands.
MAX_RENDERED_BANDS = 12
SAMPLE_PIXELS = 65_536
CHUNK_PIXELS = 1_000_000
# The conventional values of white: floating point, then 8 to 16 bits.
WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)

# The axes that tifffile calls channel, sample and unknown.
_BAND_AXES = "CSQ"
_GDAL_NODATA = 42113
_PHOTOMETRIC = tifffile.PHOTOMETRIC
_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)

Array = NDArray[Any]

# A damaged file is reported once, as an ImageError.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def read_scientific_tiff(data: bytes, max_pixels: int) -> Image.Image | None:
    """Render the TIFF file `data`, with its orientation tag and ICC profile in the image's `info`.

    Returns None for an ordinary 8-bit TIFF, which Pillow reads with its color mode.
    """
    # `_multifile` keeps an OME-TIFF from opening the other files that it names.
    with tifffile.TiffFile(io.BytesIO(data), _multifile=False) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLES
        is_rgb = page.photometric == _PHOTOMETRIC.RGB
        is_inverted = page.photometric == _PHOTOMETRIC.MINISWHITE
        if not (is_rgb or is_inverted or page.photometric == _PHOTOMETRIC.MINISBLACK):
            return None
        is_stack = any(axis in series.axes for axis in "CQZ")
        has_extra_bands = page.samplesperpixel - has_alpha != (3 if is_rgb else 1)
        if page.bitspersample <= 8 and not (is_stack or has_extra_bands or series.dtype == "int8"):
            return None
        if page.imagewidth * page.imagelength > max_pixels:
            raise TooManyPixelsError(max_pixels)
        if series.nbytes > MAX_ARRAY_BYTES:
            raise ImageError(
                f"the uncompressed TIFF is larger than the limit of {MAX_ARRAY_BYTES // 10**6:,} MB"
            )
        band_axes = "S" if is_rgb or has_alpha else _BAND_AXES
        values = _select_plane(series.asarray(maxworkers=1), series.axes, band_axes)
        nodata = float(page.tags.valueof(_GDAL_NODATA, "").replace(",", ".").strip() or "nan")
        image = render_array(values, is_rgb, has_alpha, nodata, is_inverted)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        image.info = {"exif": exif.tobytes(), "icc_profile": page.iccprofile}
        return image


def read_16_bit_png(data: bytes) -> Image.Image:
    """Render a PNG with several 16-bit channels, of which Pillow keeps only the upper bytes."""
    import imagecodecs

    values = imagecodecs.png_decode(data)
    channel_count = values.shape[2]
    return render_array(values, is_rgb=channel_count >= 3, has_alpha=channel_count in (2, 4))


def render_array(
    values: Array,
    is_rgb: bool = False,
    has_alpha: bool = False,
    nodata: float = math.nan,
    is_inverted: bool = False,
) -> Image.Image:
    """Convert `values`, of shape (height, width, bands), to an 8-bit image.

    If `is_rgb`, the first three bands share one scale, which preserves hue. Otherwise each band has
    its own, and the bands are averaged into red, green and blue. Samples that equal `nodata` or are
    not finite become black. `has_alpha` refers to the last band, and `is_inverted` makes low values
    white.
    """
    bands = list(np.moveaxis(np.abs(values) if np.iscomplexobj(values) else values, 2, 0))
    alpha = bands.pop() if has_alpha else None
    if is_rgb:
        value_range = _compute_rgb_range(bands[:3], nodata)
        channels = [_scale_band(band, *value_range, nodata) for band in bands[:3]]
    else:
        channels = _compose_bands(bands, nodata)
    if is_inverted:
        channels = [255 - channel for channel in channels]
    if alpha is not None:
        channels.append(_scale_band(alpha, 0, float(alpha.max()) or 1, math.nan))
    return Image.fromarray(np.dstack(channels) if len(channels) > 1 else channels[0])


def _select_plane(values: Array, axes: str, band_axes: str) -> Array:
    """Reduce an array with tifffile's `axes` to shape (height, width, bands).

    Takes the middle of a Z stack, whose ends are often empty, and the first index of other axes.
    """
    # tifffile writes a (height, width, bands) array as one page per row, unless told otherwise.
    if axes == "QYX" and values.shape[2] <= MAX_RENDERED_BANDS < min(values.shape[:2]):
        return values
    kept_axes = "YX" + band_axes
    index = tuple(
        slice(None) if axis in kept_axes else length // 2 if axis == "Z" else 0
        for axis, length in zip(axes, values.shape, strict=True)
    )
    remaining = [axis for axis in axes if axis in kept_axes]
    plane = np.moveaxis(values[index], (remaining.index("Y"), remaining.index("X")), (0, 1))
    return plane.reshape(*plane.shape[:2], -1)


def _compose_bands(bands: list[Array], nodata: float) -> list[Array]:
    """Scale each band by its own range, and return one gray channel or three color channels."""
    indices = np.linspace(0, len(bands) - 1, min(len(bands), MAX_RENDERED_BANDS)).round()
    selected = [bands[int(index)] for index in indices]
    scaled = [_scale_band(band, *_compute_range([band], nodata), nodata) for band in selected]
    if len(scaled) == 1:
        return scaled
    if len(scaled) == 2:  # green and magenta, as is usual in microscopy
        return [scaled[1], scaled[0], scaled[1]]
    groups = np.array_split(np.stack(scaled), 3)
    return [(group.sum(0, np.uint16) // len(group)).astype(np.uint8) for group in groups]


def _compute_rgb_range(bands: list[Array], nodata: float) -> tuple[float, float]:
    """Return zero and a conventional white level if the content spans a quarter of that range."""
    low, high = _compute_range(bands, nodata)
    white = next((level for level in WHITE_LEVELS if high <= level), math.inf)
    return (0, white) if low >= 0 and high - low > white / 4.1 else (low, high)


def _compute_range(bands: list[Array], nodata: float) -> tuple[float, float]:
    """Return the values to map to black and white, ignoring hot pixels and fill values."""
    if bands[0].dtype == np.uint8:
        return 0, 255
    neighborhoods = np.hstack([_sample_neighborhoods(band, nodata) for band in bands])
    samples = neighborhoods[np.isfinite(neighborhoods)]
    # The median removes isolated pixels. It also removes thin lines, which may be all there is.
    for values in (np.sort(neighborhoods, axis=0)[4], samples):
        low, high = _find_main_range(values[np.isfinite(values)])
        if low < high:
            margin = (high - low) / 10
            inliers = samples[(samples >= low - margin) & (samples <= high + margin)]
            return float(inliers.min()), float(inliers.max())
    # The image is constant where it was sampled: keep any other value distinguishable.
    return low - abs(low) / 100, high + (abs(high) / 100 or 1e-30)


def _sample_neighborhoods(band: Array, nodata: float) -> Array:
    """Return the 3 x 3 neighborhoods of a grid of pixels, as float64 of shape (9, pixels)."""
    step = math.ceil(math.sqrt(band.size / SAMPLE_PIXELS))
    if band.size > SAMPLE_PIXELS // 16:
        step = max(step, 3)  # Only a tiny image needs neighborhoods that overlap.
    rows, columns = (
        np.clip(np.arange(0, length, step) + np.array([[-1], [0], [1]]), 0, length - 1)
        for length in band.shape
    )
    samples = band[rows[:, None, :, None], columns[None, :, None, :]]
    return _mask_missing(samples, nodata).reshape(9, -1)


def _find_main_range(values: Array) -> tuple[float, float]:
    """Return the range of `values` without outliers that a wide gap separates from the rest."""
    if not values.size:
        return 0, 0
    values = np.sort(values)
    # An undeclared fill value, such as -9999, may cover most of the image.
    interior = values[(values > values[0]) & (values < values[-1])]
    low, high = np.quantile(interior, (0.01, 0.99), method="nearest") if interior.size else (0, 0)
    if low == high:
        return float(values[0]), float(values[-1])
    new_high = low + _find_first_gap(values[values >= high] - low)
    new_low = high - _find_first_gap(high - values[values <= low][::-1])
    return float(new_low), float(new_high)


def _find_first_gap(distances: Array) -> float:
    """Return the first of the ascending `distances` that the next one more than doubles."""
    gaps = np.flatnonzero(distances[1:] / 2 > distances[:-1])
    return float(distances[gaps[0] if gaps.size else -1])


def _scale_band(band: Array, low: float, high: float, nodata: float) -> Array:
    """Map `low` to 0 and `high` to 255, in chunks: a float64 copy could take gigabytes."""
    if band.dtype in (np.uint8, np.uint16) and band.size > (max_level := int(band.max())) + 1:
        # A lookup table scales each level once.
        levels = np.arange(max_level + 1, dtype=band.dtype)
        table: Array = _scale_band(levels[None], low, high, nodata)[0]
        return table[band]
    scaled = np.empty(band.shape, np.uint8)
    row_count = max(CHUNK_PIXELS // band.shape[1], 1)
    for start in range(0, len(band), row_count):
        rows = slice(start, start + row_count)
        clipped = np.clip(_mask_missing(band[rows], nodata), low, high)
        scaled[rows] = np.nan_to_num((clipped - low) * (255 / (high - low))).round()
    return scaled


def _mask_missing(values: Array, nodata: float) -> Array:
    """Return `values` as float64, with NaN in place of `nodata` and infinities."""
    with np.errstate(over="ignore"):  # `nodata` may not fit the array's type
        is_missing = (values == nodata) | ~np.isfinite(values)
    return np.where(is_missing, np.nan, values.astype(np.float64))

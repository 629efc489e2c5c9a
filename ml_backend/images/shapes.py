"""Regions of a photo: their geometry, their crops for the model, and their views for annotators.

Geometry is as Label Studio stores it: in percent of the upright photo, and rotated clockwise.
"""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

from PIL import Image, ImageDraw

from ml_backend.errors import ImageError
from ml_backend.images.decode import MAX_DECODE_SIDE, decode_image

Point = tuple[float, float]
Bounds = tuple[float, float, float, float]  # left, top, right, bottom

# The fields of a result's value. A rectangle rotates about its first corner, an ellipse its center.
GEOMETRY_FIELDS = {
    "rectangle": ("x", "y", "width", "height", "rotation"),
    "ellipse": ("x", "y", "radiusX", "radiusY", "rotation"),
    "polygon": ("points",),
}
# Two shapes with at least this intersection over union mark the same object.
MIN_SAME_OBJECT_IOU = 0.6
_ELLIPSE_VERTEX_COUNT = 32
_IMAGE_CORNERS = ((0.0, 0.0), (100.0, 0.0), (100.0, 100.0), (0.0, 100.0))

# The context around a close-up, as a fraction of the region's longer side.
MARGIN = 0.18
# The fraction of a view's side that the close-up takes. The rest shows the whole photo.
CLOSE_UP_FRACTION = 0.68
OUTLINE_COLOR = "#ffd400"
BACKGROUND_COLOR = "#808080"

Size = tuple[int, int]
PixelBox = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Shape:
    """A rectangle, an ellipse or a polygon.

    `numbers` holds a polygon's x and y coordinates in turn, or else the GEOMETRY_FIELDS of `kind`
    followed by the photo's aspect ratio. It is empty if the geometry is malformed.
    """

    kind: str
    numbers: tuple[float, ...]

    @classmethod
    def from_result_value(cls, kind: str, value: Mapping[str, Any], aspect: float = 1) -> Self:
        """Read the `value` of a Label Studio result. `aspect` is the photo's width over height."""
        try:
            if kind == "polygon":
                numbers = [float(number) for x, y in value["points"] for number in (x, y)]
            else:
                rotation = float(value.get("rotation") or 0) % 360
                numbers = [float(value[field]) for field in GEOMETRY_FIELDS[kind][:4]]
                numbers += [rotation, aspect if rotation else 1]
        except KeyError, TypeError, ValueError, OverflowError:
            numbers = []
        is_valid = all(abs(number) < 1e6 for number in numbers)
        return cls(kind, tuple(round(number, 4) for number in numbers) if is_valid else ())

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the output of `str(shape)`."""
        kind, *numbers = text.split(",")
        is_complete = len(numbers) % 2 == 0 if kind == "polygon" else len(numbers) == 6
        return cls(kind, tuple(map(float, numbers)) if is_complete else ())

    def __str__(self) -> str:
        return ",".join([self.kind, *(f"{number:.10g}" for number in self.numbers)])

    def with_image_size(self, size: tuple[int, int]) -> Shape:
        """Return the shape with the aspect ratio of a photo whose width and height are `size`."""
        if self.kind == "polygon" or not self.numbers:
            return self
        return Shape(self.kind, (*self.numbers[:5], size[0] / size[1]))

    @cached_property
    def outline(self) -> list[Point]:
        """The vertices of the shape, or of a polygon that approximates an ellipse."""
        if self.kind == "polygon":
            return list(zip(self.numbers[::2], self.numbers[1::2], strict=True))
        if self.kind == "rectangle":
            return self.frame
        angles = (math.tau * i / _ELLIPSE_VERTEX_COUNT for i in range(_ELLIPSE_VERTEX_COUNT))
        return self._transform_unit_points([(math.cos(a), math.sin(a)) for a in angles])

    @cached_property
    def frame(self) -> list[Point]:
        """The corners of the enclosing rectangle, rotated with the shape, from its top left."""
        if self.kind == "polygon":
            return get_corners(*get_bounds(self.outline)) if self.numbers else []
        start = 0 if self.kind == "rectangle" else -1
        return self._transform_unit_points(get_corners(start, start, 1, 1))

    @property
    def invalid_reason(self) -> str | None:
        """Why the shape covers no pixel of its photo, or None if it covers some."""
        if compute_area(self.outline) < 1e-6:
            return "the region has no area"
        if compute_area(clip_to_image(self.outline)) < 1e-6:
            return "the region is outside its photo"
        return None

    @cached_property
    def frame_key(self) -> str:
        """The frame as a short string, for item names and `compute_iou`."""
        if not self.frame:
            return ""
        is_axis_aligned = self.frame[0][1] == self.frame[1][1]
        points = self.frame[::2] if is_axis_aligned else self.frame
        return ",".join(f"{round(number, 3):g}" for point in points for number in point)

    def _transform_unit_points(self, points: Sequence[Point]) -> list[Point]:
        """Scale, rotate and translate points of the unit square or circle onto the photo."""
        if not self.numbers:
            return []
        x, y, width, height, degrees, aspect = self.numbers
        cos = math.cos(math.radians(degrees))
        sin = math.sin(math.radians(degrees))
        # The rotation is in pixel space, where a percent of width differs from one of height.
        offsets = ((u * width * aspect, v * height) for u, v in points)
        return [(x + (dx * cos - dy * sin) / aspect, y + dx * sin + dy * cos) for dx, dy in offsets]


def compute_iou(key: str, other_key: str) -> float:
    """Return the intersection over union of two frames, each given as a `Shape.frame_key`."""
    if not (key and other_key):
        return 0.0
    frame, (left, top, right, bottom) = _parse_frame_key(key)
    other_frame, (other_left, other_top, other_right, other_bottom) = _parse_frame_key(other_key)
    if left >= other_right or other_left >= right or top >= other_bottom or other_top >= bottom:
        return 0.0
    intersection = compute_area(clip_polygon(frame, other_frame))
    union = compute_area(frame) + compute_area(other_frame) - intersection
    return intersection / union if union else 0.0


def get_corners(left: float, top: float, right: float, bottom: float) -> list[Point]:
    """Return the corners of an axis-aligned rectangle, clockwise from the top left."""
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def get_bounds(points: Sequence[Point]) -> Bounds:
    """Return the left, top, right and bottom of the bounding box of `points`."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def clip_to_image(points: Sequence[Point]) -> list[Point]:
    """Return the part of a polygon, given in percent, that lies within the photo."""
    return clip_polygon(points, _IMAGE_CORNERS)


def compute_area(points: Sequence[Point]) -> float:
    """Return the area of a simple polygon."""
    return abs(_compute_signed_area(points))


def clip_polygon(points: Sequence[Point], window: Sequence[Point]) -> list[Point]:
    """Return the part of a polygon inside the convex polygon `window` (Sutherland-Hodgman)."""
    clipped = list(points)
    sign = math.copysign(1, _compute_signed_area(window))
    for (ax, ay), (bx, by) in _get_edges(window):
        # Proportional to the distance from this edge of the window, and positive on the inside.
        distance = {p: sign * ((bx - ax) * (p[1] - ay) - (by - ay) * (p[0] - ax)) for p in clipped}
        edges = _get_edges(clipped)
        clipped = []
        for p, q in edges:
            if distance[p] >= 0:
                clipped.append(p)
            if distance[p] * distance[q] < 0:
                fraction = distance[p] / (distance[p] - distance[q])
                clipped.append((p[0] + fraction * (q[0] - p[0]), p[1] + fraction * (q[1] - p[1])))
    return clipped


def _get_edges(points: Sequence[Point]) -> list[tuple[Point, Point]]:
    return list(zip(points, [*points[1:], *points[:1]], strict=True))


def _compute_signed_area(points: Sequence[Point]) -> float:
    return sum(p[0] * q[1] - q[0] * p[1] for p, q in _get_edges(points)) / 2


@lru_cache(20_000)
def _parse_frame_key(key: str) -> tuple[list[Point], Bounds]:
    numbers = [float(number) for number in key.split(",")]
    points = list(zip(numbers[::2], numbers[1::2], strict=True))
    corners = get_corners(*numbers) if len(points) == 2 else points
    return corners, get_bounds(corners)


def compute_decode_side(shapes: Iterable[Shape], side: int) -> int:
    """Return the short side to decode a photo at, so that each shape is `side` pixels across."""
    frames = [shape.frame for shape in shapes if not shape.invalid_reason]
    min_percent = min((min(_measure_frame(frame)) for frame in frames), default=100)
    return min(math.ceil(side * 100 / min_percent), MAX_DECODE_SIDE)


def crop_region(photo: Image.Image, shape: Shape) -> Image.Image:
    """Return the content of the shape's frame, rotated upright, or raise ImageError."""
    if reason := shape.invalid_reason:
        raise ImageError(reason)
    frame = _convert_to_pixels(shape.with_image_size(photo.size).frame, photo.size)
    top_left, top_right, bottom_right, bottom_left = frame
    if top_left[1] == top_right[1] and top_left[0] < top_right[0]:
        return photo.crop(_compute_pixel_box(frame, photo.size))
    width, height = (math.ceil(min(length, max(photo.size))) for length in _measure_frame(frame))
    return photo.transform(
        (width, height),
        Image.Transform.QUAD,
        [*top_left, *bottom_left, *bottom_right, *top_right],
        Image.Resampling.BILINEAR,
        fillcolor=BACKGROUND_COLOR,
    )


def encode_region_crop(photo: bytes, shape: Shape) -> bytes:
    """Return a JPEG of the region of the image file `photo`, at the photo's resolution."""
    buffer = io.BytesIO()
    crop_region(decode_image(photo, MAX_DECODE_SIDE).image, shape).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def render_close_up(photo: Image.Image, shape: Shape, size: Size) -> Image.Image:
    """Render the region with an outline and a margin, as large as fits in `size`."""
    outline = shape.with_image_size(photo.size).outline
    visible_outline = _convert_to_pixels(clip_to_image(outline), photo.size)
    box = _compute_pixel_box(visible_outline, photo.size, MARGIN)
    return _render_outline(photo, box, _convert_to_pixels(outline, photo.size), size)


def render_with_context(photo: Image.Image, shape: Shape, side: int) -> Image.Image:
    """Render the close-up with the whole photo beside or below it, within a square of `side`."""
    outline = _convert_to_pixels(shape.with_image_size(photo.size).outline, photo.size)
    left, top, right, bottom = get_bounds(outline)
    gap = side // 80
    close_up_side = round(side * CLOSE_UP_FRACTION)
    overview_side = side - close_up_side - gap
    photo_box = (0, 0, *photo.size)
    if bottom - top > 1.3 * (right - left):
        close_up = render_close_up(photo, shape, (close_up_side, side))
        overview = _render_outline(photo, photo_box, outline, (overview_side, side))
        height = max(close_up.height, overview.height)
        view = Image.new("RGB", (close_up.width + gap + overview.width, height), BACKGROUND_COLOR)
        view.paste(close_up, (0, (height - close_up.height) // 2))
        view.paste(overview, (close_up.width + gap, (height - overview.height) // 2))
    else:
        close_up = render_close_up(photo, shape, (side, close_up_side))
        overview = _render_outline(photo, photo_box, outline, (side, overview_side))
        width = max(close_up.width, overview.width)
        view = Image.new("RGB", (width, close_up.height + gap + overview.height), BACKGROUND_COLOR)
        view.paste(close_up, ((width - close_up.width) // 2, 0))
        view.paste(overview, ((width - overview.width) // 2, close_up.height + gap))
    return view


def _render_outline(
    photo: Image.Image, box: PixelBox, outline: Sequence[Point], size: Size
) -> Image.Image:
    """Scale `box` of the photo to fit in `size`, and draw `outline`, given in photo pixels."""
    left, top, right, bottom = box
    scale = min(size[0] / (right - left), size[1] / (bottom - top))
    scaled_size = (max(round((right - left) * scale), 1), max(round((bottom - top) * scale), 1))
    view = photo.resize(scaled_size, Image.Resampling.BICUBIC, box, reducing_gap=2)
    points = [((x - left) * scale, (y - top) * scale) for x, y in [*outline, *outline[:2]]]
    thickness = max(max(size) // 170, 3)
    draw = ImageDraw.Draw(view)
    # The black edge keeps the outline visible on yellow.
    draw.line(points, "black", thickness + 2, "curve")
    draw.line(points, OUTLINE_COLOR, thickness, "curve")
    return view


def _measure_frame(frame: Sequence[Point]) -> tuple[float, float]:
    """Return the width and height of a rectangle, given clockwise from its top left corner."""
    return math.dist(frame[0], frame[1]), math.dist(frame[0], frame[3])


def _convert_to_pixels(points: Sequence[Point], size: Size) -> list[Point]:
    return [(x * size[0] / 100, y * size[1] / 100) for x, y in points]


def _compute_pixel_box(points: Sequence[Point], size: Size, margin: float = 0) -> PixelBox:
    """Return the bounding box of `points` plus `margin`, clipped to `size` and never empty."""
    width, height = size
    left, top, right, bottom = get_bounds(points) if points else (0, 0, width, height)
    padding = margin * max(right - left, bottom - top)
    box_left = min(max(round(left - padding), 0), width - 1)
    box_top = min(max(round(top - padding), 0), height - 1)
    box_right = min(max(round(right + padding), box_left + 1), width)
    box_bottom = min(max(round(bottom + padding), box_top + 1), height)
    return box_left, box_top, box_right, box_bottom

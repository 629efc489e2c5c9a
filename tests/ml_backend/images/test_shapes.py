import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from ml_backend.errors import ImageError
from ml_backend.images.shapes import (
    Shape,
    compute_decode_side,
    compute_iou,
    crop_region,
    render_with_context,
)
from tests.images import is_upright_quadrant_image, make_quadrant_image


def make_rectangle(x, y, width, height, rotation=0):
    return Shape.from_result_value("rectangle", locals())


@pytest.mark.parametrize("degrees", [0, 30, 90, 180, 200])
def test_a_rotated_shape_is_cropped_upright(degrees):
    photo = Image.new("RGB", (900, 500))
    photo.paste(make_quadrant_image((180, 100)), (450, 250))
    photo = photo.rotate(-degrees, center=(450, 250))
    assert is_upright_quadrant_image(crop_region(photo, make_rectangle(50, 50, 20, 20, degrees)))

    photo = Image.new("RGB", (900, 500))
    photo.paste(make_quadrant_image((180, 100)), (360, 200))
    value = {"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "rotation": degrees}
    cropped = crop_region(photo.rotate(-degrees), Shape.from_result_value("ellipse", value))
    assert is_upright_quadrant_image(cropped)
    assert cropped.size == pytest.approx((180, 100), abs=1)


SIZES = st.integers(5, 30)
SHAPES = st.builds(
    make_rectangle, *[st.integers(45, 55)] * 2, SIZES, SIZES, st.sampled_from([0, 20, 90])
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(SHAPES, SHAPES)
def test_iou_matches_that_of_rasterized_masks(shape, other):
    def rasterize_shape(shape):
        mask = Image.new("1", (1000, 1000))
        ImageDraw.Draw(mask).polygon([(10 * x, 10 * y) for x, y in shape.outline], 1)
        return np.asarray(mask)

    a = rasterize_shape(shape)
    b = rasterize_shape(other)
    assert compute_iou(shape.frame_key, other.frame_key) == pytest.approx(
        (a & b).sum() / (a | b).sum(), abs=0.03
    )
    assert Shape.parse(str(shape)) == shape


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (make_rectangle(10, 10, 0, 20), "no area"),
        (make_rectangle(10, 10, "wide", 20), "no area"),
        (make_rectangle(10, float("nan"), 5, 20), "no area"),
        (Shape.from_result_value("polygon", {"points": [[1, 1], [5, 5], [9, 9]]}), "no area"),
        (Shape.from_result_value("polygon", {"points": 3}), "no area"),
        (make_rectangle(100, 10, 20, 20), "outside"),
        (make_rectangle(-1, -1, 20, 20, 180), "outside"),
    ],
)
def test_an_empty_shape_raises_with_the_cause(shape, reason):
    with pytest.raises(ImageError, match=reason):
        crop_region(make_quadrant_image(), Shape.parse(str(shape)))


@pytest.mark.parametrize(
    "shape",
    [
        make_rectangle(90, -5, 9000, 30),
        make_rectangle(99.99, 50, 0.01, 0.01),
        make_rectangle(1, 1, 9, 90, 3),
    ],
)
def test_any_shape_on_the_photo_can_be_cropped_and_rendered(shape):
    assert min(crop_region(make_quadrant_image(), shape).size) >= 1
    assert 300 < max(render_with_context(make_quadrant_image(), shape, 720).size) <= 720


def test_a_photo_is_decoded_large_enough_for_its_smallest_region():
    assert (
        compute_decode_side([make_rectangle(0, 0, 50, 50), make_rectangle(0, 0, 40, 10)], 182)
        == 1820
    )

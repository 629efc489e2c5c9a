"""Regions as Label Studio stores them, and shelves of products to draw them on."""

from itertools import batched

import numpy as np
from PIL import Image

from tests.images import encode_image, make_orientation_exif

TEMPLATE = """<View>
  <Image name="image" value="$image"/>
  <RectangleLabels name="box" toName="image">
    <Label value="Object"/><Label value="Cat" alias="c1"/><Label value="Dog"/>
  </RectangleLabels>
  <Ellipse name="oval" toName="image"/>
  <Polygon name="outline" toName="image"/>
</View>"""


def make_box(id, x, y, width, height, label=None, rotation=0):
    value = {"x": x, "y": y, "width": width, "height": height, "rotation": rotation}
    value["rectanglelabels"] = [label] if label else []
    return make_result(id, "box", "rectanglelabels", value)


def make_result(id, control, kind, value):
    return {"id": id, "from_name": control, "to_name": "image", "type": kind, "value": value}


def make_annotation(id, *results, **fields):
    """Return an annotation or a prediction."""
    return {"id": id, "result": list(results), **fields}


def iter_shelf_photos(products, columns=6, rows=4, seed=0):
    """Yield JPEG files of `products`, which are (class, image), each with its [(box, class)].

    Every other photo is stored rotated, with an EXIF orientation.
    """
    random = np.random.default_rng(seed)
    cell_side = 260
    for number, indices in enumerate(batched(random.permutation(len(products)), columns * rows)):
        photo = Image.new("RGB", (columns * cell_side, rows * cell_side), "tan")
        boxes = []
        for cell, (label, image) in enumerate(products[index] for index in indices):
            size = random.integers(190, 240, 2)
            jitter = random.integers(0, 20, 2)
            corner = np.array([cell % columns, cell // columns]) * cell_side + jitter
            photo.paste(image.convert("RGB").resize(size.tolist()), corner.tolist())
            percents = 100 * np.array([corner, size]) / photo.size
            boxes.append((percents.ravel().round(3).tolist(), label))
        if number % 2:
            photo = photo.transpose(Image.Transpose.ROTATE_90)
        exif = make_orientation_exif(6 if number % 2 else 1)
        yield encode_image(photo, "JPEG", quality=92, exif=exif), boxes


def get_editor_labels(page):
    """Return {region id: (label, x, y, width, height)}, in percent, from the open editor."""
    handle = page.wait_for_function(
        """() => {
            const regions = window.Htx?.annotationStore?.selected?.regions ?? [];
            return document.querySelector(".konvajs-content") && regions.length && regions.map(
                (r) => [r.id.split("#")[0], [r.labels[0], r.x, r.y, r.width, r.height]]
            );
        }"""
    )
    return dict(handle.json_value())

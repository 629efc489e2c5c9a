"""Test images whose content and orientation can be checked, and an HTTP server for them."""

import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin

pillow_heif.register_heif_opener()

QUADRANT_COLORS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 220, 40)]


def make_quadrant_image(size=(96, 64)):
    """Return an image with red and green quadrants above blue and yellow ones."""
    tiny = Image.fromarray(np.uint8(QUADRANT_COLORS).reshape(2, 2, 3))
    return tiny.resize(size, Image.Resampling.NEAREST)


def is_upright_quadrant_image(image):
    rgb = image.convert("RGB")
    centers = [(rgb.width * x // 4, rgb.height * y // 4) for y in (1, 3) for x in (1, 3)]
    return (
        np.abs(np.subtract([rgb.getpixel(center) for center in centers], QUADRANT_COLORS)).max()
        < 40
    )


def encode_image(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def encode_rotated_image(kind="JPEG", size=(96, 64)):
    """Encode the quadrant image as a phone does: rotated, with an EXIF orientation to undo that."""
    rotated = make_quadrant_image(size).transpose(Image.Transpose.ROTATE_90)
    return encode_image(rotated, kind, exif=make_orientation_exif(6))


def encode_numbered_image(number, kind="PNG"):
    """Encode `number` as the color of a flat image."""
    return encode_image(Image.new("RGB", (8, 8), (number % 256, number // 256, 0)), kind)


def decode_image_number(vector):
    """Return the number of a numbered image, from its pixel features."""
    red, green = np.rint((np.asarray(vector[:2]) + 0.5) * 255)
    return int(red + 256 * green)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.seen.append((path, self.headers))
        reply = self.server.files.get(path, (404, {}, b""))
        reply = reply(self) if callable(reply) else reply
        if reply is None:
            return
        status, headers, body = (200, {}, reply) if isinstance(reply, bytes) else reply
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Ignore errors: clients disconnect on purpose in these tests."""


@contextmanager
def run_file_server():
    """Serve `.files`, and record each request's path and headers in `.seen`.

    `.files` maps a path to bytes, to (status, headers, body), or to a function that returns either.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.files = {}
        server.seen = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def add_png_text(path):
    """Save the PNG file at `path` again, with a tag and another compression level."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Keywords", f"tagged at {path.stat().st_mtime_ns}")
    with Image.open(path) as image:
        image.load()
        image.save(path, "PNG", pnginfo=metadata, compress_level=1)

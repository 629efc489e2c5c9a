"""Transfer many image files in one response, since a request costs more than a small file.

Each image is a line of JSON, with its `size` or an `error`, followed by `size` bytes. Unlike a tar
archive's, this header takes less time to parse than a small image takes to copy.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from ml_backend.errors import BfalError, ImageError

MAX_IMAGES_PER_REQUEST = 1000
MIN_CHUNK_BYTES = 2**16
THREAD_COUNT = 4


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function` of each item in order, with at most THREAD_COUNT calls ahead."""
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        yield from executor.map(function, items, buffersize=THREAD_COUNT)


def stream_originals(
    image_ids: Iterable[int], fetch: Callable[[int], bytes], use_threads: bool
) -> Iterator[bytes]:
    """Encode the result of `fetch`, or its BfalError, for each of `image_ids` in order."""

    def encode_image(image_id: int) -> bytes:
        try:
            content = fetch(image_id)
        except BfalError as error:
            return json.dumps({"error": str(error)}).encode() + b"\n"
        return b'{"size": %d}\n%b' % (len(content), content)

    chunk = bytearray()
    map_images = map_in_threads if use_threads else map
    for record in map_images(encode_image, image_ids):
        chunk += record
        if len(chunk) >= MIN_CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def read_originals(stream: IO[bytes], image_count: int) -> Iterator[bytes | ImageError]:
    """Decode the `image_count` results of `stream_originals`. Raise EOFError if it is truncated."""
    for _ in range(image_count):
        line = stream.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        header = json.loads(line)
        if "error" in header:
            yield ImageError(header["error"])
        elif len(content := stream.read(header["size"])) == header["size"]:
            yield content
        else:
            raise EOFError

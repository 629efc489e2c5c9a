"""Limit the memory that downloads use, however many clients start one and never read it."""

import asyncio
import re
from collections.abc import Generator, Iterator

from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

DOWNLOAD_PATH = re.compile(r"/api/projects/[^/]+/(export|answers|images/([^/]+/)?originals?)")
MAX_CONCURRENT_DOWNLOADS = 6
CHUNK_BYTES = 2**16
STALL_TIMEOUT_SECONDS = 1.0  # for one chunk, while other downloads are waiting
IDLE_TIMEOUT_SECONDS = 300.0  # for one chunk, otherwise


class _StalledError(Exception):
    """A client did not read a chunk in time."""


class FileStream(StreamingResponse):
    """A response that closes its generator on disconnect, which frees its memory at once."""

    def __init__(self, chunks: Iterator[bytes], media_type: str, headers: dict[str, str]) -> None:
        super().__init__(chunks, media_type=media_type, headers=headers)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if isinstance(self._chunks, Generator):
                self._chunks.close()


class DownloadLimitMiddleware:
    """Runs MAX_CONCURRENT_DOWNLOADS at once, and queues the others in LIFO order.

    Older downloads may be abandoned. A stalled one is truncated, which its client can detect.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._download_count = 0
        self._waiting: list[asyncio.Event] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not DOWNLOAD_PATH.fullmatch(scope.get("path", "")):
            return await self._app(scope, receive, send)

        async def send_in_chunks(message: Message) -> None:
            for chunk in _split_message(message):
                await self._wait_for_send(asyncio.ensure_future(send(chunk)))

        self._download_count += 1
        if self._download_count > MAX_CONCURRENT_DOWNLOADS:
            slot_available = asyncio.Event()
            self._waiting.append(slot_available)
            await slot_available.wait()
        try:
            await self._app(scope, receive, send_in_chunks)
        except* _StalledError:
            pass
        finally:
            self._download_count -= 1
            if self._waiting:
                self._waiting.pop().set()

    async def _wait_for_send(self, sending: asyncio.Future[None]) -> None:
        try:
            for _ in range(round(IDLE_TIMEOUT_SECONDS / STALL_TIMEOUT_SECONDS)):
                await asyncio.wait([sending], timeout=STALL_TIMEOUT_SECONDS)
                if sending.done():
                    return sending.result()
                if self._waiting:
                    break
            raise _StalledError
        finally:
            sending.cancel()


def _split_message(message: Message) -> Iterator[Message]:
    """Split a body into CHUNK_BYTES, since the server buffers a whole message before it waits."""
    body = message.get("body", b"")
    last_offset = max(len(body) - 1, 0) // CHUNK_BYTES * CHUNK_BYTES
    for start in range(0, last_offset, CHUNK_BYTES):
        yield {**message, "body": body[start : start + CHUNK_BYTES], "more_body": True}
    yield {**message, "body": body[last_offset:]} if last_offset else message

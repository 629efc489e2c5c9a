"""Create the web application, and serve it from a thread of this process."""

import errno
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ml_backend.errors import BfalError
from ml_backend.project import Backend
from ml_backend.web import api, errors, pages, protocol
from ml_backend.web.auth import Sessions
from ml_backend.web.downloads import DownloadLimitMiddleware
from ml_backend.web.pages.rendering import handle_error

# A request acquires the GIL about ten times, and by default waits 5 ms each time while the learner
# is running.
SWITCH_INTERVAL_SECONDS = 0.0005


def create_app(backend: Backend) -> FastAPI:
    """Create the application that serves Label Studio's protocol, the API and the pages."""
    # FastAPI's own documentation pages need no credential, and load scripts from a CDN.
    app = FastAPI(
        title="bfal", version=version("bfal"), docs_url=None, redoc_url=None, openapi_url=None
    )
    app.state.backend = backend
    app.state.sessions = Sessions(backend.settings)
    app.add_middleware(DownloadLimitMiddleware)
    for error_type in (BfalError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, handle_error)
    app.add_exception_handler(405, errors.handle_method_not_allowed)
    for router in (protocol.router, *api.routers, *pages.routers):
        app.include_router(router)
    return app


@contextmanager
def serve_in_thread(backend: Backend) -> Iterator[None]:
    """Listen on the backend's host and port until the context exits."""
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    config = uvicorn.Config(
        create_app(backend),
        log_config=None,
        log_level="warning",
        # A request's URL can hold a token.
        access_log=False,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    with _open_listener(backend.settings.host, backend.settings.port) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], name="web", daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.01)
                if not thread.is_alive():
                    raise BfalError("the web server failed to start")
            yield
        finally:
            server.should_exit = True
            thread.join()


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=512)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BfalError(f"port {port} is in use: choose another with --port") from None
        raise BfalError(f"cannot listen on {host}:{port}: {error}") from None
    # Connections inherit this. Without it, a response's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

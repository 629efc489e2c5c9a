"""Authenticate requests: by the webhook secret, the API token, or a browser's session cookie.

Any Label Studio user can read the webhook secret, so the API rejects it. Browsers send a cookie to
every port of a host, and count all its ports as one site. So the cookie is not the token, and a
write also needs a CSRF secret that only bfal's own pages contain.
"""

import base64
import logging
import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from functools import lru_cache
from hashlib import sha256
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from itsdangerous import BadSignature, Signer, TimestampSigner
from starlette.types import Message

from ml_backend.errors import BfalError
from ml_backend.json_objects import read_json_object
from ml_backend.project import Backend
from ml_backend.settings import Settings
from ml_backend.store.data_dir import write_private_json
from ml_backend.studio.callbacks import SECRET_HEADER

logger = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 60

SESSION_SECONDS = 14 * 24 * 3600

PAGE_HEADER = "X-Bfal-Page"
MAX_BODY_BYTES = 2**20
MAX_UPLOAD_BYTES = 32 * 2**20
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


async def get_backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


BackendDependency = Annotated[Backend, Depends(get_backend)]


def matches_secret(value: str | None, secret: str) -> bool:
    """Return whether `value` equals the non-empty `secret`, comparing in constant time."""
    return bool(value and secret and secrets.compare_digest(value.encode(), secret.encode()))


def get_credential(request: Request, scheme: str) -> str | None:
    """Return the value of the Authorization header if it uses `scheme`, and otherwise None."""
    header_scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    return value.strip() if header_scheme.lower() == scheme else None


async def require_studio(request: Request, backend: BackendDependency) -> None:
    """Raise 401 without the webhook secret, in its header or as the basic auth password."""
    candidates = (request.headers.get(SECRET_HEADER), _get_basic_password(request))
    if not any(matches_secret(value, backend.settings.webhook_secret) for value in candidates):
        _log_rejected_call(int(time.monotonic() // WARNING_INTERVAL_SECONDS))
        raise HTTPException(
            401,
            "send the webhook's secret, as the password of basic auth",
            headers={"WWW-Authenticate": 'Basic realm="bfal"'},
        )


@lru_cache(maxsize=1)
def _log_rejected_call(period: int) -> None:
    """Log a warning once per `period`. Label Studio itself shows only the HTTP status."""
    logger.warning(
        "refused a call from Label Studio: the model's password, or the webhook's header, is not "
        "webhook_secret of secrets.json in the data directory"
    )


def _get_basic_password(request: Request) -> str | None:
    try:
        return base64.b64decode(get_credential(request, "basic") or "").decode().partition(":")[2]
    except ValueError:
        return None


class Sessions:
    """The signed cookies of browsers that are signed in, and the CSRF secret of their pages."""

    def __init__(self, settings: Settings) -> None:
        self._signer = TimestampSigner(settings.api_token, "session", digest_method=sha256)
        derive = Signer(settings.api_token, "derived", digest_method=sha256).get_signature
        self.page_secret = derive("page").decode()
        # The name is specific to this instance, since several may share a host.
        self._cookie_name = f"bfal_{derive('name').decode()[:8]}"
        # Only revoked sessions are stored, so that signing in works on a full disk.
        self._path = settings.data_dir / "signed_out.json"
        self._lock = threading.Lock()
        self._revoked: dict[str, float] = read_json_object(self._path)

    def is_open(self, request: Request) -> bool:
        return self._get_session_id(request) is not None

    def open(self, request: Request, response: Response) -> None:
        """Start a session by setting its cookie on `response`."""
        response.set_cookie(
            self._cookie_name,
            self._signer.sign(secrets.token_hex(16)).decode(),
            max_age=SESSION_SECONDS,
            httponly=True,
            samesite="lax",
            secure=request.url.scheme == "https",
        )

    def close(self, request: Request, response: Response) -> None:
        """Revoke the request's session, which invalidates every copy of its cookie."""
        response.delete_cookie(self._cookie_name)
        if (session := self._get_session_id(request)) is None:
            return
        with self._lock:
            now = time.time()
            recent = {
                session_id: timestamp
                for session_id, timestamp in self._revoked.items()
                if now - timestamp < SESSION_SECONDS
            }
            self._revoked = recent | {session: now}
            try:
                write_private_json(self._path, self._revoked)
            except (BfalError, OSError) as error:
                logger.warning("a sign-out will be forgotten at the next start: %s", error)

    def _get_session_id(self, request: Request) -> str | None:
        try:
            session = self._signer.unsign(
                request.cookies.get(self._cookie_name, ""), SESSION_SECONDS
            )
        except BadSignature:
            return None
        return None if session.decode() in self._revoked else session.decode()


def get_sessions(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


class GuardedRoute(APIRoute):
    """Checks the credential before the body is read, which a dependency would not."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()
        max_bytes = MAX_UPLOAD_BYTES if self.path.endswith("/classify") else MAX_BODY_BYTES

        async def handle_guarded(request: Request) -> Response:
            require_credential(request)
            response = await handle(limit_body_size(request, max_bytes))
            return add_security_headers(response)

        return handle_guarded


def add_security_headers(response: Response) -> Response:
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def has_token(request: Request) -> bool:
    return matches_secret(
        get_credential(request, "bearer"), request.app.state.backend.settings.api_token
    )


def is_signed_in(request: Request) -> bool:
    return has_token(request) or get_sessions(request).is_open(request)


def require_credential(request: Request) -> None:
    """Raise 401 without a token or session, and 403 for a session's write without PAGE_HEADER."""
    if has_token(request):
        return
    if get_credential(request, "bearer"):
        raise _build_unauthorized_error("that is not this bfal's token")
    sessions = get_sessions(request)
    if not sessions.is_open(request):
        raise _build_unauthorized_error("send bfal's token, as Authorization: Bearer TOKEN")
    is_read_only = request.method in ("GET", "HEAD")
    if not is_read_only and not matches_secret(
        request.headers.get(PAGE_HEADER), sessions.page_secret
    ):
        raise HTTPException(403, "this request did not come from bfal's own page: reload it")


def _build_unauthorized_error(detail: str) -> HTTPException:
    return HTTPException(401, detail, headers={"WWW-Authenticate": "Bearer"})


def limit_body_size(request: Request, max_bytes: int) -> Request:
    """Wrap `request` so that reading more than `max_bytes` of its body raises 413."""
    too_large = HTTPException(413, f"the body is larger than {max_bytes // 2**20} MiB")
    if int(request.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large
    received_bytes = 0

    async def receive_limited() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise too_large
        return message

    return Request(request.scope, receive_limited)


router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


@router.post("/session")
async def sign_in(request: Request) -> Response:
    """Exchange the token for a cookie. A cookie cannot renew itself."""
    if not has_token(request):
        raise HTTPException(401, "send bfal's token")
    response = Response(status_code=204)
    get_sessions(request).open(request, response)
    return response


@router.delete("/session")
def sign_out(request: Request) -> Response:
    response = Response(status_code=204)
    get_sessions(request).close(request, response)
    return response

"""An HTTP proxy on loopback that injects failures, in front of Label Studio or the backend."""

import http.client
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

PASS = "pass"
DROP_REQUEST = "drop the request"
DROP_REPLY = "drop the reply"
HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "keep-alive"}


class Proxy:
    """Forwards `.url` to `.target`, without the sub-path `prefix`.

    Set `.down` to drop every request, or `.rule` to a function of (method, path, body) that
    returns PASS, DROP_REQUEST or DROP_REPLY (the request takes effect, with no response),
    or a response as (status, headers, body). `.seen` lists each request as (method, path,
    headers, body). After `timeout` seconds it replies 504; `.longest` is the longest wait so far.
    """

    def __init__(self, target, prefix="", timeout=None):
        self.target = target
        self.prefix = prefix
        self.timeout = timeout
        self.longest = 0.0
        self.down = False
        self.rule = lambda method, path, body: PASS
        self.seen = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _ForwardingHandler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{prefix}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _ForwardingHandler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def forward_request(self):
        proxy = self.server.proxy
        if not self.path.startswith(proxy.prefix + "/"):
            self.send_error(404)
            return
        path = self.path.removeprefix(proxy.prefix)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.seen.append((self.command, path, dict(self.headers), body))
        action = DROP_REQUEST if proxy.down else proxy.rule(self.command, path, body)
        if action == DROP_REQUEST:
            return
        with suppress(OSError, http.client.HTTPException):
            response = action if isinstance(action, tuple) else self.request_upstream(path, body)
            if action != DROP_REPLY:
                self.relay_response(*response)

    def request_upstream(self, path, body):
        proxy = self.server.proxy
        started_at = time.monotonic()
        upstream = http.client.HTTPConnection(urlsplit(proxy.target).netloc, timeout=proxy.timeout)
        try:
            upstream.request(self.command, path, body, dict(self.headers))
            response = upstream.getresponse()
            return response.status, response.getheaders(), response.read()
        except TimeoutError:
            return 504, [], b"<h1>Gateway Time-out</h1>"
        finally:
            upstream.close()
            proxy.longest = max(proxy.longest, time.monotonic() - started_at)

    def relay_response(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = forward_request

    def log_message(self, *_):
        pass

"""An HTTP proxy on loopback that fails when a test tells it to."""

import contextlib
import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    size: int

    @property
    def is_part(self):
        return "partNumber=" in self.path or "comp=block&" in self.path

    @property
    def is_copy(self):
        return any(name.endswith("-copy-source") for name in self.headers)

    @property
    def ends_upload(self):
        return (self.method == "POST" and "uploadId=" in self.path) or "comp=blocklist" in self.path


class Proxy:
    """`fault(request)` decides what happens to each request.

    None passes it on. A number is the status of the reply. "reset" cuts the connection before the
    server sees the request, "lose" after the server has acted on it, and "halve" in the middle of
    the reply. "page" answers with a web page, and "idle" as S3 does to an upload that has paused.
    "expired" is S3's answer to a token that has expired.
    """

    def __init__(self, server_port):
        self.server_port = server_port
        self.requests = []
        self.faults = 0
        self.turn = contextlib.nullcontext()
        self.fault = lambda request: None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(128)
        self._server.proxy = self
        self._server.handle_error = lambda *arguments: None  # Clients hang up on purpose.
        self.port = self._server.server_address[1]

    def fail_first_tries(self, fault, when=lambda request: True, times=1):
        """Fails each distinct request `times` times before it lets it through."""
        tries = {}

        def decide(request):
            key = request.method, request.path, request.headers.get("range")
            tries[key] = tries.get(key, 0) + 1
            return fault if when(request) and tries[key] % (times + 1) else None

        self.fault = decide

    @contextlib.contextmanager
    def one_at_a_time(self, before):
        """Calls `before(request)` for each request, while the server has no other."""
        self.fault, self.turn = before, threading.Lock()
        yield
        self.fault, self.turn = lambda request: None, contextlib.nullcontext()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, len(body))
        proxy.requests.append(request)
        fault = proxy.fault(request)
        proxy.faults += fault is not None
        if fault == "reset":
            return self.cut()
        if fault == "page":
            page = b"<html><body>Please log in</body></html>"
            return self.reply(200, [("Content-Length", len(page))], page)
        if fault in ("idle", "expired"):
            code = b"RequestTimeout" if fault == "idle" else b"ExpiredToken"
            error = b"<Error><Code>%s</Code><Message>Too late.</Message></Error>" % code
            return self.reply(400, [("Content-Length", len(error))], error)
        if isinstance(fault, int):
            return self.reply(fault, [("Content-Length", 0)], b"")
        if headers.get("x-goog-if-generation-match") == "0":
            headers["if-none-match"] = "*"  # Lets an S3 server stand in for Google's.
        if source := headers.pop("x-goog-copy-source", None):
            headers["x-amz-copy-source"] = source
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.server_port)) as to:
            to.request(self.command, self.path, body or None, headers)
            reply = to.getresponse()
            content = reply.read()
        if fault == "lose" or (fault == "halve" and not content):
            return self.cut()
        dropped = {"connection", "transfer-encoding"}
        passed = [pair for pair in reply.getheaders() if pair[0].lower() not in dropped]
        if reply.getheader("content-length") is None:
            passed.append(("Content-Length", len(content)))
        self.reply(reply.status, passed, content[: len(content) // 2] if fault else content)
        self.close_connection = fault == "halve"
        return None

    def relay_in_turn(self):
        with self.server.proxy.turn:
            self.relay()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay_in_turn

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def cut(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()

"""A mock API on loopback, and the daemon in front of it."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from scripts import rig

Handler = Callable[[BaseHTTPRequestHandler], None]
LAST_CHUNK = b"0\r\n\r\n"
# With a token to lend, the daemon also searches every byte of an answer for it.
SETTINGS = {"RATIOND_UPSTREAM__PROFILE": "http", "RATIOND_UPSTREAM__TOKEN": rig.TOKEN}


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def begin(request: BaseHTTPRequestHandler, headers: dict[str, str]) -> None:
    request.send_response(200)
    for name, value in headers.items():
        request.send_header(name, value)
    request.end_headers()


def connect(url: str) -> HTTPConnection:
    connection = HTTPConnection(url.removeprefix("http://"), timeout=120)
    connection.connect()
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


@contextmanager
def fronted(binary: Path, handle: Handler) -> Iterator[tuple[str, rig.Server]]:
    """The origin's URL, and a new daemon that fronts it."""

    class Request(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            handle(self)

        do_PUT = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            with rig.daemon(binary, url, SETTINGS) as daemon:
                yield url, daemon
        finally:
            server.shutdown()

"""How long other callers' hits take while rationd fetches, stores and sends a 50 MB answer.

Hits are due every millisecond and timed from when they were due, so a stall counts against every
request that it holds up. A load generator that waits for each answer would count it once.

The answer is a past day's whole chain, recorded from the simulator and replayed by a mock, so
that making it takes no CPU from the daemon. The mock and the big caller are separate processes
at the lowest priority. Nothing is pinned: the daemon runs as a user would run it.
"""

from __future__ import annotations

import gzip
import multiprocessing
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from benches.harness import require
from benches.market import AMPLE_CREDITS, CREDENTIAL, chain, small_history
from scripts import rig

HIT = small_history("SPY")
# The most strikes that the simulator lists reach 50 MB only with their dates spelt out.
HUGE = chain("SPY", "date=2024-03-04&expiration=all&dateformat=timestamp")
STRIKES = 10_000
INTERVAL = 0.001
_FORK = multiprocessing.get_context("fork")


@dataclass
class Delays:
    """In seconds, from all rounds."""

    huge_bytes: int
    before: list[float] = field(default_factory=list)
    during: list[float] = field(default_factory=list)
    after: list[float] = field(default_factory=list)


def measure(binary: Path, rounds: int) -> Delays:
    with rig.simulator(binary, credits=AMPLE_CREDITS) as api:
        api.control("tune", {"strikes": STRIKES})
        headers = {**CREDENTIAL, "Accept-Encoding": "gzip"}
        recorded = {
            urlsplit(target).path: api.request(target, headers=headers)
            for target in ("/user/", HIT, HUGE)
        }
    huge = gzip.decompress(recorded[urlsplit(HUGE).path].body)
    delays, checksum = Delays(len(huge)), zlib.crc32(huge)

    with (
        _mock_upstream(recorded) as upstream,
        ProcessPoolExecutor(1, _FORK, os.nice, (19,)) as caller,
    ):
        # Forks the caller now, rather than among the timed hits.
        caller.submit(int).result()
        for _ in range(rounds):
            with rig.daemon(binary, upstream) as daemon, _Prober(daemon) as prober:
                delays.before += prober.probe_for(1)
                miss = caller.submit(_download, daemon)
                delays.during += prober.probe_until(miss.done)
                delays.after += prober.probe_for(1)
                require(miss.result() == "rationd; fwd=miss; stored", "it was not a stored miss")
                stored = daemon.request(HUGE, headers=CREDENTIAL)
                require(zlib.crc32(stored.body) == checksum, "the chain is not the upstream's")
    return delays


def _download(daemon: rig.Server) -> str:
    return str(daemon.request(HUGE, headers=CREDENTIAL).headers["Cache-Status"])


@contextmanager
def _mock_upstream(recorded: Mapping[str, rig.Reply]) -> Iterator[str]:
    class Replay(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            reply = recorded[urlsplit(self.path).path]
            self.send_response_only(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    def serve() -> None:
        os.nice(19)
        server.serve_forever()

    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        process = _FORK.Process(target=serve)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()
            process.join()


class _Prober(socket.socket):
    """A plain socket, because an HTTP client in Python takes longer than the hit does."""

    def __init__(self, daemon: rig.Server) -> None:
        super().__init__()
        address = urlsplit(daemon.url)
        self._body = daemon.request(HIT, headers=CREDENTIAL).body
        lines = [
            f"{name}: {value}" for name, value in {"Host": address.netloc, **CREDENTIAL}.items()
        ]
        self._request = "\r\n".join([f"GET {HIT} HTTP/1.1", *lines, "", ""]).encode()
        self.settimeout(30)
        self.connect((address.hostname, address.port))

    def probe_for(self, seconds: float) -> list[float]:
        end = time.perf_counter() + seconds
        return self.probe_until(lambda: time.perf_counter() >= end)

    def probe_until(self, is_over: Callable[[], bool]) -> list[float]:
        delays, due = [], time.perf_counter()
        # Requests that fell due before the end still count, however late they are sent.
        end = None
        while end is None or due < end:
            time.sleep(max(0, due - time.perf_counter()))
            self._hit()
            delays.append(time.perf_counter() - due)
            due += INTERVAL
            if end is None and is_over():
                end = time.perf_counter()
        return delays

    def _hit(self) -> None:
        self.sendall(self._request)
        answer = b""
        while not answer.endswith(self._body):
            more = self.recv(65_536)
            require(more, "the daemon closed the connection")
            answer += more
        require(b"rationd; hit" in answer, "a small request was not a hit")

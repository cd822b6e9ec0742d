"""A mock for Alpaca's snapshots on loopback, with its keys, its rate limit and its zero sides.

Every symbol trades within a dollar of PRICE, which is far from any price of the simulator's. So a
price alone tells who sent it, and whether it was halved.
"""

from __future__ import annotations

import json
import random
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

KEY, SECRET = "mock-key-0001", "mock-secret-0001"
PRICE = 5000.0
CALLS_A_MINUTE = 200
ONE_SIDED_SHARE = 0.1
LATENCY_SECONDS = 0.05


class Alpaca(ThreadingHTTPServer):
    def __init__(self, shift: float) -> None:
        """Its clock is `shift` seconds ahead of the machine's."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = self.refused = self.one_sided = 0
        self._shift = shift
        self._window: deque[float] = deque()
        self._luck = random.Random(1)
        self._lock = threading.Lock()

    def answer(self, symbols: list[str]) -> tuple[int, dict[str, int], object]:
        with self._lock:
            now = time.time() + self._shift
            self.calls += 1
            # A sliding window is the strictest reading of the limit.
            while self._window and self._window[0] <= now - 60:
                self._window.popleft()
            is_allowed = len(self._window) < CALLS_A_MINUTE
            if is_allowed:
                self._window.append(now)
            headers = {
                "X-RateLimit-Limit": CALLS_A_MINUTE,
                "X-RateLimit-Remaining": CALLS_A_MINUTE - len(self._window),
                "X-RateLimit-Reset": int(self._window[0]) + 61,
            }
            if not is_allowed:
                self.refused += 1
                return 429, headers, {"message": "too many requests."}
            at = datetime.fromtimestamp(now, UTC)
            return 200, headers, {symbol: self._snapshot(at) for symbol in symbols}

    def _snapshot(self, at: datetime) -> dict[str, Any]:
        last = round(PRICE + self._luck.uniform(-0.9, 0.9), 2)
        sides = {"bp": round(last - 0.02, 2), "bs": 100, "ap": round(last + 0.02, 2), "as": 200}
        if self._luck.random() < ONE_SIDED_SHARE:
            self.one_sided += 1
            side = self._luck.choice("ab")
            sides |= {f"{side}p": 0, f"{side}s": 0}
        midnight = at.replace(hour=4, minute=0, second=0, microsecond=0)
        return {
            "latestTrade": {"p": last, "s": 100, "t": _text(at)},
            "latestQuote": {**sides, "t": _text(at)},
            "dailyBar": {"c": last, "v": 52_000, "t": _text(midnight)},
            "prevDailyBar": {"c": PRICE, "v": 91_000, "t": _text(midnight - timedelta(days=1))},
        }


def _text(at: datetime) -> str:
    return at.isoformat().replace("+00:00", "Z")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Alpaca

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if (self.headers["APCA-API-KEY-ID"], self.headers["APCA-API-SECRET-KEY"]) != (KEY, SECRET):
            return self.send_error(401)
        if url.path != "/v2/stocks/snapshots":
            return self.send_error(404)
        status, headers, answer = self.server.answer(parse_qs(url.query)["symbols"][0].split(","))
        time.sleep(LATENCY_SECONDS)
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json; charset=UTF-8")
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def date_time_string(self, timestamp: float | None = None) -> str:
        return super().date_time_string(time.time() + self.server._shift)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serve(shift: float) -> Iterator[Alpaca]:
    with Alpaca(shift) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""What is measured. To add a case, add a line to MAIN or WIDE.

Requests are for final history, which is fresh on any day, so rationd runs on the real clock and
does not pay for libfaketime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path

from benches.cpu.wrk import Load, Order
from benches.market import AMPLE_CREDITS, UNADJUSTED, candles, quotes, small_history, symbols
from scripts import rig


@dataclass(frozen=True)
class Upstream:
    server: rig.Server
    calls: Callable[[], int]


@contextmanager
def simulated(binary: Path) -> Iterator[Upstream]:
    with rig.simulator(binary, credits=AMPLE_CREDITS) as api:
        # Frozen, so that even a quote has the same bytes for every server.
        api.control("clock", {"at": datetime.now(UTC).isoformat(), "frozen": True})
        # The peers have no limit on open calls, and must not be refused for it.
        api.control("tune", {"max_concurrent": 10_000})
        yield Upstream(api, lambda: api.stats()["calls"])


@dataclass(frozen=True)
class Case:
    title: str
    load: Load
    # What is fetched beforehand, if not the load's own targets.
    stock: Sequence[str] | None = None
    # Settings for rationd, as environment variables.
    settings: Mapping[str, str] = field(default_factory=dict)
    # The peers that cannot do the same thing.
    without: Sequence[str] = ()
    # The least that each peer's CPU over rationd's should be, and the most for ours over the floor.
    goals: Mapping[str, float] = field(default_factory=dict)
    upstream: Callable[[Path], AbstractContextManager[Upstream]] = simulated
    # False for rationd's own pages, which have no upstream answer to be compared with.
    is_proxied: bool = True

    @property
    def is_miss(self) -> bool:
        return self.load.order is Order.NEW_SYMBOL

    def admits(self, contender: str) -> bool:
        """Leaving out `nginx` also leaves out its variants, such as `nginx-copy`."""
        return contender.partition("-")[0] not in self.without


_URL_CACHES = ("nginx", "varnish", "haproxy")
_MONDAY = date(2024, 3, 4)


def _five_minute_bars(days: int, symbol: str = "SPY") -> str:
    return candles("5", symbol, _MONDAY, _MONDAY + timedelta(days - 1))


def _year_of_daily_bars(symbol: str) -> str:
    return candles("D", symbol, _MONDAY, _MONDAY + timedelta(364)) + UNADJUSTED


_SMALL = small_history("SPY")
_15_KB, _150_KB = 4, 57  # In calendar days of five-minute bars.
_1_MB = candles("1", "SPY", _MONDAY, _MONDAY + timedelta(78))


def _keys(count: int) -> Case:
    return Case(f"{count:,} keys", Load([small_history(name) for name in symbols(count)]))


def _connections(count: int) -> Case:
    load = Load([_SMALL], extra_headers={"Connection": "close"}, connections=count)
    return Case(f"A new connection per request, {count} at once", load)


def _list(count: int) -> Case:
    target = quotes(symbols(count))
    return Case(
        f"{count} quotes assembled from rows",
        Load([target], Order.SHUFFLE),
        settings={"RATIOND_CACHE__MAX_AGE": "1h"},
        without=_URL_CACHES,
    )


def _range(years: int) -> Case:
    first, last = date(1995, 1, 3), date(2024, 12, 31)
    # So many windows that an assembled answer is evicted long before it is asked for again.
    windows = [
        (first + timedelta(start), first + timedelta(start + 365 * years + extra))
        for extra in range(-10, 10)
        for start in range(7000)
    ]
    return Case(
        f"{250 * years:,} daily bars assembled from days",
        Load([candles("D", "SPY", *window) + UNADJUSTED for window in windows]),
        stock=[candles("D", "SPY", first, last) + UNADJUSTED],
        without=_URL_CACHES,
    )


def _slice() -> Case:
    first, length = date(2023, 1, 3), timedelta(364)
    starts = [first + timedelta(start) for start in range(340)]
    return Case(
        "A year of minute bars, about 98,000, sliced from days",
        Load([candles("1", "SPY", start, start + length) for start in starts], connections=4),
        stock=[candles("1", "SPY", start, start + length) for start in (first, starts[-1])],
        without=_URL_CACHES,
    )


def _csv(days: int) -> Case:
    return Case("CSV hit", Load([_five_minute_bars(days) + "&format=csv"]))


def _gzip(days: int) -> Case:
    """`limit` has the response stored whole. One that is assembled from segments is sent plain."""
    target = _five_minute_bars(days) + "&limit=100000"
    load = Load([target], extra_headers={"Accept-Encoding": "gzip"})
    return Case("gzip hit", load)


def _disk(title: str, history_of: Callable[[str], str]) -> Case:
    """Asked in turn, 500 keys are always evicted from this little memory before they come round."""
    return Case(
        title,
        Load([history_of(name) for name in symbols(500)]),
        settings={"RATIOND_CACHE__MEMORY": "1MiB"},
        without=("varnish", "haproxy"),
    )


def _page(path: str, consumers: int) -> Case:
    return Case(
        f"`{path}` with {consumers} consumers",
        Load([path]),
        stock=[f"/as/app{number}{_SMALL}" for number in range(consumers)],
        without=(*_URL_CACHES, "bare"),
        is_proxied=False,
    )


MAIN: dict[str, Callable[[], Case]] = {
    "small": lambda: Case(
        "0.2 kB hit",
        Load([_SMALL]),
        goals={"nginx": 2.0, "varnish": 2.0, "haproxy": 1.2, "bare": 1.25},
    ),
    "medium": lambda: Case(
        "15 kB hit",
        Load([_five_minute_bars(_15_KB)]),
        goals={"nginx": 1.6, "varnish": 1.8, "haproxy": 1.2},
    ),
    "large": lambda: Case(
        "1 MB hit", Load([_1_MB]), goals={"nginx": 2.0, "varnish": 1.0, "haproxy": 2.0}
    ),
    "miss": lambda: Case(
        "Miss and store",
        Load([small_history("{symbol}")], Order.NEW_SYMBOL),
        stock=[],
        without=("bare",),
        goals={"nginx": 2.0, "varnish": 1.5},
    ),
}

WIDE: dict[str, Callable[[], Case]] = {
    "keys": lambda: _keys(10_000),
    "keys-x10": lambda: _keys(100_000),
    "connect": lambda: _connections(48),
    "connect-x10": lambda: _connections(480),
    "list": lambda: _list(40),
    "list-100": lambda: _list(100),
    "list-x10": lambda: _list(400),
    "range": lambda: _range(1),
    "range-x10": lambda: _range(10),
    "slice": _slice,
    "csv": lambda: _csv(_15_KB),
    "csv-x10": lambda: _csv(_150_KB),
    "gzip": lambda: _gzip(_15_KB),
    "gzip-x10": lambda: _gzip(_150_KB),
    "disk": lambda: _disk("Disk hit", partial(_five_minute_bars, _15_KB)),
    "disk-x10": lambda: _disk("Disk hit", partial(_five_minute_bars, _150_KB)),
    "disk-daily": lambda: _disk("Disk hit on 250 daily bars", _year_of_daily_bars),
    "metrics": lambda: _page("/metrics", 5),
    "metrics-x10": lambda: _page("/metrics", 50),
    "status": lambda: _page("/_rationd/api/status", 5),
    "status-x10": lambda: _page("/_rationd/api/status", 50),
}

"""Idle memory, and the time from starting the daemon to its first answer from a full store."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from random import Random

from benches.harness import require
from benches.market import CREDENTIAL, small_history
from benches.processes import memory_mib
from scripts import rig

TARGET = small_history("SPY")
# Just under the default cap, where eviction leaves it.
FULL_BYTES = (2048 - 16) << 20
# A day of minute bars.
ROW_BYTES = 16_000


def idle_mib(binary: Path) -> float:
    """The resident set, shared libraries included, two seconds after one request."""
    with rig.simulator(binary) as api, rig.daemon(binary, api.url) as daemon:
        require(daemon.request(TARGET, headers=CREDENTIAL).status == 203, "the request failed")
        time.sleep(2)
        return memory_mib(daemon.pid, "Rss")


def start_up_seconds(binary: Path, rounds: int) -> list[float]:
    """Each start finds the store out of the page cache, and answers with what it stored earlier."""
    with tempfile.TemporaryDirectory() as state, rig.simulator(binary) as api:
        has_room = shutil.disk_usage(state).free > 1.5 * FULL_BYTES
        require(has_room, "3 GiB must be free for the store: point TMPDIR at a larger disk")
        store, settings = Path(state, "rationd.db"), {"RATIOND_CACHE__STATE_DIR": state}
        with rig.daemon(binary, api.url, settings) as daemon:
            body = daemon.request(TARGET, headers=CREDENTIAL).body
        _fill(store)

        times = []
        for _ in range(rounds):
            _drop_from_page_cache(store)
            start = time.perf_counter()
            with rig.daemon(binary, api.url, settings) as daemon:
                reply = daemon.request(TARGET, headers=CREDENTIAL)
                times.append(time.perf_counter() - start)
            is_stored = reply.body == body and api.stats()["calls"] == 1
            require(is_stored, "the first answer did not come from the store")
            require(store.stat().st_size >= FULL_BYTES, "the store did not stay full")
        return times


def _fill(store: Path) -> None:
    """Adds rows that no request asks for, so their checksums are never read."""
    random = Random(1)
    value = random.randbytes(ROW_BYTES)
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA synchronous = OFF")
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        while db.execute(size).fetchone()[0] < FULL_BYTES:
            keys = (random.randbytes(40).hex() for _ in range(250))
            rows = ((key, random.getrandbits(63), ROW_BYTES, value) for key in keys)
            with db:
                db.executemany("INSERT INTO entries VALUES (?, ?, 0, ?, 0, ?)", rows)


def _drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

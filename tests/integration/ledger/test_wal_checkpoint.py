"""The checkpoint of SQLite's write-ahead log, which an idle worker requests."""

from pathlib import Path

import pytest

from settleq.internal.file_lock import FileLock
from tests.support.commands import build_open

WRITE_COUNT = 300
"""More writes than the minimum between two checkpoints."""


@pytest.fixture
def dialect():
    return "sqlite"


def measure_wal_growth(ledger, prefix):
    """Open `WRITE_COUNT` workspaces named after `prefix`, and return the growth in bytes."""
    wal_path = Path(f"{ledger.database.path}-wal")
    initial_size = wal_path.stat().st_size if wal_path.exists() else 0
    for index in range(WRITE_COUNT):
        ledger.send(build_open(f"{prefix}{index}"))
    return wal_path.stat().st_size - initial_size


def test_checkpoint_lets_wal_be_reused(ledger):
    initial_growth = measure_wal_growth(ledger, "a")
    ledger.database.checkpoint_wal()
    assert measure_wal_growth(ledger, "b") < initial_growth / 2
    assert not ledger.verify()


def test_checkpoint_is_skipped_when_write_lock_is_held(ledger):
    initial_growth = measure_wal_growth(ledger, "a")
    with FileLock(f"{ledger.database.path}.lock") as lock:
        assert lock.try_acquire()
        ledger.database.checkpoint_wal()
    assert measure_wal_growth(ledger, "b") > initial_growth / 2

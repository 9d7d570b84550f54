"""What would survive a power failure, derived from the `fsync` calls of a real owner."""

import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from settleq import Client
from settleq.owner import branch_publisher
from settleq.owner.service import OwnerService
from settleq.settings import Settings
from tests.support.git import get_loose_object_path
from tests.support.owner import SHORT_POLL_INTERVAL_SECONDS
from tests.support.waiting import wait_until

FSYNC_DELAY_SECONDS = 0.01
"""Long enough that code which does not wait for an `fsync` continues before it completes."""


@pytest.fixture
def dialect():
    return "sqlite"


class FsyncRecorder:
    """The file contents and directory entries that have been flushed, as of each `fsync`."""

    def __init__(self, monkeypatch):
        self.durable_records = set()
        self.unflushed_renames = []
        self._original_fsync, self._original_rename = os.fsync, os.rename
        monkeypatch.setattr(os, "fsync", self._record_fsync)
        monkeypatch.setattr(os, "rename", self._record_rename)

    def _record_fsync(self, descriptor):
        file_status = os.fstat(descriptor)
        if stat.S_ISDIR(file_status.st_mode):
            with os.scandir(descriptor) as entries:
                records = {(file_status.st_ino, entry.name, entry.inode()) for entry in entries}
        else:
            records = {(file_status.st_ino, os.pread(descriptor, file_status.st_size, 0))}
        # Object directories are flushed beside the pin, so they must take longer than it does.
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        time.sleep(FSYNC_DELAY_SECONDS * (10 if "objects" in path.parts else 1))
        self._original_fsync(descriptor)
        self.durable_records |= records

    def _record_rename(self, source, destination):
        if read_content_record(Path(source)) not in self.durable_records:
            self.unflushed_renames.append(destination)
        self._original_rename(source, destination)


def read_content_record(path):
    return path.stat().st_ino, path.read_bytes()


def read_entry_record(path):
    return path.parent.stat().st_ino, path.name, path.stat().st_ino


@contextmanager
def run_owner_in_thread(owner_harness, monkeypatch):
    """Run the owner in this process, where the test's patches apply."""
    for name, value in owner_harness.deployment.environment.items():
        monkeypatch.setenv(name, value)
    stop = threading.Event()
    service = OwnerService(
        Settings(), owner_harness.path, "app", stop, poll_interval=SHORT_POLL_INTERVAL_SECONDS
    )
    with ThreadPoolExecutor() as executor:
        future = executor.submit(service.serve)
        try:
            wait_until(lambda: future.done() or owner_harness.client.fetch_presence("app"))
            yield
        finally:
            stop.set()
            future.result()


def test_candidate_is_durable_before_settlement_is_signed(owner_harness, monkeypatch):
    repository = owner_harness.path
    recorder = FsyncRecorder(monkeypatch)
    original_settle = Client.settle_and_get_next
    original_directories = set(repository.glob(".git/objects/*"))
    missing_records = []

    def check_and_settle(client, settlement, **options):
        durable_records = recorder.durable_records.copy()
        object_paths = [
            get_loose_object_path(repository, settlement.outcome.commit + suffix)
            for suffix in ("", ":", ":dir", ":dir/é")
        ]
        file_paths = [*object_paths, repository / ".git/refs/settleq/pins/app"]
        new_directories = {path.parent for path in object_paths} - original_directories
        required_records = {
            *map(read_content_record, file_paths),
            *map(read_entry_record, [*file_paths, *new_directories]),
        }
        missing_records.append(required_records - durable_records)
        return original_settle(client, settlement, **options)

    monkeypatch.setattr(Client, "settle_and_get_next", check_and_settle)
    with run_owner_in_thread(owner_harness, monkeypatch):
        for index in range(5):
            owner_harness.workspace.edit("dir/é", "e", f"{index} e")
        branch_path = repository / ".git/refs/heads/settleq/app"
        wait_until(lambda: read_entry_record(branch_path) in recorder.durable_records)
    assert missing_records == [set()] * 5
    assert not recorder.unflushed_renames


def test_obsolete_ref_file_count_is_bounded(owner_harness, monkeypatch):
    monkeypatch.setattr(branch_publisher, "_MAX_OBSOLETE_FILES", 2)
    temporary_directory = owner_harness.path / ".git/settleq/workspaces/app/scratch"
    with run_owner_in_thread(owner_harness, monkeypatch):
        for index in range(10):
            commit = owner_harness.workspace.edit("log", "end", f"{index} end").commit
            assert owner_harness.run_git("rev-parse", "settleq/app") == commit
            assert len(list(temporary_directory.iterdir())) <= 3

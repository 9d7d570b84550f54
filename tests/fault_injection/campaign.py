"""Running clients under fault injection, and collecting the history of the run."""

import time
from contextlib import closing, suppress
from multiprocessing import RawValue

from settleq import RejectedError
from settleq.internal.retry import poll_until
from tests.fault_injection.fault_injector import POLL_INTERVAL_SECONDS, FaultInjector
from tests.fault_injection.history_checker import Branch, History
from tests.fault_injection.load_generator import (
    CLIENT_TIMEOUT_SECONDS,
    EDITED_FILE,
    LAST_LINE,
    UNCHANGED_FILE,
    EditingClient,
    SettlingClient,
)
from tests.support.commands import build_open, convert_to_json
from tests.support.failpoints import IS_LONG_CAMPAIGN
from tests.support.git import make_repository, run_git
from tests.support.poll_intervals import shorten_client_poll_intervals

_GIT_WORKSPACE_ID = "app"
_BRANCH_NAME = f"settleq/{_GIT_WORKSPACE_ID}"
_EDITING_CLIENT_COUNT = 3


class Campaign:
    """Three clients that edit one Git workspace, and two that settle their own operations.

    Each of the two uses `workspaces_per_client` workspaces, and shares an eighth with the other.
    """

    def __init__(self, deployment, postgres, seed, workspaces_per_client):
        self._deployment = deployment
        self._postgres = postgres
        self._seed = seed
        self.repository = make_repository(
            deployment.directory / _GIT_WORKSPACE_ID, {EDITED_FILE: LAST_LINE, UNCHANGED_FILE: ""}
        )
        workspace_count = 2 * workspaces_per_client - workspaces_per_client // 8
        self._workspace_ids = [f"w{index}" for index in range(workspace_count)]
        self._faults_end_time = RawValue("d")
        common_arguments = seed, deployment.directory, self._faults_end_time
        self._client_targets = {
            SettlingClient("left", *common_arguments): self._workspace_ids[:workspaces_per_client],
            SettlingClient("right", *common_arguments): self._workspace_ids[
                -workspaces_per_client:
            ],
            **{
                EditingClient(f"agent{index}", *common_arguments): _GIT_WORKSPACE_ID
                for index in range(_EDITING_CLIENT_COUNT)
            },
        }
        self._client_processes = []

    def run(self, operation_count, fault_count):
        """Complete at least `operation_count` operations under at least `fault_count` faults.

        Faults are paced by completed operations, so that their ratio is the same on a slow machine.
        """
        deployment = self._deployment
        deployment.ledger.send_batch(*map(build_open, self._workspace_ids))
        deployment.ledger.database.close()  # A PostgreSQL restart would break idle connections.
        with (
            closing(deployment),
            deployment.create_client(timeout=CLIENT_TIMEOUT_SECONDS) as client,
        ):
            self.injector = FaultInjector(deployment, self._postgres, self.repository, self._seed)
            self._wait_until(lambda: _find_head_commit(client))
            self._start_clients()

            fault_counts = self.injector.fault_counts
            while fault_counts.total() < fault_count:
                self.injector.inject_burst()
                self._wait_for_operations(operation_count * fault_counts.total() / fault_count)
            self._wait_until(lambda: not self.injector.active_faults)

            self._faults_end_time.value = time.monotonic()
            self._wait_until(lambda: all(process.poll() == 0 for process in self._client_processes))
            self._wait_until(
                lambda: (
                    run_git(self.repository, "rev-parse", _BRANCH_NAME) == _find_head_commit(client)
                )
            )

    def load_history(self):
        """Return what the clients recorded, and what the ledger and the repository contain."""
        ledger = self._deployment.ledger
        return History(
            calls=[*client.load_calls() for client in self._client_targets],
            logs={
                workspace_id: convert_to_json(ledger.list_log_entries(workspace_id))
                for workspace_id in (*self._workspace_ids, _GIT_WORKSPACE_ID)
            },
            branches={_GIT_WORKSPACE_ID: self._load_branch()},
            dead_letter_codes=[
                code for (code,) in ledger.execute_sql("SELECT code FROM dead_letters")
            ],
            faults_end_time=self._faults_end_time.value,
        )

    def _load_branch(self):
        log_format = "--format=%H %T %(trailers:key=Settleq-Operation,valueonly,separator=%x2C)"
        log = run_git(self.repository, "log", "--reverse", log_format, f"main..{_BRANCH_NAME}")
        edited_text = run_git(self.repository, "show", f"{_BRANCH_NAME}:{EDITED_FILE}")
        return Branch(
            commits=[tuple(line.split()) for line in log.splitlines()],
            file_lines=edited_text.splitlines()[:-1],
        )

    def _start_clients(self):
        """Start the clients, and wait until each has completed an operation."""
        self._client_processes = [
            self._deployment.spawn_function(_run_client, client, target)
            for client, target in self._client_targets.items()
        ]
        self._wait_until(lambda: all(self._list_completed_counts()))

    def _list_completed_counts(self):
        return [client.completed_count.value for client in self._client_targets]

    def _wait_for_operations(self, operation_count):
        self._wait_until(lambda: sum(self._list_completed_counts()) >= operation_count)

    def _wait_until(self, condition):
        """Advance the faults until `condition` is true. Fail if a client process fails."""

        def advance_and_check():
            self.injector.advance_faults()
            for process in self._client_processes:
                assert not process.poll(), process.log.read_text()
            return condition()

        assert poll_until(
            advance_and_check, interval=POLL_INTERVAL_SECONDS, timeout=CLIENT_TIMEOUT_SECONDS
        ), f"no progress in {CLIENT_TIMEOUT_SECONDS} s, after {self.injector.fault_counts}"


def _run_client(client, target):
    if not IS_LONG_CAMPAIGN:
        shorten_client_poll_intervals()
    client.run(target)


def _find_head_commit(client):
    """Return the head commit of the Git workspace, or None until its owner has opened it."""
    with suppress(RejectedError):
        return client.current(_GIT_WORKSPACE_ID).head.commit

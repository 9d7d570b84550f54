"""The clients of a campaign. Each sends commands and records every reply until the faults end."""

import time
from collections import deque
from multiprocessing import RawValue
from random import Random

import msgspec

from settleq import Client, NoEffectError, Workspace
from tests.fault_injection.history_checker import TERMINAL_STATUSES, Call
from tests.support.commands import build_admit, build_cancel, build_command, build_get, build_settle

CLIENT_TIMEOUT_SECONDS = 120
EDITED_FILE = "edits.txt"
UNCHANGED_FILE = "same.txt"
LAST_LINE = "END\n"
SUCCESSOR = "successor"
UNCHANGED = "no_workspace_change"
FAILED = "operation_failed_no_effect"
_MAX_PENDING_OPERATIONS = 4


class RecordingClient:
    """A client whose `run` method executes in a separate process, and appends its calls to a file.

    It shares two values with the campaign's process: `completed_count`, which it increments, and
    `faults_end_time`, which is 0 until the last fault has ended.
    """

    def __init__(self, client_name, seed, output_directory, faults_end_time):
        self.completed_count = RawValue("q")
        self._client_name = client_name
        self._random = Random(f"{seed} {client_name}")
        self._calls_file = output_directory / f"{client_name}.jsonl"
        self._faults_end_time = faults_end_time
        self._operation_count = 0

    def load_calls(self):
        return msgspec.json.Decoder(Call).decode_lines(self._calls_file.read_bytes())

    def _generate_operation_id(self):
        operation_id = f"{self._client_name}-{self._operation_count}"
        self._operation_count += 1
        return operation_id

    def _record_calls(self, start_time, commands, replies):
        end_time = time.monotonic()
        calls = [
            Call(start_time, end_time, command, reply)
            for command, reply in zip(commands, replies, strict=True)
        ]
        with self._calls_file.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(calls))


class WorkspaceTracker:
    """One client's view of one workspace."""

    def __init__(self, workspace_id):
        self.workspace_id = workspace_id
        self.pending_operations = {}
        """The latest reply for each operation that has not ended, oldest first."""
        self.recent_commands = deque(maxlen=20)
        self.head = None


class SettlingClient(RecordingClient):
    """A client that keeps a short wait queue in many workspaces, and settles its own grants."""

    def run(self, workspace_ids):
        self._client = Client(timeout=CLIENT_TIMEOUT_SECONDS)
        self._trackers = {
            workspace_id: WorkspaceTracker(workspace_id) for workspace_id in workspace_ids
        }
        self._completed_ids = set()
        while not self._faults_end_time.value:
            self._send_round(
                lambda tracker: [
                    *self._iter_settlements(tracker),
                    *self._iter_random_commands(tracker),
                    *self._build_status_queries(tracker),
                ]
            )
        self._drain_operations()
        # A new change in every workspace shows that each makes progress after the faults.
        self._send_round(
            lambda tracker: [build_admit(self._generate_operation_id(), tracker.workspace_id)]
        )
        self._drain_operations(kinds=[SUCCESSOR])

    def _drain_operations(self, **settlement_options):
        while any(tracker.pending_operations for tracker in self._trackers.values()):
            self._send_round(
                lambda tracker: [
                    *self._iter_settlements(tracker, **settlement_options),
                    *self._build_status_queries(tracker),
                ]
            )

    def _iter_settlements(self, tracker, kinds=(SUCCESSOR, SUCCESSOR, UNCHANGED, FAILED)):
        for operation_id, reply in list(tracker.pending_operations.items()):
            if reply["status"] == "admitted":
                del tracker.pending_operations[operation_id]
                yield build_settle(
                    operation_id,
                    reply,
                    tracker.workspace_id,
                    kind=self._random.choice(kinds),
                    result={"operation_id": operation_id},
                )

    def _iter_random_commands(self, tracker):
        """Yield new admissions, and at random a cancellation or a duplicate of a recent command."""
        random, workspace_id = self._random, tracker.workspace_id
        for _ in range(min(2, _MAX_PENDING_OPERATIONS - len(tracker.pending_operations))):
            operation_id = self._generate_operation_id()
            if random.random() < 0.04:
                yield build_cancel(operation_id, workspace_id)
            base_field = {"base": tracker.head} if random.random() < 0.1 else {}
            yield build_admit(operation_id, workspace_id, **base_field)
        if tracker.pending_operations and random.random() < 0.2:
            yield build_cancel(random.choice(list(tracker.pending_operations)), workspace_id)
        elif tracker.recent_commands and random.random() < 0.25:
            yield random.choice(tracker.recent_commands)

    def _build_status_queries(self, tracker):
        """Return a `get` of the oldest pending operation of `tracker`, if it has one."""
        oldest_id = next(iter(tracker.pending_operations), None)
        return [build_get(oldest_id, tracker.workspace_id)] if oldest_id else []

    def _send_round(self, build_commands):
        """Send the commands that `build_commands` returns for each tracker, in one call."""
        commands = [*build_commands(tracker) for tracker in self._trackers.values()]
        start_time = time.monotonic()
        replies = msgspec.to_builtins(self._client.send_many(commands))
        self._record_calls(start_time, commands, replies)
        for command, reply in zip(commands, replies, strict=True):
            self._update_tracker(self._trackers[command["workspace"]], command, reply)

    def _update_tracker(self, tracker, command, reply):
        operation_id = command["operation"]
        tracker.head = reply.get("committed_successor") or tracker.head
        if reply["status"] in (*TERMINAL_STATUSES, "rejected"):
            tracker.pending_operations.pop(operation_id, None)
            self._completed_ids.add(operation_id)
            self.completed_count.value = len(self._completed_ids)
        else:
            tracker.pending_operations[operation_id] = reply
        if command["type"] != "get":
            tracker.recent_commands.append(command)


class EditingClient(RecordingClient):
    """A client that edits one file through a Git owner, and at random retries an earlier edit."""

    def run(self, workspace_id):
        self._workspace_id = workspace_id
        self._workspace = Workspace(workspace_id, Client(timeout=CLIENT_TIMEOUT_SECONDS))
        edits = []
        while not self._faults_end_time.value:
            intended_kind = self._random.choice([SUCCESSOR] * 4 + [UNCHANGED, FAILED])
            edits.append((self._generate_operation_id(), intended_kind))
            self._send_and_record_edit(*edits[-1])
            self.completed_count.value += 1
            if self._random.random() < 0.2:
                self._send_and_record_edit(*self._random.choice(edits))
            time.sleep(self._random.uniform(0, 0.05))  # Yield the CPU to the other clients.
        self._send_and_record_edit(self._generate_operation_id(), SUCCESSOR)

    def _send_and_record_edit(self, operation_id, intended_kind):
        start_time = time.monotonic()
        reply = self._send_edit(operation_id, intended_kind)
        command = build_command("edit", self._workspace_id, operation=operation_id)
        self._record_calls(start_time, [command], [reply])

    def _send_edit(self, operation_id, intended_kind):
        """Send an edit that should settle as `intended_kind`, and return its result as a reply."""
        try:
            if intended_kind == UNCHANGED:
                change = self._workspace.write(
                    UNCHANGED_FILE, "", expect="any", operation=operation_id
                )
            else:
                old_text = LAST_LINE if intended_kind == SUCCESSOR else "not in the file"
                change = self._workspace.edit(
                    EDITED_FILE, old_text, f"{operation_id}\n{old_text}", operation=operation_id
                )
        except NoEffectError:
            return {"status": "failed", "kind": FAILED}
        return {
            "status": "changed",
            "kind": SUCCESSOR if change.changed else UNCHANGED,
            "commit": change.commit,
            "revision": change.revision,
        }

"""A ledger in dictionaries, for testing `settleq.core` with no SQL and no server."""

import secrets
import time
from collections import defaultdict
from functools import reduce

import msgspec
from msgspec.structs import replace

from settleq.core import facts
from settleq.core.aggregate import WorkspaceAggregate
from settleq.core.operation_state import UNKNOWN_OPERATION, OperationState
from settleq.core.rules import artifacts, dispatch, scheduling
from settleq.core.subjects import get_command_subject
from settleq.protocol.commands import Get
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import InvalidDelivery
from settleq.protocol.errors import CorruptError, RejectedError
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import DeliveryResult, Rejected
from tests.support.commands import KEYS, convert_to_json, encode_json


class InMemoryLedgerReader:
    """A `LedgerReader` on dictionaries whose first key is the workspace id."""

    def __init__(self, store_id):
        self.store_id = store_id
        self.facts = defaultdict(list)
        self.nodes = defaultdict(dict)
        self.artifact_bodies = defaultdict(dict)
        self.chunk_bodies = defaultdict(dict)
        self._histories = defaultdict(list)
        self._latest_fact_by_stream = {}

    def load_workspace(self, workspace_id):
        committed_facts = self.facts.get(workspace_id)
        latest_fact = committed_facts[-1] if committed_facts else None
        return WorkspaceAggregate(workspace_id, self, latest_fact)

    def commit_changes(self, workspace, new_facts):
        """Store `new_facts`, and the new artifacts and wait queue changes of `workspace`."""
        for fact in new_facts:
            self.facts[workspace.id].append(fact)
            self._histories[workspace.id, fact.event.subject].append(fact)
            if fact.event.stream:
                self._latest_fact_by_stream[workspace.id, fact.event.stream] = fact
        self.artifact_bodies[workspace.id] |= workspace.new_artifacts
        self.chunk_bodies[workspace.id] |= workspace.new_chunks
        for operation_id, node in workspace.wait_queue.changes.items():
            if node is None:
                self.nodes[workspace.id].pop(operation_id, None)
            else:
                self.nodes[workspace.id][operation_id] = node

    def load_fact(self, workspace_id, position):
        return self.facts[workspace_id][position - 1]

    def load_history(self, workspace_id, subject):
        return self._histories.get((workspace_id, subject), [])

    def load_operation(self, workspace_id, operation_id):
        history = self.load_history(workspace_id, operation_id)
        return reduce(OperationState.apply_fact, history, UNKNOWN_OPERATION)

    def find_node(self, workspace_id, operation_id):
        return self.nodes[workspace_id].get(operation_id)

    def find_latest_fact(self, workspace_id, stream):
        return self._latest_fact_by_stream.get((workspace_id, stream))

    def list_stream_facts(self, workspace_id, stream, after_position, limit):
        later_facts = self.facts[workspace_id][after_position:]
        return [fact for fact in later_facts if fact.event.stream == stream][:limit]

    def list_waiters(self, workspace_id, episode_id):
        nodes = self.nodes[workspace_id]
        return [operation_id for operation_id, node in nodes.items() if node.episode == episode_id]

    def has_artifact(self, workspace_id, artifact):
        return artifact in self.artifact_bodies[workspace_id]

    def find_chunk_sizes(self, workspace_id, operation_id, digests):
        bodies = self.chunk_bodies[workspace_id]
        keys = [(operation_id, digest) for digest in digests]
        return {key[1]: len(bodies[key]) for key in keys if key in bodies}


class InMemoryLedgerHarness:
    """The rules on an `InMemoryLedgerReader`. Commands are dicts or bytes, and replies are dicts.

    `SqlLedgerHarness` in tests/integration/core has the same methods.
    """

    def __init__(self):
        self._reader = InMemoryLedgerReader(secrets.token_hex(32))
        self._keyring = Keyring.parse(KEYS)
        self._clock_offset_seconds = 0

    @property
    def instance(self):
        """The object with `sweep_waiters`, where `sweep_all` expects it."""
        return self

    def apply_commands(self, *commands):
        """Apply `commands` as one transaction, and return a `DeliveryResult` for each."""
        now, workspaces = self._read_clock(), {}
        results = [self._apply_command(command, workspaces, now) for command in commands]
        for workspace in workspaces.values():
            self._commit_workspace(workspace)
        return results

    def send_batch(self, *commands):
        return [convert_to_json(result.reply) for result in self.apply_commands(*commands)]

    def send(self, command):
        return self.send_batch(command)[0]

    def sweep_waiters(self):
        """Sweep every workspace. Return the wake-ups by workspace id, or `None` for no change."""
        now, wake_ups = self._read_clock(), {}
        for workspace_id in self._reader.facts:
            workspace = self._reader.load_workspace(workspace_id)
            scheduling.sweep_workspace(workspace, self._reader.nodes[workspace_id], now)
            if workspace.new_facts:
                wake_ups[workspace_id] = dispatch.build_wake_ups(workspace, 0)
                self._commit_workspace(workspace)
        return wake_ups or None

    def shift_clock(self, offset_seconds):
        self._clock_offset_seconds += offset_seconds

    def dump_facts(self):
        return {fact.id for history in self._reader.facts.values() for fact in history}

    def list_log_entries(self, workspace_id="w"):
        return [{"id": fact.id} for fact in self._reader.facts[workspace_id]]

    def clear_artifact_body(self, artifact_id):
        bodies = self._reader.artifact_bodies["w"]
        del bodies[next(artifact for artifact in bodies if artifact.id == artifact_id)]

    def verify(self):
        """Replay every fact, and return a description of each inconsistency."""
        try:
            replayed_reader = self._replay_facts()
        except CorruptError as error:
            return [str(error)]
        return [
            f"the wait queue of {workspace_id} disagrees with the facts"
            for workspace_id in self._reader.facts
            if self._reader.nodes[workspace_id] != replayed_reader.nodes[workspace_id]
        ]

    def rebuild(self):
        self._reader.nodes = self._replay_facts().nodes

    def restart_and_rebuild(self):
        """Verify the ledger, reset the clock, and continue on projections rebuilt from facts."""
        findings = self.verify()
        assert findings == [], findings
        self._clock_offset_seconds = 0
        self.rebuild()

    def _read_clock(self):
        return time.time_ns() // 1000 + self._clock_offset_seconds * 1_000_000

    def _apply_command(self, command, workspaces, now):
        request = decode_command(encode_json(command))
        if isinstance(request, InvalidDelivery):
            return _build_rejection(request.code, request.message)
        workspace_id = request.command.workspace
        if workspace_id not in workspaces:
            workspaces[workspace_id] = self._reader.load_workspace(workspace_id)
        workspace = workspaces[workspace_id]
        fact_count = len(workspace.new_facts)
        try:
            decision = dispatch.decide_command(workspace, request, self._keyring, now)
        except RejectedError as error:
            return _build_rejection(error.code, error.message)
        subject = get_command_subject(request.command)
        adopted_subject = subject if decision.reply.adopted else None
        wake_ups = dispatch.build_wake_ups(workspace, fact_count, adopted_subject)
        reply = self._add_bodies(workspace, request.command, decision)
        return DeliveryResult(reply, workspace_id, wake_ups, subject)

    def _add_bodies(self, workspace, command, decision):
        """Return the reply of `decision` with its `result`, and its `input` if `command` asks."""
        reply, operation = decision.reply, decision.operation
        if operation is None or operation.request is None:
            return reply
        if isinstance(operation.end_event, facts.Settled):
            result_body = self._get_body(workspace, operation.end_event.result)
            reply = replace(reply, result=msgspec.Raw(result_body))
        if isinstance(command, Get) and command.input:
            input_body = self._get_body(workspace, operation.request.input.body)
            admission = artifacts.build_recorded_admission(operation.request, input_body)
            reply = replace(reply, input=msgspec.Raw(admission))
        return reply

    def _get_body(self, workspace, artifact):
        new_body = workspace.new_artifacts.get(artifact)
        return new_body or self._reader.artifact_bodies[workspace.id][artifact]

    def _commit_workspace(self, workspace):
        # Later transactions read each fact as decoded from its bytes, as they do from a database.
        new_facts = [facts.decode_fact(fact.id, body) for fact, body in workspace.new_facts]
        self._reader.commit_changes(workspace, new_facts)

    def _replay_facts(self):
        reader = InMemoryLedgerReader(self._reader.store_id)
        for workspace_id, history in self._reader.facts.items():
            for fact in history:
                workspace = reader.load_workspace(workspace_id)
                workspace.replay_fact(fact)
                reader.commit_changes(workspace, [fact])
        return reader


def _build_rejection(code, message):
    return DeliveryResult(Rejected(adopted=False, code=code, message=message, dead_letter=None))

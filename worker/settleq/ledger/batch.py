"""The decisions for one batch of deliveries."""

from collections.abc import Sequence

from msgspec.structs import replace

from settleq.core.rules import dispatch
from settleq.core.subjects import build_episode_stream, get_command_subject
from settleq.ledger.dead_letters import compute_dead_letter_id
from settleq.ledger.reader import SqlLedgerReader, SubjectKey
from settleq.ledger.reply_bodies import ReplyBodyLoader
from settleq.protocol import replies
from settleq.protocol.commands import Admission, DownloadChunk, Get, Transition, UploadChunk
from settleq.protocol.deliveries import Delivery, InvalidDelivery, ValidatedCommand, reject_delivery
from settleq.protocol.errors import RejectedError
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import DeliveryResult
from settleq.protocol.values import TimestampMicros, WorkspaceId


def get_workspace_ids(deliveries: Sequence[Delivery]) -> set[WorkspaceId]:
    """Return the workspaces that the valid commands in `deliveries` address."""
    return {item.command.workspace for item in deliveries if isinstance(item, ValidatedCommand)}


def get_subject_keys(deliveries: Sequence[Delivery]) -> set[SubjectKey]:
    """Return the subjects that the valid commands in `deliveries` address."""
    commands = (item.command for item in deliveries if isinstance(item, ValidatedCommand))
    return {(command.workspace, get_command_subject(command)) for command in commands}


class Batch:
    """Deliveries decided at the time `now`. Their facts accumulate in `reader`'s aggregates."""

    def __init__(self, reader: SqlLedgerReader, keyring: Keyring, now: TimestampMicros) -> None:
        self._reader = reader
        self._keyring = keyring
        self._now = now
        self._body_loader = ReplyBodyLoader(reader)
        self.results: list[DeliveryResult] = []
        self.dead_letters: list[InvalidDelivery] = []
        """The rejected deliveries to record as dead letters."""
        self.resolving_commands: list[ValidatedCommand] = []
        """The accepted commands that may resolve a dead letter."""

    def decide_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        """Append a result for each of `deliveries`, stopping early at `MAX_REPLY_BODY_BYTES`."""
        commands = [item.command for item in deliveries if isinstance(item, ValidatedCommand)]
        self._reader.prefetch(
            [(command.workspace, get_command_subject(command)) for command in commands],
            releasing_ids=(command.workspace for command in commands if command.traits.may_release),
            stream_keys=[
                (command.workspace, build_episode_stream(command.episode))
                for command in commands
                if isinstance(command, Admission | Transition | Get) and command.episode
            ],
        )
        for delivery in deliveries:
            if isinstance(delivery, InvalidDelivery):
                self._record_rejection(delivery)
                continue
            try:
                self._decide_command(delivery)
            except RejectedError as error:
                self._record_rejection(reject_delivery(delivery, error))
            if self._body_loader.is_full:
                break
        self._body_loader.attach_bodies(self.results)

    def _decide_command(self, delivery: ValidatedCommand) -> None:
        command = delivery.command
        workspace = self._reader.workspaces[command.workspace]
        previous_fact_count = len(workspace.new_facts)
        decision = dispatch.decide_command(workspace, delivery, self._keyring, self._now)
        if decision.operation is not None:
            with_input = isinstance(command, Get) and bool(command.input)
            self._body_loader.request_bodies(
                len(self.results), workspace, decision.operation, with_input
            )
        reply = decision.reply
        if isinstance(command, UploadChunk):  # Even if it is adopted, it wakes nobody.
            self.results.append(DeliveryResult(reply, workspace.id, is_upload=True))
        else:
            if isinstance(command, DownloadChunk):
                reply = replace(reply, data=self._body_loader.load_chunk(workspace, command))
            subject = get_command_subject(command)
            wake_ups = dispatch.build_wake_ups(
                workspace, previous_fact_count, subject if reply.adopted else None
            )
            self.results.append(DeliveryResult(reply, workspace.id, wake_ups, subject))
        if workspace.id in self._reader.workspaces_with_dead_letters:
            self.resolving_commands.append(delivery)

    def _record_rejection(self, delivery: InvalidDelivery) -> None:
        dead_letter_id = None
        if not delivery.is_read:
            dead_letter_id = compute_dead_letter_id(delivery)
            self.dead_letters.append(delivery)
            if delivery.workspace is not None:
                self._reader.workspaces_with_dead_letters.add(delivery.workspace)
        reply = replies.Rejected(
            adopted=False, code=delivery.code, message=delivery.message, dead_letter=dead_letter_id
        )
        self.results.append(DeliveryResult(reply, is_upload=delivery.is_upload))

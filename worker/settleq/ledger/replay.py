"""The write path of a replay: the ordinary transaction, less the commands that have no effect."""

from typing import override

from msgspec.structs import astuple

from settleq.core.rules import replay
from settleq.core.rules.replay import ReplayVerdict
from settleq.ledger.batch import Batch
from settleq.ledger.ledger import Ledger
from settleq.ledger.reader import SqlLedgerReader
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import DeliveryResult, Unknown
from settleq.protocol.values import TimestampMicros


class ReplayResult(DeliveryResult, frozen=True, kw_only=True, gc=False):
    """The result of a replayed command that was not rejected.

    If `verdict` is `skipped` or `failing`, nothing was recorded, and `reply` is `Unknown`.
    """

    verdict: ReplayVerdict


class ReplayLedger(Ledger):
    """A view of `ledger` that returns a `ReplayResult` for each command that it does not reject.

    It resolves no dead letter, so that a dry run selects the same ones as the replay. `is_bulk`
    means that the dead letters were not selected by id.
    """

    def __init__(self, ledger: Ledger, *, is_bulk: bool) -> None:
        super().__init__(ledger.database, ledger._keyring)
        self._is_bulk = is_bulk

    @override
    def _create_batch(self, reader: SqlLedgerReader, now: TimestampMicros) -> Batch:
        return _ReplayBatch(reader, self._keyring, now, is_bulk=self._is_bulk)


class _ReplayBatch(Batch):
    def __init__(
        self, reader: SqlLedgerReader, keyring: Keyring, now: TimestampMicros, *, is_bulk: bool
    ) -> None:
        super().__init__(reader, keyring, now)
        self._is_bulk = is_bulk

    @override
    def _decide_command(self, delivery: ValidatedCommand) -> None:
        workspace = self._reader.workspaces[delivery.command.workspace]
        verdict = replay.decide_replay(
            workspace, delivery, self._keyring, self._now, is_bulk=self._is_bulk
        )
        if verdict.status in ("skipped", "failing"):
            self.results.append(ReplayResult(Unknown(adopted=False), verdict=verdict))
            return
        super()._decide_command(replay.renew_deadline(delivery, self._now))
        self.results[-1] = ReplayResult(*astuple(self.results[-1]), verdict=verdict)
        self.resolving_commands.clear()

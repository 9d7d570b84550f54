"""Replaying dead letters in this process. `core/rules/replay.py` decides what is safe to apply."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

from msgspec import Struct, field

from settleq.admin.database import fetch_database_time
from settleq.admin.dead_letters import DeadLetterSelection, resolve_selection
from settleq.admin.replay_messages import format_verdict
from settleq.core.rules.replay import ReplayStatus, ReplayVerdict, find_skip_reason
from settleq.internal.batching import iter_batches
from settleq.ledger import dead_letters
from settleq.ledger.dead_letters import DeadLetter
from settleq.ledger.ledger import ApplyFunction
from settleq.ledger.replay import ReplayLedger, ReplayResult
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import Delivery, InvalidDelivery
from settleq.protocol.errors import CorruptError, SetupError
from settleq.protocol.replies import DeliveryResult, Rejected, Reply
from settleq.settings import Settings
from settleq.worker.in_process import InProcessWorker

__all__ = ["Replay", "ReplayOutcome", "ReplayStatus", "open_replay"]


class ReplayOutcome(Struct, frozen=True):
    """The result of replaying one dead letter. The encoded names are keys of `--json` output."""

    dead_letter_id: str = field(name="id")
    reply: Reply
    """The command's latest reply, which is `Rejected` unless the dead letter is resolved."""
    status: ReplayStatus = field(name="outcome")
    reason: str | None = None
    """The code of the cause, if the dead letter is `skipped` or `failing`."""
    message: str | None = None
    """The description of `reason`, with its remedy."""

    @property
    def is_resolved(self) -> bool:
        return self.status in ("applied", "adopted")


class Replay:
    """The replay of `selection`, which `worker` applies. Create one with `open_replay`."""

    def __init__(self, worker: InProcessWorker, selection: DeadLetterSelection) -> None:
        self._worker = worker
        self._database = database = worker.ledger.database
        self._is_bulk = not selection.ids
        # A repeated replay of named dead letters adopts those that the first one resolved.
        self._filter = resolve_selection(database, selection, include_resolved=not self._is_bulk)
        self._ambiguous_subjects = (
            dead_letters.find_ambiguous_subjects(database) if self._is_bulk else set()
        )
        self.dead_letter_count = dead_letters.count_dead_letters(database, self._filter)
        """The number of selected dead letters, including those that will be skipped."""

    @property
    def needs_confirmation(self) -> bool:
        """Whether it affects dead letters that the operator did not name by id."""
        return self._is_bulk and self.dead_letter_count > 0

    def iter_outcomes(self, *, dry_run: bool = False) -> Iterator[ReplayOutcome]:
        """Replay the selected dead letters, oldest first, and wake the producers that wait.

        With `dry_run`, predict the outcomes and write nothing. An interrupted replay can be
        repeated.
        """
        database, start_time = self._database, fetch_database_time(self._database)
        ledger = ReplayLedger(self._worker.ledger, is_bulk=self._is_bulk)
        selected = dead_letters.iter_dead_letters(database, self._filter)
        with ledger.begin_dry_run() if dry_run else nullcontext(ledger.apply_all) as apply_all:
            for batch in iter_batches(selected, lambda dead_letter: dead_letter.size):
                outcomes, results = self._replay_batch(batch, apply_all)
                if not dry_run:
                    resolved_ids = [item.dead_letter_id for item in outcomes if item.is_resolved]
                    dead_letters.resolve_by_id(database, resolved_ids)
                    self._worker.publish_wake_ups(results)
                yield from outcomes
        if not dry_run:
            dead_letters.resolve_duplicates(database, start_time)

    def _replay_batch(
        self, batch: Sequence[DeadLetter], apply_all: ApplyFunction
    ) -> tuple[list[ReplayOutcome], list[DeliveryResult]]:
        """Return the outcome of each of `batch` that still exists, and the ledger's results."""
        outcomes: dict[DeadLetter, ReplayOutcome] = {}
        for dead_letter in batch:
            if verdict := self._find_metadata_verdict(dead_letter):
                outcomes[dead_letter] = _build_verdict_outcome(dead_letter, verdict)
        deliveries: dict[DeadLetter, Delivery] = {}
        for dead_letter, body in self._iter_bodies(
            [item for item in batch if item not in outcomes]
        ):
            if not isinstance(body, bytes):
                outcomes[dead_letter] = _build_unresolved_outcome(
                    dead_letter, "failing", "unreadable", str(body)
                )
            elif verdict := self._find_skip_verdict(dead_letter, delivery := decode_command(body)):
                outcomes[dead_letter] = _build_verdict_outcome(dead_letter, verdict)
            else:
                deliveries[dead_letter] = delivery
        results = list(apply_all(list(deliveries.values())))
        for dead_letter, result in zip(deliveries, results, strict=True):
            outcomes[dead_letter] = _build_result_outcome(dead_letter, result)
        return [outcomes[item] for item in batch if item in outcomes], results

    def _find_metadata_verdict(self, dead_letter: DeadLetter) -> ReplayVerdict | None:
        """Return the verdict of `dead_letter`, if it is one whose body must not be loaded."""
        if not dead_letter.replayable:
            return ReplayVerdict("skipped" if self._is_bulk else "failing", "incomplete")
        if self._is_bulk and dead_letter.code == "poison":
            return ReplayVerdict("skipped", "poison")
        return None

    def _find_skip_verdict(
        self, dead_letter: DeadLetter, delivery: Delivery
    ) -> ReplayVerdict | None:
        if not self._is_bulk or isinstance(delivery, InvalidDelivery):
            return None
        is_ambiguous = (dead_letter.workspace, dead_letter.operation) in self._ambiguous_subjects
        reason = find_skip_reason(delivery.command, dead_letter.code, is_ambiguous=is_ambiguous)
        return ReplayVerdict("skipped", reason) if reason else None

    def _iter_bodies(
        self, batch: Sequence[DeadLetter]
    ) -> Iterator[tuple[DeadLetter, bytes | CorruptError | SetupError]]:
        """Yield each of `batch` that still exists, with its body or the error from loading that."""
        try:
            bodies = dead_letters.load_bodies(self._database, [item.id for item in batch])
        except (CorruptError, SetupError) as error:
            if len(batch) == 1:
                yield batch[0], error
                return
            for dead_letter in batch:
                yield from self._iter_bodies([dead_letter])
        else:
            yield from ((item, bodies[item.id]) for item in batch if item.id in bodies)


@contextmanager
def open_replay(settings: Settings, selection: DeadLetterSelection) -> Iterator[Replay]:
    """Open the ledger of `settings` for writing, and plan the replay of `selection`.

    Raises `ArgumentError` if `selection` is not explicit or has an unknown id, and `SetupError` if
    the keys or the schema would also stop a worker from starting.
    """
    selection.validate_explicit()
    worker = InProcessWorker(settings)
    with closing(worker.ledger.database):
        yield Replay(worker, selection)


def _build_result_outcome(dead_letter: DeadLetter, result: DeliveryResult) -> ReplayOutcome:
    reply = result.reply
    if isinstance(reply, Rejected):
        return ReplayOutcome(dead_letter.id, reply, "failing", reply.code, reply.message)
    assert isinstance(result, ReplayResult), "only a rejection has no verdict"
    if result.verdict.reason is None:
        return ReplayOutcome(dead_letter.id, reply, result.verdict.status)
    return _build_verdict_outcome(dead_letter, result.verdict)


def _build_verdict_outcome(dead_letter: DeadLetter, verdict: ReplayVerdict) -> ReplayOutcome:
    message = format_verdict(verdict, dead_letter.id)
    return _build_unresolved_outcome(dead_letter, verdict.status, verdict.reason, message)


def _build_unresolved_outcome(
    dead_letter: DeadLetter, status: ReplayStatus, reason: str | None, message: str
) -> ReplayOutcome:
    reply = Rejected(
        adopted=False,
        code=dead_letter.code,
        message=dead_letter.message,
        dead_letter=dead_letter.id,
    )
    return ReplayOutcome(dead_letter.id, reply, status, reason, message)

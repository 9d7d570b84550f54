"""Serving packs and staging rules on other threads, so that they delay no other read."""

import logging
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from settleq.git.packs import iter_pack_pieces
from settleq.git.reads import build_failure
from settleq.git.repository import Repository
from settleq.git.staging_rules import read_staging_rules
from settleq.internal.deadline import Deadline
from settleq.protocol.errors import UnavailableError
from settleq.protocol.reads import FetchPack, FetchRules, PackPiece, ReadFailure, ReadResponse
from settleq.protocol.values import Head

log = logging.getLogger(__name__)

MAX_TRANSFER_COUNT = 16
IDLE_TIMEOUT_SECONDS = 30.0
_CONTENDED_IDLE_TIMEOUT_SECONDS = 5.0
"""The idle timeout while no other transfer can start."""
_RULES_THREAD_COUNT = 2


class _Transfer:
    """A pack in progress. It retains one piece, in case the response with that piece is lost."""

    def __init__(self, pieces: Generator[PackPiece]) -> None:
        self.pieces = pieces
        self.idle_timer = Deadline(0)
        self.task: Future[ReadResponse] | None = None
        self._piece = PackPiece(b"")
        self._offset = 0

    @property
    def is_busy(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def is_complete(self) -> bool:
        return self._piece.is_last

    def read_piece(self, offset: int) -> ReadResponse:
        if offset == self._offset + len(self._piece.data) and not self.is_complete:
            if (piece := next(self.pieces, None)) is None:  # Git has failed.
                return _build_lost_failure()
            self._piece, self._offset = piece, offset
        self.idle_timer.reset()
        return self._piece if offset == self._offset else _build_lost_failure()


class CheckoutServer:
    """Serves checkouts of `repository`. Only one thread may call its methods.

    A `request_` or `start_` method returns the response, or None if another thread will pass it to
    `send_response`. A transfer ends when its client has been silent for `idle_timeout` seconds.
    """

    def __init__(
        self,
        repository: Repository,
        send_response: Callable[[str, ReadResponse], None],
        idle_timeout: float = IDLE_TIMEOUT_SECONDS,
    ) -> None:
        self._repository = repository
        self._send_response = send_response
        self._idle_timeout = idle_timeout
        self._pack_executor = ThreadPoolExecutor(MAX_TRANSFER_COUNT, "pack")
        self._rules_executor = ThreadPoolExecutor(_RULES_THREAD_COUNT, "rules")
        self._transfers: dict[str, _Transfer] = {}

    def request_rules(self, request: FetchRules) -> ReadResponse | None:
        """Read the repository's current rules."""
        task = self._rules_executor.submit(read_staging_rules, self._repository)
        task.add_done_callback(partial(self._respond, request.id))
        return None

    def is_started(self, request: FetchPack) -> bool:
        """Return whether the transfer of `request` has started, here or in an earlier process."""
        return request.offset > 0 or request.transfer in self._transfers

    def start_transfer(
        self, request: FetchPack, head: Head, have: Head | None
    ) -> ReadResponse | None:
        """Start the transfer of the accepted `head`, to a client with the accepted head `have`."""
        if len(self._transfers) >= MAX_TRANSFER_COUNT:
            self._end_transfers(
                lambda transfer: (
                    transfer.is_complete
                    or transfer.idle_timer.elapsed_seconds > _CONTENDED_IDLE_TIMEOUT_SECONDS
                )
            )
        if len(self._transfers) >= MAX_TRANSFER_COUNT:
            return PackPiece(b"")
        self._transfers[request.transfer] = _Transfer(
            iter_pack_pieces(self._repository.command, head, have, commit_only=request.commit_only)
        )
        return self.request_piece(request)

    def request_piece(self, request: FetchPack) -> ReadResponse | None:
        """Read the piece at the offset of `request`, whose transfer `is_started`."""
        if (transfer := self._transfers.get(request.transfer)) is None:
            return _build_lost_failure()
        if not transfer.is_busy:  # Otherwise `request` was resent.
            transfer.task = self._pack_executor.submit(transfer.read_piece, request.offset)
            transfer.task.add_done_callback(partial(self._respond, request.id))
        return None

    def end_idle_transfers(self) -> None:
        """Release the process and the retained piece of each transfer that has timed out."""
        self._end_transfers(
            lambda transfer: transfer.idle_timer.elapsed_seconds >= self._idle_timeout
        )

    def close(self) -> None:
        """End every transfer. Their clients restart them with the next owner."""
        for executor in (self._rules_executor, self._pack_executor):
            executor.shutdown()
        self._end_transfers(lambda _: True)

    def _end_transfers(self, should_end: Callable[[_Transfer], bool]) -> None:
        for transfer_id, transfer in list(self._transfers.items()):
            if not transfer.is_busy and should_end(transfer):
                self._transfers.pop(transfer_id).pieces.close()

    def _respond[R: ReadResponse](self, request_id: str, task: Future[R]) -> None:
        try:
            response: ReadResponse = task.result()
        except Exception as error:
            log.error("Serving a checkout failed: %r", error)
            response = build_failure(error)
        with suppress(UnavailableError):  # The client resends its request.
            self._send_response(request_id, response)


def _build_lost_failure() -> ReadFailure:
    return ReadFailure(
        "unknown_transfer",
        "The owner has no such `transfer` at that `offset`. Start a new one at the `offset` 0.",
    )

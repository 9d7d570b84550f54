"""What a transform receives, and what it returns."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec

from settleq.protocol import results
from settleq.protocol.commands import Admit
from settleq.protocol.entry_stream import decode_entries
from settleq.protocol.errors import NoEffectError, OperationStateError, UnsettledError
from settleq.protocol.replies import Admitted
from settleq.protocol.tools import ApplyEntry, get_tool_upload
from settleq.protocol.uploads import Upload


class Candidate(msgspec.Struct, frozen=True):
    """The return value of a transform that staged `commit` as a child of the base."""

    commit: str
    tree: str
    result: object = None


class Unchanged(msgspec.Struct, frozen=True):
    """The return value of a transform that succeeded and had nothing to change."""

    result: object = None


class Work:
    """The argument of a transform. After the transform, every use raises `OperationStateError`."""

    def __init__(
        self,
        admission: Admit,
        admitted: Admitted,
        download: Callable[[Upload], Iterable[bytes]] | None = None,
    ) -> None:
        self._download = download
        self._admission = admission
        self._admitted = admitted
        self._has_ended = False
        self._executor: ThreadPoolExecutor | None = None
        self._futures: list[Future[Any]] = []
        self._lock = threading.Lock()

    @property
    def admission(self) -> Admit:
        """The `admit` command, as the ledger recorded it."""
        self._validate_active()
        return self._admission

    @property
    def admitted(self) -> Admitted:
        """The grant, which fixes the dispatch, the base, the paths and the time."""
        self._validate_active()
        return self._admitted

    @property
    def max_result_bytes(self) -> int:
        """The size limit of the result, encoded as canonical JSON."""
        return self.admission.max_result_bytes or results.RESULT_LIMITS.max_bytes

    def iter_uploaded_entries(self) -> Iterator[tuple[ApplyEntry, Iterator[bytes]]]:
        """Yield each entry in the upload of an `Apply`, with the pieces of its content.

        The pieces are readable until the next entry. Raises `NoEffectError` if the upload is
        invalid or erased, and `UnavailableError` during an outage.
        """
        if upload := get_tool_upload(self.admission.args):
            if self._download is None:
                raise OperationStateError(
                    "This `Work` cannot download. Use that of `Operation.run`."
                )
            yield from decode_entries(self._download(upload), self._admitted.paths)

    def spawn[**P, T](self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Call `task` with `args` and `kwargs` in a thread, which is joined before settlement."""
        with self._lock:
            self._validate_active()
            self._executor = self._executor or ThreadPoolExecutor()
            future = self._executor.submit(task, *args, **kwargs)
            self._futures.append(future)
        return future

    def _validate_active(self) -> None:
        if self._has_ended:
            raise OperationStateError(
                f"The transform of operation {self._admission.operation} has ended, so its `work`"
                " is no longer valid. Admit a new operation."
            )

    def _join_tasks(self, *, transform_had_no_effect: bool) -> None:
        """Wait for every spawned task, including those that tasks spawn, and end this `Work`.

        A failed task leaves the effect uncertain and raises `UnsettledError`, unless both it and
        the transform raised `NoEffectError`: neither knows what the other did.
        """
        errors = []
        while True:
            with self._lock:
                if not self._futures:
                    self._has_ended = True
                    break
                future = self._futures.pop()
            with suppress(CancelledError):
                errors.append(future.exception())
        if self._executor:
            self._executor.shutdown()
        for error in errors:
            had_no_effect = transform_had_no_effect and isinstance(error, NoEffectError)
            if error is not None and not had_no_effect:
                raise UnsettledError(f"A spawned task raised {type(error).__name__}.") from error

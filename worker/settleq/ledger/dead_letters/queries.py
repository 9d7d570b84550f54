"""Read-only queries of dead letters."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, get_args

from msgspec import Struct
from sqlalchemy import ColumnElement, func, literal_column, select

from settleq.internal.batching import iter_batches
from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters.integrity import decrypt_verified_body
from settleq.ledger.encryption import ArtifactCipher, MissingKeyError
from settleq.ledger.key_rotation import validate_artifact_keys
from settleq.ledger.tables import dead_letters
from settleq.protocol.errors import CorruptError, RejectionCode, SetupError
from settleq.protocol.values import TimestampMicros, to_datetime

ARRIVAL_ORDER = (dead_letters.c.first_seen, dead_letters.c.id)
"""The unique sort key that orders dead letters by their first delivery."""


class DeadLetter(Struct, frozen=True):
    """A rejected delivery, without its body. The attribute names are keys of `--json` output."""

    id: str
    code: RejectionCode
    message: str
    workspace: str | None
    operation: str | None
    size: int
    digest: str
    replayable: bool
    """False if the delivery was not a command, or if only a prefix of it is stored."""
    open_ended: bool
    """Whether a replay applies at any later time: a pause, or an admission without `base` and
    `deadline`."""
    count: int
    """The number of times that the same bytes were rejected."""
    first_seen: datetime
    last_seen: datetime
    preview: str


class DeadLetterFilter(Struct, frozen=True):
    """The criteria that select unresolved dead letters. The defaults match all of them."""

    ids: Sequence[str] = ()
    workspace: str | None = None
    operation: str | None = None
    code: str | None = None
    before: TimestampMicros | None = None
    """The inclusive upper bound of `first_seen`."""
    after: TimestampMicros | None = None
    """The exclusive lower bound of `first_seen`."""
    include_resolved: bool = False

    def iter_conditions(self) -> Iterator[ColumnElement[bool]]:
        """Yield the conditions of this filter's WHERE clause."""
        columns = dead_letters.c
        # These two repeat the predicate of the partial index `dead_letters_in_order`.
        if not self.include_resolved:
            yield columns.resolved_at.is_(None)
        yield columns["count"] > literal_column("0")
        if self.ids:
            yield columns.id.in_(self.ids)
        for column, value in (
            (columns.workspace, self.workspace),
            (columns.subject, self.operation),
            (columns.code, self.code),
        ):
            if value is not None:
                yield column == value
        if self.before is not None:
            yield columns.first_seen <= self.before
        if self.after is not None:
            yield columns.first_seen > self.after


def count_dead_letters(database: Database, criteria: DeadLetterFilter) -> int:
    """Count the dead letters that match `criteria`."""
    query = select(func.count()).select_from(dead_letters).where(*criteria.iter_conditions())
    with database.begin_read() as (connection, _):
        return connection.scalar(query) or 0


def count_by_code(database: Database, workspace_id: str | None = None) -> dict[str, int]:
    """Count the unresolved dead letters of `workspace_id`, or of all workspaces, by code.

    The result has every rejection code, so that a metric drops to zero instead of disappearing.
    """
    query = (
        select(dead_letters.c.code, func.count())
        .where(*DeadLetterFilter(workspace=workspace_id).iter_conditions())
        .group_by(dead_letters.c.code)
    )
    with database.begin_read() as (connection, _):
        rows = connection.execute(query).all()
    return dict.fromkeys(get_args(RejectionCode), 0) | {row[0]: row[1] for row in rows}


def find_ambiguous_subjects(database: Database) -> set[tuple[str | None, str | None]]:
    """Return each workspace and subject whose unresolved dead letters hold different commands."""
    columns = dead_letters.c
    query = (
        select(columns.workspace, columns.subject)
        .where(*DeadLetterFilter().iter_conditions())
        .group_by(columns.workspace, columns.subject)
        .having(func.min(columns.command_digest) != func.max(columns.command_digest))
    )
    with database.begin_read() as (connection, _):
        return {(row.workspace, row.subject) for row in connection.execute(query)}


def find_deleted_ids(database: Database, ids: Collection[str]) -> set[str]:
    """Return the `ids` that no dead letter has, whether resolved or not."""
    query = select(dead_letters.c.id).where(dead_letters.c.id.in_(ids))
    with database.begin_read() as (connection, _):
        return set(ids).difference(connection.scalars(query))


def iter_dead_letters(database: Database, criteria: DeadLetterFilter) -> Iterator[DeadLetter]:
    """Yield the dead letters that match `criteria`, in order of first delivery.

    If a dead letter's key is missing, its `preview` says so. Raises `SetupError` if a configured
    artifact key is wrong.
    """
    validate_artifact_keys(database)
    columns = [column for column in dead_letters.c if column.name != "body"]
    query = select(*columns).where(*criteria.iter_conditions())
    for row in database.iter_rows(query, *ARRIVAL_ORDER):
        yield _build_dead_letter(database.cipher, row)


def iter_batches_with_bodies(
    database: Database, criteria: DeadLetterFilter
) -> Iterator[list[tuple[DeadLetter, bytes]]]:
    """Yield the dead letters that match `criteria` with their bodies, in batches of bounded size.

    A dead letter that is deleted concurrently is skipped. Raises the errors of `iter_dead_letters`
    and `load_bodies`.
    """
    matches = iter_dead_letters(database, criteria)
    for batch in iter_batches(matches, lambda dead_letter: dead_letter.size):
        bodies = load_bodies(database, [dead_letter.id for dead_letter in batch])
        yield [
            (dead_letter, bodies[dead_letter.id])
            for dead_letter in batch
            if dead_letter.id in bodies
        ]


def load_bodies(database: Database, ids: Collection[str]) -> dict[str, bytes]:
    """Load the plaintext bodies of the dead letters with `ids`. Unknown ids are omitted.

    Raises `SetupError` if a body's key is missing, and `CorruptError` if a body does not match its
    digest.
    """
    query = select(*dead_letters.c["id", "key_id", "body", "size", "digest"])
    with database.begin_read() as (connection, _):
        rows = connection.execute(query.where(dead_letters.c.id.in_(ids))).all()
    return {row.id: _require_body(database.cipher, row) for row in rows}


def _build_dead_letter(cipher: ArtifactCipher, row: Any) -> DeadLetter:
    try:
        preview = (cipher.decrypt(row.key_id, row.preview, row.id) or b"").decode(errors="replace")
    except MissingKeyError as error:
        preview = f"({error})"
    return DeadLetter(
        id=row.id,
        code=row.code,
        message=row.message,
        workspace=row.workspace,
        operation=row.subject,
        size=row.size,
        digest=row.digest,
        replayable=row.replayable,
        open_ended=row.open_ended,
        count=row._mapping["count"],  # `row.count` is the method of a sequence.
        first_seen=to_datetime(row.first_seen),
        last_seen=to_datetime(row.last_seen),
        preview=preview,
    )


def _require_body(cipher: ArtifactCipher, row: Any) -> bytes:
    try:
        body = decrypt_verified_body(cipher, row)
    except MissingKeyError as error:
        raise SetupError(f"Dead letter {row.id} cannot be read: {error}.") from None
    if body is None:
        raise CorruptError(
            f"The body of dead letter {row.id} does not match its digest. Resend its command."
        )
    return body

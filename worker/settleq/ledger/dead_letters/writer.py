"""Record rejected deliveries as dead letters, and mark dead letters as resolved."""

from collections import Counter
from collections.abc import Collection, Sequence

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection

from settleq.core.previews import build_preview, redact_text
from settleq.core.subjects import build_stored_subject, get_command_subject
from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters.integrity import compute_dead_letter_id
from settleq.ledger.encryption import ArtifactCipher
from settleq.ledger.tables import dead_letters
from settleq.protocol.commands import Admission, Admit, Pause, Store
from settleq.protocol.deliveries import (
    DEAD_LETTER_PREFIX_BYTES,
    InvalidDelivery,
    ValidatedCommand,
    parse_leading_fields,
)
from settleq.protocol.values import TimestampMicros, is_valid_name


class _PartialCommand(Struct):
    """The fields that give the subject of a command that failed validation."""

    type: str | None = None
    operation: str | None = None
    id: str | None = None


def record_dead_letters(
    database: Database,
    connection: Connection,
    deliveries: Sequence[InvalidDelivery],
    now: TimestampMicros,
) -> None:
    """Upsert a dead letter for each of `deliveries`, in the transaction of `connection`.

    A redelivery increments the count of the existing dead letter, replaces its code and message,
    and marks it as unresolved.
    """
    if not deliveries:
        return
    ids = [compute_dead_letter_id(delivery) for delivery in deliveries]
    delivery_counts = Counter(ids)
    rows: dict[str, dict[str, object]] = {}
    for index, (dead_letter_id, delivery) in enumerate(zip(ids, deliveries, strict=True)):
        # The whole batch shares `now`. One microsecond for each delivery preserves their order.
        timestamp = now + index
        previous_row = rows.get(dead_letter_id)
        rows[dead_letter_id] = {
            **_build_delivery_columns(delivery, dead_letter_id, database.cipher),
            "count": delivery_counts[dead_letter_id],
            "first_seen": previous_row["first_seen"] if previous_row else timestamp,
            "last_seen": timestamp,
        }
    insert = database.build_insert(dead_letters)
    upsert = insert.on_conflict_do_update(
        index_elements=[dead_letters.c.id],
        set_={
            "code": insert.excluded["code"],
            "message": insert.excluded["message"],
            "last_seen": insert.excluded["last_seen"],
            "count": dead_letters.c["count"] + insert.excluded["count"],
            "resolved_at": None,
        },
    )
    # Rows are locked in id order, so that two workers cannot deadlock.
    connection.execute(upsert, [rows[dead_letter_id] for dead_letter_id in sorted(rows)])


def resolve_by_command(
    connection: Connection, accepted_commands: Sequence[ValidatedCommand], now: TimestampMicros
) -> None:
    """Resolve every dead letter that contains one of `accepted_commands`.

    Commands match by canonical digest, which covers the workspace but not the JSON encoding or
    the proof.
    """
    if accepted_commands:
        digests = {command.digest for command in accepted_commands}
        _mark_resolved(connection, now, dead_letters.c.command_digest.in_(digests))


def resolve_by_id(database: Database, ids: Collection[str]) -> None:
    """Resolve the dead letters with `ids`, in a new transaction."""
    if ids:
        with database.begin_write() as (connection, clock):
            _mark_resolved(connection, clock(), dead_letters.c.id.in_(ids))


def _mark_resolved(
    connection: Connection, now: TimestampMicros, condition: ColumnElement[bool]
) -> None:
    update = dead_letters.update().where(dead_letters.c.resolved_at.is_(None), condition)
    connection.execute(update.values(resolved_at=now))


def _build_delivery_columns(
    delivery: InvalidDelivery, dead_letter_id: str, cipher: ArtifactCipher
) -> dict[str, object]:
    request = delivery.validated_command
    subject = get_command_subject(request.command) if request else _parse_subject(delivery)
    return {
        "id": dead_letter_id,
        "code": delivery.code,
        "message": delivery.message,
        "workspace": delivery.workspace,
        "subject": subject or None,
        "command_digest": request.digest if request else None,
        "size": delivery.size,
        "digest": delivery.digest,
        "replayable": delivery.replayable,
        "open_ended": _is_open_ended(delivery),
        "key_id": cipher.current_key_id,
        "preview": cipher.encrypt(_build_delivery_preview(delivery).encode(), dead_letter_id),
        "body": cipher.encrypt(delivery.text, dead_letter_id),
    }


def _build_delivery_preview(delivery: InvalidDelivery) -> str:
    if delivery.validated_command is None:
        return redact_text(delivery.text[:DEAD_LETTER_PREFIX_BYTES].decode(errors="replace"))
    command = delivery.validated_command.command
    if isinstance(command, Admit | Store):
        return build_preview(command)
    return str(command.__struct_config__.tag)


def _parse_subject(delivery: InvalidDelivery) -> str | None:
    """Parse the subject of a `delivery` that failed validation, or return None if it has none.

    The subject is stored so that erasing it also deletes this dead letter.
    """
    if delivery.workspace is None:
        return None
    try:
        if delivery.code == "poison":  # It may be a prefix, and decoding it may crash this worker.
            command = msgspec.convert(parse_leading_fields(delivery.text), _PartialCommand)
        else:  # It has a workspace, so it is known to be a JSON object of bounded depth.
            command = msgspec.json.decode(delivery.text, type=_PartialCommand)
    except msgspec.DecodeError, ValueError:
        return None
    is_store = command.type == "store"
    subject_id = command.id if is_store else command.operation
    if subject_id is None or not is_valid_name(subject_id.replace(":", "-")):
        return None
    return build_stored_subject(subject_id) if is_store else subject_id


def _is_open_ended(delivery: InvalidDelivery) -> bool:
    if delivery.validated_command is None:
        return delivery.code == "poison"  # It was never decoded, so it may be any command.
    command = delivery.validated_command.command
    if isinstance(command, Admission):
        return not (command.base or command.deadline)
    return isinstance(command, Pause)  # The client that had the token no longer waits to unpause.

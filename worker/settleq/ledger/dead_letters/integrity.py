"""The id of a dead letter, and the integrity check of its stored row."""

from typing import Any

from settleq.ledger.encryption import ArtifactCipher, MissingKeyError
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import MAX_COMMAND_BYTES
from settleq.protocol.deliveries import PREFIX_DIGEST_LABEL, InvalidDelivery

_ID_LENGTH = 24


def compute_dead_letter_id(delivery: InvalidDelivery) -> str:
    """Compute the id of the dead letter for `delivery`. A redelivery has the same id."""
    return _compute_id(delivery.replayable, delivery.digest)


def decrypt_verified_body(cipher: ArtifactCipher, row: Any) -> bytes | None:
    """Return the plaintext body of the `dead_letters` row `row`, or None if it is corrupt.

    Raises `MissingKeyError` if `cipher` lacks the row's key.
    """
    body = cipher.decrypt(row.key_id, row.body, row.id)
    # An oversized or large poison delivery is stored as a prefix, but its digest covers all of it.
    if body is None or row.size > MAX_COMMAND_BYTES or row.digest.startswith(PREFIX_DIGEST_LABEL):
        return body
    return body if compute_digest(body) == row.digest else None


def is_row_intact(cipher: ArtifactCipher, row: Any) -> bool:
    """Return whether the id and the body of the `dead_letters` row `row` match its digest.

    A body whose key `cipher` lacks cannot be checked, and counts as intact.
    """
    if _compute_id(row.replayable, row.digest) != row.id:
        return False
    try:
        return decrypt_verified_body(cipher, row) is not None
    except MissingKeyError:
        return True


def _compute_id(replayable: bool, digest: str) -> str:
    return compute_digest(f"{replayable} {digest}".encode())[:_ID_LENGTH]

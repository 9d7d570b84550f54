"""Re-encrypting stored bodies with the current artifact key, so that older keys can be retired."""

from msgspec import Struct

from settleq.admin.progress import ProgressCallback, ignore_progress
from settleq.ledger import key_rotation
from settleq.ledger.backends.base import Database


class ResealResult(Struct, frozen=True):
    """The outcome of `reseal_bodies`."""

    key_id: str
    resealed_count: int
    failed_count: int
    """The number of rows that could not be decrypted: a key is missing, or a body is corrupt."""


def reseal_bodies(
    database: Database, on_progress: ProgressCallback = ignore_progress
) -> ResealResult:
    """Encrypt every body in `database` with its first artifact key.

    An interrupted call can be repeated. Raises `SetupError` if no key is set, or if one is wrong.
    """
    resealed_count = failed_count = 0
    for batch_resealed_count, batch_failed_count in key_rotation.reseal_bodies(database):
        resealed_count += batch_resealed_count
        failed_count += batch_failed_count
        on_progress(batch_resealed_count)
    return ResealResult(str(database.cipher.current_key_id), resealed_count, failed_count)

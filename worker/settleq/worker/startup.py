"""Opening of a ledger for writing, and its validation before the first write."""

import logging

from settleq.ledger import key_rotation, schema
from settleq.ledger.backends.base import DEFAULT_TIMEOUTS, DatabaseTimeouts
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.ledger import Ledger
from settleq.settings import Settings

log = logging.getLogger(__name__)


def open_ledger(settings: Settings, timeouts: DatabaseTimeouts = DEFAULT_TIMEOUTS) -> Ledger:
    """Return the ledger that `settings` name, with `timeouts` on its database.

    Raises `SetupError` if the database URL or a key is invalid.
    """
    return Ledger(
        connect_database(settings.database_url, settings.load_artifact_keys(), timeouts),
        settings.load_owner_keys(),
    )


def validate_ledger(ledger: Ledger) -> None:
    """Validate the schema of `ledger`, register its artifact key, and warn of missing keys.

    Raises `SetupError` if the schema or a key does not match, and `UnavailableError` if the
    database is unreachable.
    """
    schema.validate_schema(ledger.database)
    for key_id in key_rotation.register_artifact_key(ledger.database):
        log.warning("The artifact key %s is not set, so its artifacts cannot be decrypted.", key_id)

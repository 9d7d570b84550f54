"""The ledger harness, and the helpers that tests of the rules and of the ledger share."""

from contextlib import contextmanager, suppress
from hashlib import sha256

import sqlalchemy

from settleq.ledger import dead_letters, schema, tables
from settleq.ledger.audit.rebuild import rebuild_projections
from settleq.ledger.audit.verify import verify_ledger
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.encryption import ArtifactCipher
from settleq.ledger.erasure import Eraser
from settleq.ledger.ledger import Ledger
from settleq.ledger.views.fact_log import flatten_log_entry, iter_log_entries
from settleq.protocol.decoding import decode_command
from settleq.protocol.proofs import Keyring
from tests.support.commands import (
    KEYS,
    build_admit,
    build_get,
    build_open,
    build_settle,
    convert_to_json,
    encode_json,
)

HOUR_SECONDS = 3600
NOT_ADMITTED = {
    "dispatch": "none",
    "base": {"commit": "0" * 40},
    "paths": ["a.txt"],
    "profile": "sha256:" + "0" * 64,
}
"""A placeholder for the `admitted` reply of an operation that was never granted."""
_MAX_SWEEP_COUNT = 20


def summarize_reply(reply):
    """Return the status of `reply`, then its code and `adopted` where they apply."""
    words = reply["status"], reply.get("code"), "adopted" if reply["adopted"] else None
    return " ".join(filter(None, words))


def send_and_summarize(ledger, *commands):
    """Send `commands` as one batch, and return the summary of each reply."""
    return [summarize_reply(reply) for reply in ledger.send_batch(*commands)]


def build_queued_admissions(operations, workspace="w", **fields):
    """Return commands that open `workspace` and admit `operations`: one holder, then waiters."""
    admissions = (build_admit(operation_id, workspace, **fields) for operation_id in operations)
    return [build_open(workspace), *admissions]


def build_settlement(ledger, operation, workspace="w", **options):
    """Return a signed settlement of `operation`, with the dispatch that `ledger` has for it."""
    reply = ledger.send(build_get(operation, workspace))
    admitted = reply if "dispatch" in reply else NOT_ADMITTED
    return build_settle(operation, admitted, workspace, **options)


def shift_clock(ledger, seconds):
    """Add `seconds` to the database clock of `ledger`, so that no test waits for a deadline."""
    start_transaction = ledger.database.start_transaction

    def start_shifted_transaction(*arguments, **options):
        transaction = start_transaction(*arguments, **options)
        return transaction._replace(clock=lambda: transaction.clock() + seconds * 1_000_000)

    ledger.database.start_transaction = start_shifted_transaction


def sweep_all(ledger):
    """Sweep until nothing expires, and return each wake-up as (workspace, operation, status)."""
    wake_ups = []
    for _ in range(_MAX_SWEEP_COUNT):
        if (wake_ups_by_workspace := ledger.instance.sweep_waiters()) is None:
            return wake_ups
        wake_ups += [
            (workspace_id, wake_up.operation, wake_up.status)
            for workspace_id, workspace_wake_ups in wake_ups_by_workspace.items()
            for wake_up in workspace_wake_ups
        ]
    raise AssertionError(f"waiters are still expired after {_MAX_SWEEP_COUNT} sweeps")


def dump_tables(ledger, *table_names):
    """Return the set of rows of each of `table_names`, by default of every table."""
    with ledger.database.begin_read() as (connection, _):
        return {
            name: {tuple(row) for row in connection.execute(tables.metadata.tables[name].select())}
            for name in table_names or tables.metadata.tables
        }


def erase_subjects(ledger, *subjects):
    """Erase `subjects` of the workspace `w`, and their stored inputs, in one transaction."""
    subject_keys = [("w", subject) for subject in subjects]
    Eraser(ledger.database, "admin").erase_subjects(subject_keys, with_stored=True)
    ledger.database.purge_deleted_data()


def make_artifact_key(key_id, seed=None):
    """Return an `id:secret` entry whose secret is derived from `seed`, by default `key_id`."""
    return f"{key_id}:{sha256((seed or key_id).encode()).hexdigest()}"


def use_artifact_keys(ledger, *keys):
    """Make `ledger` behave like a process that was started with the artifact `keys`."""
    ledger.database.cipher = ArtifactCipher(",".join(keys))
    ledger.instance = Ledger(ledger.database, Keyring.parse(KEYS))


def find_files_containing(directory, pattern, *byte_strings):
    """Return the name of each file that matches `pattern`, once per string that it contains."""
    file_names = []
    for path in directory.glob(pattern):
        with suppress(IsADirectoryError, FileNotFoundError):
            content = path.read_bytes()
            file_names += [path.name for byte_string in byte_strings if byte_string in content]
    return file_names


class LedgerHarness:
    """A migrated ledger that takes commands as dicts or bytes, and returns replies as dicts."""

    def __init__(self, url, keys=KEYS, artifact_keys="", *, migrate=True):
        self.url = url
        self.database = connect_database(url, artifact_keys)
        if migrate:
            schema.migrate_schema(self.database)
        self.instance = Ledger(self.database, Keyring.parse(keys))

    def close(self):
        self.database.close()

    def apply_commands(self, *commands):
        """Apply `commands`, and return their `DeliveryResult`s."""
        deliveries = [decode_command(encode_json(command)) for command in commands]
        return list(self.instance.apply_all(deliveries))

    def apply_dry_run(self, batches):
        """Yield the predicted results of `batches`. Each sees the effects of the earlier ones."""
        with self.instance.begin_dry_run() as predict_all:
            for deliveries in batches:
                yield from predict_all(deliveries)

    def send_batch(self, *commands):
        return [convert_to_json(result.reply) for result in self.apply_commands(*commands)]

    def send(self, command):
        return self.send_batch(command)[0]

    def list_log_entries(self, workspace="w"):
        """Return the facts of `workspace` as the objects that `settleq log --json` prints."""
        return list(map(flatten_log_entry, iter_log_entries(self.database, workspace)))

    def list_dead_letters(self):
        return list(dead_letters.iter_dead_letters(self.database, dead_letters.DeadLetterFilter()))

    def verify(self):
        """Verify the ledger, and return the findings."""
        return [*result.findings for result in verify_ledger(self.database)]

    def rebuild(self):
        """Rebuild the projections, and return the findings."""
        return [*result.findings for result in rebuild_projections(self.database)]

    def execute_sql(self, statement, **parameters):
        """Execute `statement` in its own transaction, and return its rows if it has a result."""
        with self.database.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), parameters)
            return result.all() if result.returns_rows else None

    def execute_unchecked_sql(self, statement, **parameters):
        """Execute `statement` with triggers and foreign keys disabled. It must change a row."""
        with self._begin_without_constraints() as connection:
            row_count = connection.execute(sqlalchemy.text(statement), parameters).rowcount
        assert row_count, "the statement changed no row"

    @contextmanager
    def _begin_without_constraints(self):
        with self.database.engine.begin() as connection:
            execute = connection.exec_driver_sql
            if connection.dialect.name == "postgresql":
                execute("SET LOCAL session_replication_role = replica")
                yield connection
                return
            triggers = execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").all()
            execute("PRAGMA foreign_keys = OFF")
            execute("BEGIN IMMEDIATE")
            for trigger_name, _ in triggers:
                execute(f"DROP TRIGGER {trigger_name}")
            yield connection
            for _, create_statement in triggers:
                execute(create_statement)
            execute("COMMIT")
            execute("PRAGMA foreign_keys = ON")

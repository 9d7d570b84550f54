"""Verify the schema, facts, projections, artifacts and dead letters of a ledger."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection, func, select

from settleq.core import facts
from settleq.internal.batching import iter_batches
from settleq.ledger import schema, tables
from settleq.ledger.audit.artifacts import EvidenceVerifier
from settleq.ledger.audit.findings import ALL_WORKSPACES, AuditResult, Finding
from settleq.ledger.audit.replay import PAGE_SIZE, iter_workspace_pages, replay_workspaces
from settleq.ledger.backends.base import Database
from settleq.ledger.dead_letters import is_row_intact
from settleq.ledger.key_rotation import ENCRYPTED_COLUMNS, validate_artifact_keys
from settleq.ledger.reader import load_store_id
from settleq.protocol.errors import CorruptError
from settleq.protocol.text import quote_truncated


def verify_ledger(database: Database) -> Iterator[AuditResult]:
    """Verify `database` without writing to it, and yield partial results as they are available.

    Each page of workspaces is read in its own snapshot, so workers can run concurrently.
    Corruption is reported in the findings. Raises `SetupError` if an artifact key is wrong.
    """
    if differences := schema.list_differences(database):
        yield AuditResult(
            findings=[Finding(ALL_WORKSPACES, "schema", difference) for difference in differences]
        )
        if not schema.is_readable(database):
            return
    validate_artifact_keys(database)
    with database.begin_read() as (connection, _):
        store_findings = list(_verify_store_id(connection))
        key_findings = list(_verify_key_ids(connection))
    if findings := [*store_findings, *key_findings, *_verify_dead_letters(database)]:
        yield AuditResult(findings=findings)
    if not store_findings:  # Every hash chain starts from the store id.
        yield from _verify_workspaces(database)


def _verify_workspaces(database: Database) -> Iterator[AuditResult]:
    """Replay the facts of every workspace, and verify its projections and its evidence."""
    corrupt_workspace_ids: set[str] = set()
    with database.begin_read() as (connection, _):
        evidence_verifier = EvidenceVerifier(database, connection)
    for workspace_ids in iter_workspace_pages(database):
        with database.begin_read() as (connection, _):
            on_fact = partial(evidence_verifier.add_fact, connection)
            replays = replay_workspaces(database, connection, workspace_ids, on_fact)
            evidence_result = evidence_verifier.collect_result(connection)
        corrupt_workspace_ids.update(replay.workspace.id for replay in replays if replay.corruption)
        result = AuditResult(
            workspace_count=len(workspace_ids),
            fact_count=sum(replay.position for replay in replays),
            findings=[*replay.list_findings() for replay in replays],
        )
        result.merge(evidence_result)
        yield result
    if findings := evidence_verifier.list_orphan_findings(corrupt_workspace_ids):
        yield AuditResult(findings=findings)


def _verify_store_id(connection: Connection) -> Iterator[Finding]:
    """Report a store id that is missing, or from which none of the sampled hash chains starts."""
    try:
        store_id = load_store_id(connection)
    except CorruptError as error:
        yield Finding(ALL_WORKSPACES, "store", str(error))
        return
    chain_roots = set()
    first_facts = select(*tables.facts.c["id", "body"]).where(tables.facts.c.position == 1)
    for fact_id, body in connection.execute(first_facts.limit(PAGE_SIZE)):
        with suppress(CorruptError):  # The replay of its workspace reports it.
            chain_roots.add(facts.decode_fact(fact_id, body).previous_id)
    if chain_roots and store_id not in chain_roots:
        problem = "the store id does not match the id that the hash chains of the facts start from"
        yield Finding(ALL_WORKSPACES, "store", problem)


def _verify_key_ids(connection: Connection) -> Iterator[Finding]:
    """Report each key that encrypts a body but is not registered in `artifact_keys`.

    Without that row, a worker could start with a wrong key or with no key.
    """
    registered_key_ids = select(tables.artifact_keys.c.id)
    for table in ENCRYPTED_COLUMNS:
        column = table.c.key_id
        query = select(column).where(column.is_not(None), column.not_in(registered_key_ids))
        for key_id in connection.scalars(query.distinct()):
            problem = (
                f"{table.name} uses the key {quote_truncated(key_id)}, which is not in"
                " artifact_keys"
            )
            yield Finding(ALL_WORKSPACES, "keys", problem)


def _verify_dead_letters(database: Database) -> Iterator[Finding]:
    table = tables.dead_letters
    body_sizes = database.iter_rows(select(table.c.id, func.length(table.c.body)), table.c.id)
    for batch in iter_batches(body_sizes, lambda row: row[-1]):
        query = table.select().where(table.c.id.in_([row.id for row in batch]))
        with database.begin_read() as (connection, _):
            rows = connection.execute(query).all()
        for row in rows:
            if not is_row_intact(database.cipher, row):
                problem = f"dead letter {quote_truncated(row.id)} is altered"
                yield Finding(row.workspace or ALL_WORKSPACES, "dead letters", problem)

"""Dead letters: rejected deliveries, stored with their bytes for inspection and replay.

A worker records a dead letter in the transaction that rejects its delivery, and resolves it when
the same command is accepted. Operators query and delete dead letters. No fact refers to one, so
deleting one never changes the outcome of a command.
"""

from settleq.ledger.dead_letters.deletion import (
    delete_by_subject,
    delete_resolved,
    purge_dead_letters,
)
from settleq.ledger.dead_letters.duplicates import resolve_duplicates
from settleq.ledger.dead_letters.integrity import compute_dead_letter_id, is_row_intact
from settleq.ledger.dead_letters.queries import (
    DeadLetter,
    DeadLetterFilter,
    count_by_code,
    count_dead_letters,
    find_ambiguous_subjects,
    find_deleted_ids,
    iter_batches_with_bodies,
    iter_dead_letters,
    load_bodies,
)
from settleq.ledger.dead_letters.writer import (
    record_dead_letters,
    resolve_by_command,
    resolve_by_id,
)

__all__ = [
    "DeadLetter",
    "DeadLetterFilter",
    "compute_dead_letter_id",
    "count_by_code",
    "count_dead_letters",
    "delete_by_subject",
    "delete_resolved",
    "find_ambiguous_subjects",
    "find_deleted_ids",
    "is_row_intact",
    "iter_batches_with_bodies",
    "iter_dead_letters",
    "load_bodies",
    "purge_dead_letters",
    "record_dead_letters",
    "resolve_by_command",
    "resolve_by_id",
    "resolve_duplicates",
]

"""Rendering a fact log entry as one line of text."""

from settleq.admin.fact_log import LogEntry
from settleq.cli.output import format_timestamp
from settleq.core import facts
from settleq.protocol.commands import Successor


def format_log_entry(entry: LogEntry) -> str:
    """Return the position, time, type, subject and summary of `entry` as columns."""
    subject = entry.event.subject if isinstance(entry.event, facts.Stored) else entry.operation_id
    return (
        f"{entry.position:>6}  {format_timestamp(entry.at)}  {entry.type:<9}  {subject or '-'}"
        f"  {_format_summary(entry)}"
    )


def _format_summary(entry: LogEntry) -> str:
    event = entry.event
    head = f"revision {entry.head.revision} {entry.head.commit[:12]}"
    match event:
        case facts.Requested() | facts.Stored():
            first_path, *other_paths = event.input.paths or ["."]  # No paths is the whole tree.
            suffix = f" and {len(other_paths)} more" if other_paths else ""
            return f"{first_path}{suffix}  {entry.preview}"
        case facts.Settled():
            kind = str(event.outcome.__struct_config__.tag)
            if event.recovery:
                return f"{kind}, recovered by {event.recovery.actor}: {event.recovery.reason}"
            return head if isinstance(event.outcome, Successor) else kind
        case facts.Erased():
            return f"{event.subject}, by {event.actor}"
        case facts.Transitioned():
            suffix = f": {event.refusal}" if event.refusal else ""
            return f"{event.action} {event.episode}{suffix}"
        case facts.Moved():
            return f"{event.kind}, {head}"
        case facts.Refused():
            return event.code
        case _:
            return head

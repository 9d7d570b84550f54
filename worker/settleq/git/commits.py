"""The encoding of Git commit objects.

A candidate commit is a pure function of its admission, so every run produces the same commit id.
"""

import re
from collections.abc import Mapping

from settleq.protocol.commands import Admit
from settleq.protocol.replies import Admitted
from settleq.protocol.text import CONTROL_CHARACTER

_EMAIL_ADDRESS = "settleq@settleq.invalid"
_RESERVED_LINE_START = re.compile(r"^(?=settleq-|---|.*- >8 -)", re.IGNORECASE | re.MULTILINE)
"""A line that Git would parse as a settleq trailer, or as the end of the commit message."""


def encode_candidate_commit(
    tree_id: str, admission: Admit, admitted: Admitted, message: str
) -> bytes:
    """Encode the commit of `tree_id` for `admission`, with the base of `admitted` as its parent."""
    return encode_commit(
        tree_id,
        parent_ids=[admitted.base.commit],
        actor=admission.actor or "",
        timestamp=int(admitted.admitted_at.timestamp()),
        message=message,
        trailers={
            "Workspace": admission.workspace,
            "Operation": admission.operation,
            "Dispatch": admitted.dispatch,
            "Episode": admission.episode,
        },
    )


def encode_commit(
    tree_id: str,
    parent_ids: list[str],
    actor: str,
    timestamp: int,
    message: str,
    trailers: Mapping[str, str | None],
) -> bytes:
    """Encode a commit of `tree_id` on `parent_ids`, authored by `actor` at the Unix `timestamp`.

    `actor` and `message` are untrusted, and are sanitized. Each item of `trailers` that has a value
    becomes a `Settleq-KEY: VALUE` trailer.
    """
    message = _replace_control_characters(message.replace("\r\n", "\n"))
    lines = [
        f"tree {tree_id}",
        *(f"parent {parent_id}" for parent_id in parent_ids),
        f"author {_format_author_name(actor)} <{_EMAIL_ADDRESS}> {timestamp} +0000",
        f"committer settleq <{_EMAIL_ADDRESS}> {timestamp} +0000",
        "",
        _RESERVED_LINE_START.sub(" ", message),  # Git gives an indented line no special meaning.
        "",
        *(f"Settleq-{key}: {value}" for key, value in trailers.items() if value),
        "",
    ]
    return "\n".join(lines).encode(errors="replace")


def _format_author_name(actor: str) -> str:
    author_name = re.sub("[<>\t\n]", " ", _replace_control_characters(actor)).strip()
    # Git cannot rebase or cherry-pick a commit whose author name has only these characters.
    return author_name if author_name.strip(".,:;\"'\\ ") else "settleq"


def _replace_control_characters(text: str) -> str:
    return CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in "\t\n" else "\ufffd", text)

"""The identifier types, format constraints and timestamps that commands and replies share."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, NewType

import msgspec
from msgspec import Meta

WorkspaceId = NewType("WorkspaceId", str)
OwnerId = NewType("OwnerId", str)
RepositoryId = NewType("RepositoryId", str)
OperationId = NewType("OperationId", str)
CommitId = NewType("CommitId", str)
TreeId = NewType("TreeId", str)
FactId = NewType("FactId", str)
ProfileId = NewType("ProfileId", str)
Digest = NewType("Digest", str)
"""A SHA-256 in lowercase hex."""
TimestampMicros = NewType("TimestampMicros", int)
"""Microseconds since the Unix epoch."""


def _build_format(pattern: str, description: str) -> Meta:
    """Build a constraint that a whole string matches `pattern`. Errors show `description`."""
    # In Python, a bare `$` also matches before a trailing newline.
    return Meta(pattern=f"^(?:{pattern})$(?!\\n)", description=description)


NAME_FORMAT = _build_format(
    "[A-Za-z0-9][A-Za-z0-9._-]{0,127}", "1 to 128 of A-Za-z0-9._-, starting with a letter or digit"
)
ID_FORMAT = _build_format(
    "[A-Za-z0-9][A-Za-z0-9._:-]{0,127}",
    "1 to 128 of A-Za-z0-9._:-, starting with a letter or digit",
)
OBJECT_ID_FORMAT = _build_format("[0-9a-f]{40}", "a SHA-1 object id: 40 lowercase hex digits")
EXPECTATION_FORMAT = _build_format(
    "(?:(?:100644|100755|120000|160000):)?[0-9a-f]{40}|absent|any",
    'MODE:ID, a blob id, "absent" or "any"',
)
FACT_ID_FORMAT = _build_format("[ -~]{1,256}", "a fact id from a reply")
PROFILE_ID_FORMAT = _build_format("sha256:[0-9a-f]{64}", "sha256: and 64 lowercase hex digits")
DIGEST_FORMAT = _build_format("[0-9a-f]{64}", "a SHA-256: 64 lowercase hex digits")
TIME_FORMAT = _build_format(
    "[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt][0-9]{2}:[0-9]{2}:[0-9]{2}(?:\\.[0-9]{1,32})?"
    "(?:[Zz]|[+-][0-9]{2}:[0-9]{2})",
    "an RFC 3339 time with an offset, such as 2030-01-31T12:00:00Z",
)
FORMATS = (
    NAME_FORMAT,
    ID_FORMAT,
    OBJECT_ID_FORMAT,
    EXPECTATION_FORMAT,
    FACT_ID_FORMAT,
    PROFILE_ID_FORMAT,
    DIGEST_FORMAT,
    TIME_FORMAT,
)

is_valid_name = re.compile(str(NAME_FORMAT.pattern)).match
"""Return a match if a string is a valid workspace, owner or repository name, or else None."""


class StrictStruct(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False
):
    """An immutable struct that rejects unknown fields and omits default values when encoded."""


class Head(StrictStruct, frozen=True):
    """A workspace's accepted commit, and the fact that accepted it."""

    epoch: int
    revision: int
    event: Annotated[FactId, FACT_ID_FORMAT]
    commit: Annotated[CommitId, OBJECT_ID_FORMAT]
    tree: Annotated[TreeId, OBJECT_ID_FORMAT]


_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_timestamp(time: datetime) -> TimestampMicros:
    """Convert the timezone-aware `time` to microseconds since the Unix epoch."""
    return TimestampMicros((time - _UNIX_EPOCH) // _MICROSECOND)


def to_datetime(timestamp: TimestampMicros) -> datetime:
    """Convert `timestamp` to a `datetime` in UTC."""
    return _UNIX_EPOCH + timestamp * _MICROSECOND


def parse_timestamp(text: str) -> TimestampMicros:
    """Parse `text`, which matches `TIME_FORMAT`.

    Raises `msgspec.ValidationError` if its date, time or offset is out of range.
    """
    if text[17:19] == "60":  # RFC 3339 has leap seconds, and `datetime` has none.
        return TimestampMicros(parse_timestamp(f"{text[:17]}59{text[19:]}") + 1_000_000)
    return to_timestamp(msgspec.convert(text, datetime))

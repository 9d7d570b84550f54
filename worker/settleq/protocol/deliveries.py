"""The two results of decoding a delivery: a validated command, or an invalid delivery."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from settleq.protocol.canonical_json import compute_digest, encode_canonical
from settleq.protocol.commands import COMMAND_TRAITS, MAX_COMMAND_BYTES, Command, UploadChunk
from settleq.protocol.errors import RejectedError, RejectionCode
from settleq.protocol.uploads import MAX_CHUNK_BYTES
from settleq.protocol.values import Digest, TimestampMicros, WorkspaceId, is_valid_name

DEAD_LETTER_PREFIX_BYTES = 4096
"""The number of leading bytes of an oversized delivery that its dead letter stores."""
MAX_BATCH_SIZE = 2048
"""The maximum number of deliveries in a batch. Lua limits the argument count of a Redis call."""
MAX_CRASH_COUNT = 3
"""The number of worker crashes after which a delivery is rejected as `poison`."""
PREFIX_DIGEST_LABEL = "sha1:"
"""The start of the digest of a delivery that was never read in full. Redis computes only SHA-1."""

_MAX_CHUNK_FIELD_LENGTH = 256
"""Longer than any valid id, so that truncating one never makes it valid."""

_match_leading_fields = re.compile(
    rb'(?:\s*+[{,]\s*+"\w++"\s*+:\s*+(?:"(?:[^"\\\0-\x1f]|\\.)*+"|\w++(?=\s*+[,}])))++'
).match
_match_data_key = re.compile(rb'\s*+,\s*+"data"\s*+:\s*+"').match


class ValidatedCommand(Struct, frozen=True, gc=False):
    """A command that has passed all validation that needs no ledger."""

    text: bytes
    """The bytes that were delivered."""
    command: Command
    digest: Digest
    """The digest of the canonical body, without `proof`, `deadline`, `data` or absent fields."""
    artifact: bytes = b""
    """The bytes that the ledger stores: an admission's canonical body, or a settlement's result."""
    paths: tuple[str, ...] = ()
    """The sorted paths in the tool's arguments."""
    deadline: TimestampMicros | None = None


class InvalidDelivery(Struct, frozen=True, gc=False):
    """A rejected delivery, with the data that its dead letter needs."""

    code: RejectionCode
    message: str
    text: bytes
    """The bytes that were delivered, or only a prefix if the delivery is too large to keep."""
    size: int
    """The size of the complete delivery."""
    digest: str
    """The digest of the complete delivery."""
    replayable: bool = False
    """Whether `text` is the complete command that the producer sent."""
    workspace: WorkspaceId | None = None
    is_read: bool = False
    """Whether the command is a read, which leaves no dead letter."""
    validated_command: ValidatedCommand | None = None
    """The decoded command, if it was rejected after decoding."""
    is_upload: bool = False
    """Whether the command is an `upload`, whose `data` is omitted from `text`."""

    @classmethod
    def from_error(cls, text: bytes, error: RejectedError, fields: dict[str, Any]) -> Self:
        """Build the rejection of the command `text` for `error`.

        `fields` is unvalidated JSON, so its `workspace` and `type` are used only if well formed.
        """
        if (known_fields := fields or parse_leading_fields(text)).get("type") == "upload":
            return cls.from_upload_error(error, known_fields)
        return cls._from_text(text, error, fields)

    @classmethod
    def from_upload_error(cls, error: RejectedError, fields: dict[str, Any]) -> Self:
        """Build the rejection of the `upload` that has the unvalidated `fields`, without its data.

        A gigabyte of rejected chunks would otherwise become dead letters.
        """
        identity = {
            name: value[:_MAX_CHUNK_FIELD_LENGTH]
            for name in ("type", "workspace", "operation", "digest")
            if isinstance(value := fields.get(name), str)
        }
        rejection = cls._from_text(encode_canonical(identity), error, identity)
        return replace(rejection, replayable=False, is_upload=True)

    @classmethod
    def _from_text(cls, text: bytes, error: RejectedError, fields: dict[str, Any]) -> Self:
        workspace_id: WorkspaceId | None = fields.get("workspace")
        if not (isinstance(workspace_id, str) and is_valid_name(workspace_id)):
            workspace_id = None
        command_type = fields.get("type")
        traits = COMMAND_TRAITS.get(command_type) if isinstance(command_type, str) else None
        return cls(
            error.code,
            error.message,
            text,
            size=len(text),
            digest=compute_digest(text),
            replayable=True,
            workspace=workspace_id,
            is_read=traits is not None and traits.is_read,
        )


type Delivery = ValidatedCommand | InvalidDelivery


def reject_oversized(data: bytes) -> InvalidDelivery:
    """Build the `too_large` rejection of `data`, which retains only a prefix of it."""
    if (fields := parse_leading_fields(data)).get("type") == "upload":
        message = f"`data` is over the limit of {MAX_CHUNK_BYTES} bytes. Send smaller chunks."
        return InvalidDelivery.from_upload_error(RejectedError("too_large", message), fields)
    return InvalidDelivery(
        "too_large",
        f"The command is over the limit of {MAX_COMMAND_BYTES} bytes. Split it into smaller ones.",
        data[:DEAD_LETTER_PREFIX_BYTES],
        size=len(data),
        digest=compute_digest(data),
    )


def reject_poison_prefix(prefix: bytes, crash_count: int) -> InvalidDelivery:
    """Build the `poison` rejection of the command that starts with `prefix`, without decoding it.

    The prefix is retained only if it names its workspace and its id, by which an erasure finds it.
    """
    fields = parse_leading_fields(prefix)
    rejection = InvalidDelivery.from_error(prefix, build_crash_error(crash_count), fields)
    is_identified = rejection.workspace and ("operation" in fields or "id" in fields)
    return replace(rejection, text=rejection.text if is_identified else b"", replayable=False)


def parse_leading_fields(text: bytes) -> dict[str, Any]:
    """Return the unvalidated fields before the first nested value of the command `text`.

    Only the first `DEAD_LETTER_PREFIX_BYTES` are read, so `text` may be truncated or malformed.
    """
    if match := _match_leading_fields(text, 0, DEAD_LETTER_PREFIX_BYTES):
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(match[0] + b"}", type=dict[str, Any])
    return {}


def split_chunk_data(text: bytes) -> tuple[bytes, bytes] | None:
    """Return the `upload` command `text` with an empty `data`, and the decoded chunk.

    Strict JSON parsing scans a text several times, which plain base64 does not need. Returns None
    for any other command or layout, which must then be parsed whole.
    """
    leading_fields = _match_leading_fields(text, 0, DEAD_LETTER_PREFIX_BYTES)
    data_key = leading_fields and _match_data_key(text, leading_fields.end())
    if data_key and parse_leading_fields(text).get("type") == "upload":
        with suppress(ValueError):
            start, end = data_key.end(), text.index(b'"', data_key.end())
            return text[:start] + text[end:], b64decode(memoryview(text)[start:end], validate=True)
    return None


def reject_delivery(delivery: Delivery, error: RejectedError) -> InvalidDelivery:
    """Build the rejection of `delivery` for an `error` that was detected after decoding."""
    if isinstance(delivery, InvalidDelivery):
        return replace(delivery, code=error.code, message=error.message)
    if isinstance(delivery.command, UploadChunk):
        fields = asdict(delivery.command) | {"type": "upload"}
        return replace(InvalidDelivery.from_upload_error(error, fields), validated_command=delivery)
    return InvalidDelivery(
        error.code,
        error.message,
        delivery.text,
        size=len(delivery.text),
        digest=compute_digest(delivery.text),
        replayable=True,
        workspace=delivery.command.workspace,
        is_read=delivery.command.traits.is_read,
        validated_command=delivery,
    )


def build_crash_error(crash_count: int) -> RejectedError:
    """Build the `poison` error for a delivery to which `crash_count` crashes are attributed."""
    return build_poison_error(f"{crash_count} workers died while running this delivery alone.")


def build_poison_error(cause: str) -> RejectedError:
    """Build the `poison` error for a delivery that breaks workers. `cause` is a full sentence."""
    return RejectedError(
        "poison", f"{cause} Its outcome is unknown: `get` the operation, and see the workers' logs."
    )

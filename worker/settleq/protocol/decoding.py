"""Command encoding and decoding, with all validation that needs no ledger.

Decoding has three stages: `strict_json` bounds and parses the text, msgspec converts the fields to
the command's struct type, and the `_validate_*` functions enforce what types cannot express.

A dead letter stores its message unencrypted, so a message quotes only what facts also hold in the
clear: field names, paths, ids and deadlines.
"""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from settleq.protocol import results, strict_json
from settleq.protocol.canonical_json import compute_digest, encode_canonical
from settleq.protocol.commands import (
    ADMIT_TYPES,
    COMMAND_TYPES,
    MAX_ACTOR_BYTES,
    MAX_COMMAND_BYTES,
    MAX_MESSAGE_BYTES,
    STORE_TYPES,
    Admit,
    AdmitStored,
    Command,
    Get,
    Open,
    Pause,
    Rebase,
    Rewind,
    Settle,
    Store,
    Successor,
    Undo,
    Unpause,
    UploadChunk,
)
from settleq.protocol.deliveries import (
    Delivery,
    InvalidDelivery,
    ValidatedCommand,
    reject_oversized,
    split_chunk_data,
)
from settleq.protocol.errors import RejectedError
from settleq.protocol.paths import validate_admitted_path
from settleq.protocol.results import RESULT_LIMITS
from settleq.protocol.text import quote_truncated
from settleq.protocol.tool_validation import validate_tool
from settleq.protocol.tools import MAX_FILES, get_tool_upload
from settleq.protocol.values import FORMATS, StrictStruct, TimestampMicros, parse_timestamp

# The most complex command is a settlement: its result, nested one level deep, and its paths.
_MAX_COMMAND_DEPTH = RESULT_LIMITS.max_depth + 1
_MAX_COMMAND_VALUES = RESULT_LIMITS.max_values + MAX_FILES + 32

# Longer than any length constraint, so truncating a string never makes it valid.
_TRUNCATED_STRING_LENGTH = 2 * MAX_MESSAGE_BYTES
_LARGE_COMMAND_BYTES = 32 * _TRUNCATED_STRING_LENGTH
_LONG_ERROR_PATTERN = re.compile(r"(.{120}).{20,}(.{80})", re.DOTALL)


def decode_command(text: bytes) -> Delivery:
    """Decode and validate the command in `text`.

    Invalid input raises nothing: it is returned as an `InvalidDelivery`.
    """
    if len(text) > MAX_COMMAND_BYTES:
        return reject_oversized(text)
    fields: dict[str, Any] = {}
    try:
        fields, value_count = _parse_fields(text)
        if len(text) > _LARGE_COMMAND_BYTES:
            # Fail on a truncated copy first: msgspec's error copies the offending key or value
            # several times, which is expensive for a huge one.
            _convert_fields(_truncate_strings(fields))
        command = _convert_fields(fields)
        if isinstance(command, Settle):
            return _validate_settlement(text, command, fields, value_count)
        return _validate_command(text, command)
    except RejectedError as error:
        return InvalidDelivery.from_error(text, error, fields)


def encode_command(command: StrictStruct) -> bytes:
    """Encode `command` for the wire, without validating its fields.

    Raises `RejectedError` if JSON cannot represent it, or if a settlement's result exceeds a limit.
    """
    if isinstance(command, Settle):
        command = replace(command, result=results.copy_result(command.result))
    try:
        return msgspec.json.encode(command)
    except (TypeError, ValueError) as error:
        _raise_malformed(
            f"The command cannot be encoded as JSON ({format_msgspec_error(error)})."
            " Use only valid Unicode text and JSON types."
        )


def _parse_fields(text: bytes) -> tuple[dict[str, Any], int]:
    """Return the top-level fields of `text`, and its `JsonSize.value_count`."""
    if len(text) > _LARGE_COMMAND_BYTES and (parts := split_chunk_data(text)):
        fields, value_count = _parse_fields(parts[0])
        return fields | {"data": parts[1]}, value_count
    size = strict_json.measure_json(text, _MAX_COMMAND_DEPTH, _MAX_COMMAND_VALUES)
    if size is None:
        max_depth, max_values = RESULT_LIMITS.max_depth, RESULT_LIMITS.max_values
        field_name = strict_json.find_exceeding_field(text, max_depth, max_values)
        if field_name == "result":
            raise results.build_too_complex_error()
        subject = "The command" if field_name is None else f"Field {quote_truncated(field_name)}"
        _raise_malformed(
            f"{subject} nests too deeply (over {max_depth} levels) or has over {max_values} values."
            " Check it against the schema."
        )
    fields = strict_json.parse_json(text, size, raw_field="result")
    if not isinstance(fields, dict):
        _raise_malformed("The command is not a JSON object. Send one object in each job.")
    return fields, size.value_count


def _convert_fields(fields: dict[str, Any]) -> Command:
    if fields.get("v") != 1:
        _raise_malformed(
            "`v` must be 1, the only supported protocol version. Set it, or upgrade the workers."
        )
    struct_type = _get_struct_type(fields, "type", COMMAND_TYPES)
    if struct_type is Admit:
        is_stored = fields.get("stored") is not None
        struct_type = AdmitStored if is_stored else _get_struct_type(fields, "tool", ADMIT_TYPES)
    elif struct_type is Store:
        struct_type = _get_struct_type(fields, "tool", STORE_TYPES)
    try:
        return msgspec.convert(fields, struct_type)
    except msgspec.ValidationError as error:
        _raise_malformed(f"{format_msgspec_error(error)}. Correct that field.")


def _get_struct_type(
    fields: dict[str, Any], tag_field: str, types_by_tag: Mapping[str, type[Command]]
) -> type[Command]:
    try:
        return types_by_tag[fields[tag_field]]
    except KeyError, TypeError:
        _raise_malformed(
            f"`{tag_field}` is missing or unknown. Use one of: {', '.join(types_by_tag)}."
        )


def _truncate_strings(value: Any) -> Any:
    match value:
        case str():
            return value[:_TRUNCATED_STRING_LENGTH]
        case list():
            return [_truncate_strings(item) for item in value]
        case dict():
            return {
                key[:_TRUNCATED_STRING_LENGTH]: _truncate_strings(item)
                for key, item in value.items()
            }
    return value


def format_msgspec_error(error: Exception) -> str:
    """Format `error` as short, printable text, with each regex replaced by its description."""
    message = str(error)
    for constraint in FORMATS:
        regex_clause = f"`str` matching regex {constraint.pattern!r}"
        message = message.replace(regex_clause, str(constraint.description))
    message = "".join(character if character.isprintable() else "\ufffd" for character in message)
    return _LONG_ERROR_PATTERN.sub(r"\1…\2", message)


def _validate_command(text: bytes, command: Command) -> ValidatedCommand:
    """Validate any `command` but a settlement, and compute the digest of its canonical body."""
    match command:
        case Admit() | AdmitStored() | Pause():
            if isinstance(command, Pause) and command.actor:
                _validate_actor("actor", command.actor)
            deadline = _parse_deadline(command.deadline)
            paths = _validate_input(command) if isinstance(command, Admit) else ()
            body = encode_canonical(replace(command, deadline=None))
            return ValidatedCommand(text, command, compute_digest(body), body, paths, deadline)
        case Store():
            paths = _validate_input(command)
            body = encode_canonical(command)
            return ValidatedCommand(text, command, compute_digest(body), body, paths)
        case UploadChunk():
            if compute_digest(command.data) != command.digest:
                _raise_malformed("`digest` is not the SHA-256 of the decoded `data`. Correct it.")
            body = encode_canonical(replace(command, data=msgspec.UNSET))
        case Unpause() if not command.token and not (command.dispatch and command.proof):
            _raise_malformed("`unpause` requires either `token`, or both `dispatch` and `proof`.")
        case Open() | Unpause() | Rewind() | Undo() | Rebase():
            body = encode_canonical(replace(command, proof=msgspec.UNSET))
        case Get():
            selectors = command.operation, command.holder, command.revision, command.episode
            if (selector_count := sum(map(bool, selectors))) > 1:
                _raise_malformed(
                    f"`get` sets {selector_count} of `operation`, `holder`, `revision` and"
                    " `episode`. Set at most one."
                )
            if command.edits_after is not None and command.episode is None:
                _raise_malformed("`get` sets `edits_after` without `episode`. Set both.")
            body = encode_canonical(command)
        case _:
            body = encode_canonical(command)
    return ValidatedCommand(text, command, compute_digest(body))


def _parse_deadline(deadline: str | None) -> TimestampMicros | None:
    if deadline is None:
        return None
    try:
        return parse_timestamp(deadline)
    except msgspec.ValidationError:
        _raise_malformed(
            f"`deadline` {quote_truncated(deadline)} is out of range. Check its date, time and"
            " offset."
        )


def _validate_input(command: Admit | Store) -> tuple[str, ...]:
    """Validate the actor, message and paths of `command`, and return the sorted paths."""
    if command.actor:
        _validate_actor("actor", command.actor)
    if command.message:
        _validate_text_size("message", command.message, MAX_MESSAGE_BYTES)
    if isinstance(command, Store) and get_tool_upload(command.args):
        _raise_malformed("An `upload` belongs to one operation, so it cannot be stored. Admit it.")
    return validate_tool(command.args)


def _validate_actor(field_name: str, actor: str) -> None:
    _validate_text_size(field_name, actor, MAX_ACTOR_BYTES)
    if actor.splitlines() != [actor]:
        _raise_malformed(f"`{field_name}` contains a line break. Use a single line.")


def _validate_text_size(field_name: str, text: str, max_bytes: int) -> None:
    """Enforce `max_bytes` on the UTF-8 size of `text`. msgspec's `max_length` counts characters."""
    if (size := len(text.encode())) > max_bytes:
        _raise_malformed(
            f"`{field_name}` is {size} bytes, over the limit of {max_bytes}. Shorten it."
        )


def _validate_settlement(
    text: bytes, command: Settle, fields: dict[str, Any], value_count: int
) -> ValidatedCommand:
    """Validate `command`, whose `fields` contain `value_count` values including its result."""
    if recovery := command.recovery:
        if recovery.actor:
            _validate_actor("recovery.actor", recovery.actor)
        _validate_text_size("recovery.reason", recovery.reason, MAX_MESSAGE_BYTES)
    result = bytes(command.result)
    results.validate_result_size(len(result))
    # Only the result's value count remains: `_MAX_COMMAND_DEPTH` has already bounded its depth.
    if value_count > RESULT_LIMITS.max_values:
        envelope_value_count = _count_values(fields) - 1
        if value_count - envelope_value_count > RESULT_LIMITS.max_values:
            raise results.build_too_complex_error()
    if isinstance(command.outcome, Successor):
        for path in command.outcome.paths:
            validate_admitted_path(path)
    body = encode_canonical(replace(command, proof=msgspec.UNSET))
    return ValidatedCommand(text, command, compute_digest(body), result)


def _count_values(value: object) -> int:
    """Count `value` and its descendants. The raw `result` field counts as one value."""
    match value:
        case dict():
            return 1 + sum(map(_count_values, value.values()))
        case list():
            return 1 + sum(map(_count_values, value))
    return 1


def _raise_malformed(message: str) -> NoReturn:
    raise RejectedError("malformed", message) from None

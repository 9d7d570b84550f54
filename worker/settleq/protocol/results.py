"""The limits on a settlement's `result`, and the conversion of Python objects to results."""

import math
from collections.abc import Callable
from typing import Any

from settleq.protocol.canonical_json import encode_canonical
from settleq.protocol.errors import NoEffectError, RejectedError
from settleq.protocol.profile import PROFILE
from settleq.protocol.text import quote_truncated

RESULT_LIMITS = PROFILE.result_limits

# Together, these fit the smallest `max_result_bytes` that an admission can set.
_MAX_FAILURE_CODE_BYTES = 64
_MAX_FAILURE_MESSAGE_BYTES = 900

_to_plain_str: Callable[[str], str] = str.__str__
"""Return the characters of a string, bypassing the `__str__` of a subclass such as an enum."""


def build_too_complex_error() -> RejectedError:
    """Build the `result_limit` error for a result that exceeds the depth or value limit."""
    return RejectedError(
        "result_limit",
        f"`result` nests deeper than {RESULT_LIMITS.max_depth} levels or has over"
        f" {RESULT_LIMITS.max_values} values. Send a summary, and store the rest elsewhere.",
    )


def validate_result_size(size: int, limit: int = RESULT_LIMITS.max_bytes) -> None:
    """Raise `RejectedError` with the code `result_limit` if a result's `size` exceeds `limit`.

    Both are in bytes, and `size` may be a lower bound.
    """
    if size > limit:
        raise RejectedError(
            "result_limit",
            f"`result` is at least {size} bytes, over its limit of {limit} bytes. Shorten it.",
        )


def copy_result(result: object) -> Any:
    """Deep-copy `result` to plain JSON types in one bounded traversal.

    Raises `RejectedError`: `malformed` for a value that JSON cannot represent exactly, and
    `result_limit` for a result over a limit. An encoder would silently turn NaN into null and
    integer keys into strings. A cycle exceeds the depth limit. Strings are counted in characters
    here, and decoding counts the exact bytes.
    """
    value_count = character_count = 0

    def copy_value(value: object, depth: int) -> object:
        nonlocal value_count
        value_count += 1
        if depth > RESULT_LIMITS.max_depth or value_count > RESULT_LIMITS.max_values:
            raise build_too_complex_error()
        match value:
            case str():
                return copy_string(value)
            case None | bool():
                return value
            case int():
                return int(value)
            case float() if math.isfinite(value):
                return float(value)
            case list() | tuple():
                return [copy_value(item, depth + 1) for item in value]
            case dict() | frozendict():
                return {
                    copy_string(key): copy_value(item, depth + 1) for key, item in value.items()
                }
            case float():
                raise _build_not_json_error(f"the number {value}")
        raise _build_not_json_error(f"a value of type {quote_truncated(type(value).__name__)}")

    def copy_string(value: object) -> str:
        nonlocal character_count
        if not isinstance(value, str):  # Only a key can be of another type.
            raise _build_not_json_error(f"a key of type {quote_truncated(type(value).__name__)}")
        character_count += len(value)
        validate_result_size(character_count)
        return _to_plain_str(value)

    return copy_value(result, 0)


def _build_not_json_error(description: str) -> RejectedError:
    return RejectedError(
        "malformed",
        f"`result` contains {description}. Use only dicts with string keys, lists, strings, finite"
        " numbers, booleans and None.",
    )


def truncate_json_string(text: str, max_bytes: int) -> str:
    """Return a prefix of `text` that encodes to at most `max_bytes` of JSON, excluding the quotes.

    Lone surrogates, which UTF-8 cannot encode, are replaced by `?`.
    """
    text = text[:max_bytes].encode(errors="replace").decode()
    while (size := len(encode_canonical(text)) - len('""')) > max_bytes:
        text = text[: len(text) * max_bytes // size]
    return text


def build_failure_result(failure: NoEffectError) -> dict[str, str]:
    """Convert `failure` to a result that is within the size limit of every admission."""
    return {
        "code": truncate_json_string(failure.code, _MAX_FAILURE_CODE_BYTES),
        "message": truncate_json_string(failure.message, _MAX_FAILURE_MESSAGE_BYTES),
    }

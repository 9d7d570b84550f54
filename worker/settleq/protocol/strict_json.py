"""Strict JSON parsing at a bounded cost.

`measure_json` checks the depth and the value count with `bytes` methods before `parse_json` runs,
so the parser never recurses deeply and never builds more values than a command may contain.
`parse_json` then rejects what msgspec accepts but the protocol forbids: duplicate keys, integers
that overflow a double, and keys that enable prototype pollution in JavaScript.
"""

import json
import re
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import msgspec

from settleq.protocol.canonical_json import encode_canonical
from settleq.protocol.errors import RejectedError
from settleq.protocol.text import quote_truncated

_decode_json = msgspec.json.Decoder().decode
_encode_json = msgspec.json.Encoder().encode

_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_NON_DELIMITER_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
# A string, an empty container, or one bracket or comma.
_TOKEN_PATTERN = re.compile(rb'"[^"]*+"|[\[{]\s*+[]}]|[]\[{},]')
_MAX_DOUBLE_DIGITS = len(str(int(sys.float_info.max)))
_MAX_FIELD_NAME_BYTES = 256
_MAX_REPARSE_BYTES = 1024 * 1024


class JsonSize(NamedTuple):
    """The measurements of a JSON text."""

    value_count: int
    """Exact for a large text. For a small one, an upper bound that is within the limit."""
    quote_count: int
    """The number of quotes that open or close a string."""


def measure_json(text: bytes, max_depth: int, max_values: int) -> JsonSize | None:
    """Measure `text`, or return None if it exceeds `max_depth` or `max_values`.

    The root has depth 0. Containers count as values, and keys do not.
    """
    masked_text = _mask_escapes(text)
    # A short text with few containers cannot exceed either limit.
    if len(text) < max_values // 2 and text.count(b"[") + text.count(b"{") <= max_depth:
        return JsonSize(len(text), masked_text.count(b'"'))

    delimiters = masked_text.translate(_BRACES_TO_BRACKETS, _NON_DELIMITER_BYTES)
    if b"[]" in delimiters:
        # This is either an empty container, which counts as a scalar, or a container of one
        # unquoted scalar. Replace the empty ones before the scalars are deleted.
        delimiters = (
            masked_text.translate(_BRACES_TO_BRACKETS, b" \t\r\n")
            .replace(b"[]", b"0")
            .translate(None, _NON_DELIMITER_BYTES)
        )

    quote_count = delimiters.count(b'"')
    if quote_count > 4 * max_values:  # A string value and its key have four quotes.
        return None
    if delimiters.count(b'""') * 2 == quote_count:  # No string contains a delimiter.
        delimiters = delimiters.translate(None, b'"')
    else:
        delimiters = b"".join(delimiters.split(b'"')[::2])

    container_count = delimiters.count(b"[")
    value_count = 1 + container_count + delimiters.count(b",")
    if value_count > max_values:
        return None

    # Each iteration removes the innermost level. Unclosed brackets remain, and count as levels.
    brackets = delimiters.translate(None, b",")[: 2 * container_count]
    depth = 0
    while depth <= max_depth and b"[]" in brackets:
        brackets = brackets.replace(b"[]", b"")
        depth += 1
    if depth + brackets.count(b"[") > max_depth:
        return None
    return JsonSize(value_count, quote_count)


def find_exceeding_field(text: bytes, max_depth: int, max_values: int) -> str | None:
    """Return the first top-level field of `text` whose value exceeds `max_depth` or `max_values`.

    Returns None if there is no such field, or if its name is too long or is not valid JSON.
    """
    field_token = previous_token = b""
    depth = value_count = 0
    for match in islice(_TOKEN_PATTERN.finditer(_mask_escapes(text)), 5 * max_values):
        token = match[0]
        if token in (b"[", b"{"):
            depth += 1
            value_count += 1
        elif token in (b"]", b"}"):
            depth -= 1
        elif token == b",":
            if depth > 1:
                value_count += 1
        elif depth == 1 and previous_token in (b"{", b","):
            field_token, value_count = token[:_MAX_FIELD_NAME_BYTES], 1
        if depth > max_depth + 1 or value_count > max_values:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                return msgspec.json.decode(field_token, type=str)
            break
        previous_token = token
    return None


def parse_json(text: bytes, size: JsonSize, raw_field: str | None = None) -> Any:
    """Parse `text`, for which `measure_json` returned `size`.

    The top-level field `raw_field` is returned as canonical JSON in a `msgspec.Raw`. Raises
    `RejectedError` with the code `malformed` if `text` is not strict JSON.
    """
    try:
        value = _decode_json(text)
    except msgspec.DecodeError as error:
        _raise_malformed(f"is not strict JSON ({error}). Send one JSON object with finite numbers")
    except UnicodeDecodeError:
        _raise_malformed("is not valid UTF-8. Encode it as UTF-8")
    # Sampling every 16th byte rules out a long number in most texts.
    may_have_long_number = _has_digit_run(text[::16], _MAX_DOUBLE_DIGITS // 16)
    if may_have_long_number and _has_digit_run(text, _MAX_DOUBLE_DIGITS):
        _validate_javascript_safety(value)
    document = value
    if isinstance(value, dict) and raw_field in value:
        document = value | {raw_field: msgspec.Raw(encode_canonical(value[raw_field]))}
    reencoded_text = _encode_json(document)
    # The parser keeps only the last of two equal keys, so a duplicate key loses a string.
    if _mask_escapes(reencoded_text).count(b'"') != size.quote_count:
        key = _find_duplicate_key(text)
        description = "a key" if key is None else f"the key {quote_truncated(key)}"
        _raise_malformed(f"repeats {description} in one object. Use each key once")
    if b'"__proto__"' in reencoded_text or b'"prototype"' in reencoded_text:
        _validate_javascript_safety(value)
    return document


def get_error_reason(error: RejectedError) -> str:
    """Return the message of an `error` from `parse_json` without its subject and its remedy."""
    return error.message.removeprefix("The command ").rpartition(". ")[0]


def _has_digit_run(text: bytes, length: int) -> bool:
    return b"0" * length in text.translate(_DIGITS_TO_ZEROS)


def _mask_escapes(text: bytes) -> bytes:
    """Overwrite escaped backslashes and quotes, so that each remaining quote delimits a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _find_duplicate_key(text: bytes) -> str | None:
    # Naming the key in an error is not worth a second parsed copy of a large command.
    if len(text) > _MAX_REPARSE_BYTES:
        return None
    duplicate_keys: list[str] = []

    def collect_duplicates(pairs: list[tuple[str, object]]) -> None:
        key_counts = Counter(key for key, _ in pairs)
        duplicate_keys.extend(key for key, count in key_counts.items() if count > 1)

    with suppress(ValueError):
        json.loads(text, object_pairs_hook=collect_duplicates)
    return duplicate_keys[0] if duplicate_keys else None


def _validate_javascript_safety(value: object) -> None:
    """Reject prototype pollution keys and integers that overflow a double, anywhere in `value`."""
    if isinstance(value, dict):
        if "__proto__" in value:
            _raise_malformed("has a `__proto__` key. Rename it")
        constructor = value.get("constructor")
        if isinstance(constructor, dict) and "prototype" in constructor:
            _raise_malformed("has a `constructor` object with a `prototype` key. Rename one")
        for item in value.values():
            _validate_javascript_safety(item)
    elif isinstance(value, list):
        for item in value:
            _validate_javascript_safety(item)
    elif isinstance(value, int):
        try:
            float(value)
        except OverflowError:
            _raise_malformed("has a number that overflows a double. Send it as a string")


def _raise_malformed(reason: str) -> NoReturn:
    raise RejectedError("malformed", f"The command {reason}.") from None

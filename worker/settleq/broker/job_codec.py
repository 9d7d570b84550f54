"""The `data` field of an RQ job that calls `settleq.apply`.

The field is the JSON array `["settleq.apply", null, [command], {}]`, optionally compressed with
zlib. No other field that a producer sets is deserialized, and nothing in a job is ever executed.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha1
from itertools import chain
from typing import Literal

import msgspec

from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import MAX_COMMAND_BYTES
from settleq.protocol.deliveries import (
    DEAD_LETTER_PREFIX_BYTES,
    MAX_CRASH_COUNT,
    PREFIX_DIGEST_LABEL,
    InvalidDelivery,
    reject_oversized,
    reject_poison_prefix,
)

CHUNK_BYTES = 256 * 1024
"""The unit in which large or compressed data is decompressed and unescaped."""

MAX_POISON_BYTES = CHUNK_BYTES
"""The largest data, before or after decompression, that is read in full once a job is poison."""

_MAX_ENVELOPE_BYTES = 4096
"""The allowance for the JSON array around the command."""
MAX_DATA_BYTES = 6 * MAX_COMMAND_BYTES + _MAX_ENVELOPE_BYTES
"""The size limit of the field. A JSON escape expands one byte to at most six."""
_MAX_COMPRESSED_BYTES = 3 * MAX_COMMAND_BYTES // 2
"""Compression removes the overhead of escapes. This bounds streams that produce no output."""
_MAX_ESCAPED_CHARACTER_BYTES = 12
"""The size of an escaped surrogate pair."""

_match_json_start = re.compile(rb"[\s[]").match
_match_envelope_prefix = re.compile(rb'(?:[^"]*+"){3}').match
"""Match up to the third quote, which opens the command's string."""
_search_incomplete_suffix = re.compile(
    rb"(?:(?:\\u[dD][89abAB]..)?\\[^\\]{0,5}|[\xc0-\xff][\x80-\xbf]*)\Z"
).search
"""Find a suffix that may be part of an escape, a surrogate pair or a UTF-8 sequence."""


class _EmptyKeywordArguments(msgspec.Struct, forbid_unknown_fields=True):
    pass


_decode_call = msgspec.json.Decoder(
    tuple[Literal["settleq.apply"], None, tuple[str], _EmptyKeywordArguments]
).decode
_decode_string = msgspec.json.Decoder(str).decode
_encode_json = msgspec.json.Encoder().encode


def encode_job(command: bytes) -> bytes:
    """Return the uncompressed job data for `command`, which must be valid UTF-8."""
    return b'["settleq.apply",null,[%b],{}]' % _encode_json(command.decode())


def decode_job(data: bytes) -> bytes | InvalidDelivery:
    """Return the command in `data`, or an `InvalidDelivery` if it is malformed or too large."""
    try:
        if len(data) <= CHUNK_BYTES and _match_json_start(data):
            return _extract_command(data)
        command = _extract_command_from_chunks(_iter_chunks(data))
        return reject_oversized(data) if command is None else command
    except ValueError, zlib.error, msgspec.DecodeError:
        if len(data) > MAX_COMMAND_BYTES + _MAX_ENVELOPE_BYTES:
            return reject_oversized(data)
        message = (
            "The job's `data` is missing, or does not call settleq.apply with one string of valid"
            ' Unicode. Enqueue the command as JSON text, with serializer="json".'
        )
        return InvalidDelivery("malformed", message, data, len(data), compute_digest(data))


def decode_poison_job(data: bytes, crash_count: int) -> bytes | InvalidDelivery:
    """Do `decode_job` in bounded memory: reject `data` if it expands beyond `MAX_POISON_BYTES`."""
    if len(_decompress_prefix(data, MAX_POISON_BYTES + 1)) <= MAX_POISON_BYTES:
        return decode_job(data)
    return reject_by_prefix(data, len(data), sha1(data).hexdigest(), crash_count)


def reject_by_prefix(prefix: bytes, size: int, sha1_hex: str, crash_count: int) -> InvalidDelivery:
    """Reject a job that is too large to read, given the `prefix`, `size` and SHA-1 of its data."""
    if crash_count >= MAX_CRASH_COUNT:
        rejection = reject_poison_prefix(_extract_command_prefix(prefix), crash_count)
    else:
        rejection = reject_oversized(prefix)
    return msgspec.structs.replace(rejection, size=size, digest=PREFIX_DIGEST_LABEL + sha1_hex)


def format_current_time() -> str:
    """Return the current UTC time in the only format that RQ parses."""
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _extract_command(call: bytes) -> bytes:
    command: str = _decode_call(call)[2][0]
    return command.encode()


def _extract_command_prefix(data_prefix: bytes) -> bytes:
    """Return the start of the command in `data_prefix`, or nothing if it is malformed."""
    call_prefix = _decompress_prefix(data_prefix, DEAD_LETTER_PREFIX_BYTES)
    if envelope := _match_envelope_prefix(call_prefix):
        text = call_prefix[envelope.end() :]
        with suppress(ValueError, msgspec.DecodeError):
            return _decode_string(b'"%b"' % text[: _find_decodable_end(text)[0]]).encode()
    return b""


def _decompress_prefix(data: bytes, max_bytes: int) -> bytes:
    """Return up to `max_bytes` of `data`, decompressed if necessary, or nothing if corrupt."""
    if _match_json_start(data):
        return data[:max_bytes]
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(data, max_bytes)
    return b""


def _extract_command_from_chunks(chunks: Iterator[bytes]) -> bytes | None:
    """Return the command in `chunks`, or None as soon as it exceeds the size limit.

    Unescaping chunk by chunk bounds memory use: the complete call can be six times the size of
    the command, and the command as a Python string four times.
    """
    first_chunk, second_chunk = next(chunks, b""), next(chunks, None)
    if second_chunk is None:
        return _extract_command(first_chunk)
    prefix_match = _match_envelope_prefix(first_chunk)
    prefix = prefix_match[0] if prefix_match else b""
    buffer, command, is_in_string = first_chunk[len(prefix) :], bytearray(), bool(prefix)
    for chunk in chain([second_chunk], chunks):
        buffer += chunk
        if is_in_string:
            end_index, is_in_string = _find_decodable_end(buffer)
            command += _decode_string(b'"%b"' % buffer[:end_index]).encode()
            buffer = buffer[end_index:]
        if len(command) + len(buffer) > MAX_COMMAND_BYTES + _MAX_ENVELOPE_BYTES:
            return None
    # What remains must be a call with an empty command. Its size is checked first, because a
    # decoding error would copy all of it into the message.
    if len(buffer) > _MAX_ENVELOPE_BYTES or _extract_command(prefix + buffer) or not prefix:
        raise ValueError("the data is not a call of settleq.apply")
    return bytes(command)


def _find_decodable_end(text: bytes) -> tuple[int, bool]:
    """Return the length of the decodable prefix of `text`, and whether the string continues.

    `text` starts inside a JSON string, at a character boundary.
    """
    # With escaped backslashes masked, every remaining backslash starts an escape.
    text = text.replace(b"\\\\", b"\\_")
    if b'"' in text and (quote_index := text.replace(b'\\"', b"\\_").find(b'"')) >= 0:
        return quote_index, False
    incomplete_suffix = _search_incomplete_suffix(text, len(text) - _MAX_ESCAPED_CHARACTER_BYTES)
    return incomplete_suffix.start() if incomplete_suffix else len(text), True


def _iter_chunks(data: bytes) -> Iterator[bytes]:
    """Yield `data`, decompressed if necessary, in chunks of at most `CHUNK_BYTES`."""
    input_chunks = (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
    if _match_json_start(data):
        yield from input_chunks
        return
    if len(data) > _MAX_COMPRESSED_BYTES:
        raise zlib.error(f"the stream is {len(data)} bytes, over {_MAX_COMPRESSED_BYTES}")
    decompressor = zlib.decompressobj()
    for compressed in input_chunks:
        while not decompressor.eof and (chunk := decompressor.decompress(compressed, CHUNK_BYTES)):
            yield chunk
            compressed = decompressor.unconsumed_tail
    if not decompressor.eof:
        raise zlib.error("the stream is truncated")

"""Encoding and decoding of an RQ job's `data` field."""

import json
import pickle
import tracemalloc
import zlib
from datetime import UTC, datetime

import pytest
from rq.utils import utcparse

from settleq.broker import job_codec
from settleq.broker.job_codec import decode_job, encode_job, format_current_time
from settleq.protocol.decoding import decode_command

MAX_COMMAND_BYTES = 8 * 1024 * 1024
CALL_TEMPLATE = b'["settleq.apply",null,["%b"],{}]'
CALL_PREFIX = CALL_TEMPLATE.partition(b"%b")[0]
MULTI_CHUNK_TEXT = b"a" * 600_000

with_each_encoding = pytest.mark.parametrize(
    "encode_data", [bytes, lambda data: zlib.compress(data, 1)], ids=["plain", "zlib"]
)


@with_each_encoding
@pytest.mark.parametrize("command", ["", '{"a":"é😀\\n"}\n', '"é😀\\' * 99_999], ids=len)
def test_decode_job_returns_encoded_command(encode_data, command):
    call = ["settleq.apply", None, [command], {}]
    for data in encode_job(command.encode()), f"\n{json.dumps(call, indent=1)} ".encode():
        assert json.loads(data) == call
        assert decode_job(encode_data(data)) == command.encode()


@with_each_encoding
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_decode_job_accepts_chunk_boundary_at_any_offset(monkeypatch, encode_data, ensure_ascii):
    monkeypatch.setattr(job_codec, "CHUNK_BYTES", 64)
    for offset in range(130):
        command = "a" * offset + '😀😀\\\\"\\ud83d\n€é\0😀"é\\' * 3
        call = json.dumps(["settleq.apply", None, [command], {}], ensure_ascii=ensure_ascii)
        assert decode_job(encode_data(call.encode())) == command.encode()


@with_each_encoding
@pytest.mark.parametrize("text", [b"a", MULTI_CHUNK_TEXT], ids=["short", "long"])
@pytest.mark.parametrize(
    "template",
    [
        b'["builtins.print",null,["%b"],{}]',
        b'["settleq.apply","self",["%b"],{}]',
        b'["settleq.apply",null,["%b","b"],{}]',
        b'["settleq.apply",null,[{"%b":1}],{}]',
        b'["settleq.apply",null,["%b"],{"a":1}]',
        b'["settleq.apply",null,[],{"text":"%b"}]',
        b'["settleq.apply",null,["%b"]]',
        b'["settleq.apply",null,["%b"],{}]x',
        b'["settleq.apply",null,["%b',
        b'["%b",null,["a"],{}]',
        CALL_TEMPLATE % rb"%b\ud800",
        CALL_TEMPLATE % b"\xff%b",
        b"%b",
    ],
)
def test_decode_job_rejects_any_other_call(encode_data, text, template):
    data = encode_data(template % text)
    rejection = decode_job(data)
    assert (rejection.code, rejection.text, rejection.replayable) == ("malformed", data, False)
    assert rejection.message.isprintable()
    assert len(rejection.message.encode()) < 1024


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff",
        b"{}",
        b"[" * 100_000,
        b"[" * 1_000_000,
        zlib.compress(b""),
        zlib.compress(CALL_TEMPLATE % b"a")[:-1],
        zlib.compress(CALL_TEMPLATE % MULTI_CHUNK_TEXT)[:-4],
        zlib.compress(pickle.dumps(("settleq.apply", None, ("{}",), {}))),
    ],
    ids=len,
)
def test_decode_job_rejects_malformed_data(data):
    assert decode_job(data).code == "malformed"


@with_each_encoding
@pytest.mark.parametrize(
    "escaped_unit", ["a", "😀", r"\"", r"\\u", r"\u0001", r"\u20acab\n", r"\ud83d\ude00"]
)
def test_size_limit_counts_unescaped_bytes(encode_data, escaped_unit):
    unit = json.loads(f'"{escaped_unit}"').encode()
    unit_count, padding_bytes = divmod(MAX_COMMAND_BYTES, len(unit))
    padding = b"a" * padding_bytes
    escaped_command = escaped_unit.encode() * unit_count + padding
    assert decode_job(encode_data(CALL_TEMPLATE % escaped_command)) == unit * unit_count + padding
    oversized = decode_job(encode_data(CALL_TEMPLATE % (escaped_command + b"a")))
    rejection = decode_command(oversized) if isinstance(oversized, bytes) else oversized
    assert rejection.code == "too_large"


@pytest.mark.parametrize(
    ("prefix", "unit", "unit_count", "suffix", "expected_code"),
    [
        (b"", b"\0", 4 * MAX_COMMAND_BYTES, b"", "too_large"),
        (b"[", b" ", 4 * MAX_COMMAND_BYTES, b"", "too_large"),
        (CALL_PREFIX, b"a", 4 * MAX_COMMAND_BYTES, b"", "too_large"),
        (CALL_PREFIX, rb"\u0061", MAX_COMMAND_BYTES - 9, '😀"]]'.encode(), "malformed"),
        (CALL_PREFIX + b'"],{"', b"k", MAX_COMMAND_BYTES - 99, '😀":1}]'.encode(), "malformed"),
    ],
)
def test_decode_job_bounds_memory_for_decompression_bomb(
    prefix, unit, unit_count, suffix, expected_code
):
    data = zlib.compress(prefix + unit * unit_count + suffix, 1)
    tracemalloc.start()
    try:
        assert decode_job(data).code == expected_code
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 3 * MAX_COMMAND_BYTES
    finally:
        tracemalloc.stop()


def test_decode_job_rejects_oversized_compressed_stream():
    stream, empty_block = zlib.compress(CALL_TEMPLATE % b"a"), b"\0\0\0\xff\xff"
    header, body = stream[:2], stream[2:]
    assert decode_job(header + empty_block + body) == b"a"
    assert decode_job(header + empty_block * (MAX_COMMAND_BYTES // 3) + body).code == "too_large"


def test_format_current_time_is_parsed_by_rq():
    start_time = datetime.now(UTC)
    parsed_time = utcparse(format_current_time()).replace(tzinfo=UTC)
    assert start_time <= parsed_time <= datetime.now(UTC)

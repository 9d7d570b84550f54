"""The fuzz targets. Each compares the product with `fuzz_oracles`, and defines its own inputs."""

import json
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from hypothesis import strategies as st

from settleq.broker import job_codec
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import InvalidDelivery
from settleq.protocol.errors import RejectedError
from settleq.protocol.paths import validate_path
from settleq.protocol.strict_json import measure_json
from tests.fault_injection.fuzz_oracles import (
    NOT_JSON,
    extract_command,
    format_sorted_json,
    is_admissible_path,
    is_oversized_when_decompressed,
    is_valid_path,
    measure_value,
    parse_strict_json,
    remove_null_fields,
)

MAX_INPUT_BYTES = 2048


class FuzzTarget(NamedTuple):
    check: Callable[[bytes], None]
    """Raise if the product and the oracle disagree on an input."""
    seeds: list[bytes]
    """The inputs that the mutator starts from."""
    tokens: list[bytes]
    """The mutator's dictionary: byte strings that random bytes are unlikely to produce."""
    strategy: st.SearchStrategy[bytes]
    """The inputs that Hypothesis generates."""


def check_decoder(data):
    """Decode `data` as a command, and then as the result of a settlement."""
    decode_and_check(data)
    delivery = decode_and_check(build_settlement(data))
    value = parse_strict_json(data)
    if value is NOT_JSON:
        return
    depth, value_count = measure_value(value)
    if depth > 64:
        assert delivery.code == "result_limit"
    else:
        assert not isinstance(delivery, InvalidDelivery), delivery.message
        assert format_sorted_json(parse_strict_json(delivery.artifact)) == format_sorted_json(value)
    # Inputs are too short to reach the real limits, so use limits at each input's own size.
    assert measure_json(data, depth, value_count).value_count == value_count
    assert measure_json(data, depth, value_count - 1) is None
    assert measure_json(data, depth - 1, value_count) is None


def build_settlement(result):
    return (
        b'{"v":1,"type":"settle","workspace":"w","operation":"a","dispatch":"d","proof":"",'
        b'"outcome":{"kind":"no_workspace_change"},"result":%b}' % result
    )


def format_normalized_command(command):
    """Format `command` without its null fields and the unused bits that base64 may end with."""
    text = format_sorted_json(remove_null_fields(command))
    return re.sub(r'("(?:base64|data)": ?")([\w+/]*=+)"', _reencode_base64, text)


def _reencode_base64(match):
    with suppress(ValueError):
        return f'{match[1]}{b64encode(b64decode(match[2])).decode()}"'
    return match[0]


def decode_and_check(text):
    delivery, expected = decode_command(text), parse_strict_json(text)
    if isinstance(delivery, InvalidDelivery):
        assert_safe_message(delivery.message)
        assert delivery.text == text or (delivery.is_upload and not delivery.replayable)
        assert expected is not NOT_JSON or delivery.code in ("malformed", "result_limit")
        return delivery
    assert expected is not NOT_JSON
    actual = parse_strict_json(msgspec.json.encode(delivery.command))
    assert format_normalized_command(actual) == format_normalized_command(expected)
    outcome_paths = expected.get("outcome", {}).get("paths", [])
    assert all(map(is_admissible_path, [*delivery.paths, *outcome_paths]))
    reformatted_text = json.dumps(expected, sort_keys=True, indent=1).encode()
    assert decode_command(reformatted_text).digest == delivery.digest
    return delivery


def check_path_policy(data):
    """Validate `data` as a path."""
    path = data.decode(errors="ignore")
    # Repetition brings a short input up to the limits on bytes and components.
    for candidate in (path, "/".join([path] * 17)):
        try:
            validate_path(candidate)
        except RejectedError as error:
            assert_safe_message(error.message)
            assert not is_valid_path(candidate)
        else:
            assert is_valid_path(candidate)


def check_job_decoder(data):
    """Decode `data[2:]` as a job: plain, compressed, and padded to span two chunks.

    The first two bytes are the offset in the command at which the chunk boundary falls.
    """
    boundary_offset, job_data = int.from_bytes(data[:2]), data[2:]
    variants = [job_data, zlib.compress(job_data)]
    prefix, separator, suffix = job_data.partition(b',["')
    if separator:
        prefix += separator
        padding_size = job_codec.CHUNK_BYTES - len(prefix) - boundary_offset % (len(suffix) + 1)
        padded_job = prefix + b"x" * padding_size + suffix
        variants.append(zlib.compress(padded_job, 0) if boundary_offset % 5 == 0 else padded_job)
    for variant in variants:
        actual, expected = job_codec.decode_job(variant), extract_command(variant)
        if expected is None:
            assert isinstance(actual, InvalidDelivery)
            assert actual.code == "malformed" or is_oversized_when_decompressed(variant)
        else:
            assert actual == expected


def assert_safe_message(message):
    assert message.isprintable()
    assert len(message.encode()) < 2048


def encode_all(*texts):
    return [text.encode() for text in texts]


def build_job_input(command, boundary_offset=32, *, ensure_ascii=True):
    job = json.dumps(["settleq.apply", None, [command], {}], ensure_ascii=ensure_ascii)
    return boundary_offset.to_bytes(2) + job.encode()


EXAMPLE_COMMANDS = [
    json.loads(path.read_bytes())
    for path in sorted(Path(__file__).parents[2].glob("schemas/examples/commands/*.json"))
]
EXAMPLE_PATHS = [
    path
    for command in EXAMPLE_COMMANDS
    for path in decode_command(json.dumps(command).encode()).paths
]
TEXT_WITH_ESCAPES = 'é😀\\"\n\\\\u0041€' * 3
JSON_TOKENS = encode_all(
    *("[", "]", "{", "}", "[]", "{}", "[0]", '""', '"[]"', '","', ",", ":", "null", "true"),
    *("1.0", "-0", "1e308", "1e309", "NaN", "Infinity"),
    *('"__proto__":0,', r'"\u005f_proto__"', '"constructor":{"prototype":0},', '"v":1,', " "),
    *("9" * 20, "9" * 308, "[" * 32, "]" * 32),
    *(r"\\", r"\"", r"\n", r"\u0000", r"\u0022", r"\u005c", r"\ud83d", r"\ude00", r"\ud83d\ude00"),
    *"é€😀",
)
PATH_TOKENS = encode_all(
    *("/", ".", "..", ".git", ".GIT", "git~1", ".gitattributes"),
    *("CON", "nul", "conin$", "CONOUT$", "com", "LPT", "1", "0", "\uffff", "¹", "³", ":", "\\"),
    *" \x7f\x85\xa0\u200b\u200c\u200f\u202a\u202e\u206a\u206f\ufeff\u0301\u0130\u017f\ufb06",
    *("x" * 120, "é" * 60, "a/b/c/d"),
)


def build_token_strategy(tokens):
    """Build a strategy for concatenations of `tokens` and short strings."""
    fragments = st.sampled_from(tokens) | st.text(max_size=3).map(str.encode)
    return st.lists(fragments, max_size=12).map(b"".join)


json_keys = st.sampled_from(["__proto__", "constructor", "prototype"]) | st.text(max_size=4)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: st.lists(children) | st.dictionaries(json_keys, children),
    max_leaves=12,
)


@st.composite
def draw_json_text(draw):
    """Draw an encoded JSON value, or an example command with one field set to such a value."""
    value = draw(json_values)
    if draw(st.booleans()):
        command = draw(st.sampled_from(EXAMPLE_COMMANDS))
        value = command | {draw(st.sampled_from(list(command))): value}
    indent = draw(st.sampled_from([None, 1]))
    return json.dumps(value, ensure_ascii=draw(st.booleans()), indent=indent).encode()


TARGETS = {
    "decoder": FuzzTarget(
        check_decoder,
        seeds=encode_all(
            *map(json.dumps, [*EXAMPLE_COMMANDS, [TEXT_WITH_ESCAPES, 1.5, {"a": [[], {}]}]]),
            '{"a":1,"b":{"c":"","\\u0063":""}}',
            "[" * 64 + "0" + "]" * 64,
        ),
        tokens=JSON_TOKENS,
        strategy=draw_json_text() | build_token_strategy(JSON_TOKENS),
    ),
    "paths": FuzzTarget(
        check_path_policy,
        seeds=encode_all(*EXAMPLE_PATHS, "a/.gitattributes", "com1.é", "x" * 240, ""),
        tokens=PATH_TOKENS,
        strategy=st.text().map(str.encode) | build_token_strategy(PATH_TOKENS),
    ),
    "jobs": FuzzTarget(
        check_job_decoder,
        seeds=[
            *(build_job_input(json.dumps(command)) for command in EXAMPLE_COMMANDS),
            build_job_input(TEXT_WITH_ESCAPES),
            build_job_input(TEXT_WITH_ESCAPES, ensure_ascii=False),
        ],
        tokens=JSON_TOKENS,
        strategy=st.binary()
        | st.builds(
            build_job_input,
            st.text() | json_values,
            st.integers(0, 0xFFFF),
            ensure_ascii=st.booleans(),
        ),
    ),
}

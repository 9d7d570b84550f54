"""Command decoding: strict JSON, field formats, limits, and the cost of a rejection."""

import json
import sys
import tracemalloc
import unicodedata

import pytest

from settleq.protocol.commands import Get, Settle
from settleq.protocol.decoding import decode_command, encode_command
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import RejectedError
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    encode_json,
)

ABSENT = sentinel("ABSENT")
MIB = 1024 * 1024
HEAD = {"epoch": 1, "revision": 1, "event": "e", "commit": "a" * 40, "tree": "b" * 40}
ADMITTED = {"dispatch": "d", "base": HEAD, "paths": ["a"], "profile": "sha256:" + "0" * 64}
OPEN = build_open()
WRITE = build_admit("o", base=HEAD)
GET = build_get("o")
EDIT = build_admit("o", tool="Edit", args={"path": "a", "old_string": "x", "new_string": ""})
SETTLE = build_settle("o", ADMITTED)


def build_patch(*paths):
    files = [{"path": path, "content": ""} for path in paths]
    return build_admit("o", tool="Patch", args={"files": files})


def get_decode_result(command):
    """Return the rejection code of `command`, or "ok". Assert that any message is safe to print."""
    delivery = decode_command(encode_json(command))
    if isinstance(delivery, ValidatedCommand):
        return "ok"
    assert 0 < len(delivery.message.encode()) < 1024
    assert not set(map(unicodedata.category, delivery.message)) & {"Cc", "Zl", "Zp"}
    return delivery.code


def encode_with_result(text, command=SETTLE):
    """Encode `command` with the raw JSON `text` as its result."""
    text = text if isinstance(text, bytes) else text.encode()
    return encode_json(command).replace(b'"result": null', b'"result": ' + text)


def replace_field(command, field, value):
    """Copy `command` with the dotted `field` set to `value`, or removed if that is `ABSENT`."""
    parent = copy = json.loads(json.dumps(command))
    *parent_keys, leaf_key = field.split(".")
    for key in parent_keys:
        parent = parent[int(key) if key.isdigit() else key]
    if value is ABSENT:
        del parent[leaf_key]
    else:
        parent[leaf_key] = value
    return copy


def remove_field(command, field):
    return replace_field(command, field, ABSENT)


def format_case_id(value):
    return ascii(value)[:40]


def build_array(item, item_count):
    return f"[{','.join([item] * item_count)}]"


def build_nested_arrays(depth, innermost):
    return "[" * depth + innermost + "]" * depth


@pytest.mark.parametrize(
    "result",
    [
        *['{"a":1,"a":1}', r'{"a":1,"\u0061":2}', '[{"b":{"":[],"":[]}}]', r'{"\\":1,"\\":"\""}'],
        *["NaN", "Infinity", "-Infinity", "1e309", "-1e309", str(2**1024), str(-(2**1024))],
        *["9" * 5000, r'"\ud800"', r'"\udc00"', r'"\ud800a"', r'"\ud800\u0041"', r'{"\udfff":1}'],
        *[b'"\xff"', b'"\xed\xa0\x80"', b'"\xc0\x80"', b'{"\xff":1}', '"\n"', '"\0"', r'"\x"'],
        *['{"__proto__":1}', r'[{"__pr\u006fto__":1}]', '{"constructor":{"prototype":null}}'],
        *["[1,]", '{"a":1,}', "01", "+1", ".5", "1.", "'a'", "{a:1}", "1/**/", "True", "[", ""],
    ],
    ids=format_case_id,
)
def test_decode_rejects_result_that_is_not_strict_json(result):
    assert get_decode_result(encode_with_result(result)) == "malformed"


@pytest.mark.parametrize(
    "result",
    [
        *['[{"a":1},{"a":1}]', '{"a":{"a":1},"A":1}', r'"a\u0000b"', r'"\ud83d\ude00"', '"NaN"'],
        *['"__proto__"', '{"constructor":["prototype"]}', '{"prototype":{"constructor":{}}}'],
        *[str(2**64 + 1), str(int(sys.float_info.max)), f'"{"9" * 400}"', r'["\\","\u0022"]'],
    ],
    ids=format_case_id,
)
def test_decode_preserves_strict_json_result(result):
    assert json.loads(decode_command(encode_with_result(result)).artifact) == json.loads(result)


@pytest.mark.parametrize(
    "text",
    [
        *[b"", b"[]", b"null", b'"x"', b"{}", b"[" * 100, json.dumps(GET).encode("utf-16")],
        *[b"\xef\xbb\xbf" + encode_json(GET), encode_json(GET) + b"x", encode_json(GET) * 2],
        encode_json(GET).replace(b"{", b'{"v":1,'),
    ],
    ids=format_case_id,
)
def test_decode_rejects_text_that_is_not_one_object(text):
    assert get_decode_result(text) == "malformed"


# Each *_VALUES constant is a pair of lists: the valid values, and the invalid values.
COMMON_NAME_VALUES = (
    ["a", "0", "A.b_c-9", "a" * 128],
    ["", "a" * 129, ".a", "-a", "_a", "a b", "a\n", "é", "٣"],
)
NAME_VALUES = COMMON_NAME_VALUES[0], [*COMMON_NAME_VALUES[1], "a:b", 1]
ID_VALUES = [*COMMON_NAME_VALUES[0], "a:b"], [*COMMON_NAME_VALUES[1], ":a", 1]
OBJECT_ID_VALUES = (
    ["0f" * 20],
    ["0F" * 20, "a" * 39, "a" * 41, "a" * 64, "a" * 40 + "\n", "g" * 40, 1],
)
EXPECT_VALUES = (
    [*OBJECT_ID_VALUES[0], "absent", "any"],
    [*OBJECT_ID_VALUES[1], "Any", "anything", ""],
)
PROFILE_VALUES = ["sha256:" + "f" * 64], ["f" * 64, "sha256:" + "F" * 64, "sha256:" + "f" * 63]
FACT_ID_VALUES = ["a:/+= b"], ["", "é", "a\nb", 1]
TEXT_VALUES = ["", "\0😀\n"], [1, True, [], {}]
BOOLEAN_VALUES = [True, False], [0, 1, "true"]
INTEGER_VALUES = [1, 2**40], [True, "1", 1.0]
TIME_VALUES = (
    [
        *["2030-01-31T12:00:00Z", "2030-01-31t12:00:00.123456789z", "2016-12-31T23:59:60Z"],
        *["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"],
    ],
    [
        *["2030-01-31T12:00:00", "2030-01-31", "2030-02-30T12:00:00Z", "2030-01-31T24:00:00Z"],
        *["2030-01-31T12:00:61Z", "2030-01-31T12:00:00+24:00", "2030-01-31T12:00:00+0100", 1],
    ],
)
REQUIRED_FIELDS = [
    (GET, "v", ([1], [0, 2, True, 1.0, "1", [1]])),
    (GET, "type", (["get", "cancel"], ["Get", "append", [], {}])),
    (GET, "workspace", NAME_VALUES),
    *[(OPEN, field, NAME_VALUES) for field in ("owner", "repository")],
    *[(OPEN, field, OBJECT_ID_VALUES) for field in ("commit", "tree")],
    *[(command, "proof", (["0" * 64, "forged"], [1])) for command in (OPEN, SETTLE)],
    *[(command, "operation", ID_VALUES) for command in (WRITE, SETTLE, build_cancel("o"))],
    (WRITE, "tool", (["Write"], ["write", "Bash", []])),
    (WRITE, "args", ([], [[], "a"])),
    (WRITE, "args.path", (["a/b"], [1])),
    (WRITE, "args.content", TEXT_VALUES),
    *[(WRITE, f"base.{field}", INTEGER_VALUES) for field in ("epoch", "revision")],
    *[(WRITE, f"base.{field}", OBJECT_ID_VALUES) for field in ("commit", "tree")],
    (WRITE, "base.event", FACT_ID_VALUES),
    *[(EDIT, f"args.{field}", TEXT_VALUES) for field in ("old_string", "new_string")],
    (build_patch("a"), "args.files", ([], [[], {}, ["a"]])),
    (SETTLE, "dispatch", FACT_ID_VALUES),
    (SETTLE, "outcome", ([{"kind": "operation_failed_no_effect"}], ["successor", {}])),
    (SETTLE, "outcome.kind", ([], ["failed", 1])),
    *[(SETTLE, f"outcome.{field}", OBJECT_ID_VALUES) for field in ("parent", "commit", "tree")],
    (SETTLE, "outcome.paths", ([["a", "b"]], ["a", [1]])),
    (SETTLE, "outcome.profile", PROFILE_VALUES),
]
OPTIONAL_FIELDS = [
    (GET, "operation", ID_VALUES),
    (GET, "input", BOOLEAN_VALUES),
    (WRITE, "base", ([HEAD], ["a" * 40, {}])),
    (WRITE, "deadline", TIME_VALUES),
    (WRITE, "profile", PROFILE_VALUES),
    (WRITE, "max_result_bytes", ([1024, MIB], [1023, MIB + 1, 2048.0, "2048", True])),
    (WRITE, "actor", (["é" * 128], ["é" * 128 + "a", "a\n", "a\rb", "a\u2028b", 1])),
    (WRITE, "message", (["é" * 2048, "a\nb"], ["é" * 2048 + "a", 1])),
    *[(command, "args.expect", EXPECT_VALUES) for command in (WRITE, EDIT)],
    (EDIT, "args.replace_all", BOOLEAN_VALUES),
    (build_patch("a"), "args.files.0.expect", EXPECT_VALUES),
    (build_patch("a"), "args.files.0.executable", BOOLEAN_VALUES),
]


@pytest.mark.parametrize(
    ("command", "field", "values"), REQUIRED_FIELDS + OPTIONAL_FIELDS, ids=format_case_id
)
def test_decode_enforces_field_format(command, field, values):
    valid_values, invalid_values = values
    for value in valid_values:
        assert get_decode_result(replace_field(command, field, value)) == "ok", value
    for value in invalid_values:
        invalid_command = replace_field(command, field, value)
        assert get_decode_result(invalid_command) == "malformed", value
        assert field.split(".")[-1] in decode_command(encode_json(invalid_command)).message


@pytest.mark.parametrize(
    ("command", "field"), [row[:2] for row in REQUIRED_FIELDS], ids=format_case_id
)
def test_decode_rejects_absent_or_null_required_field(command, field):
    assert get_decode_result(remove_field(command, field)) == "malformed"
    assert get_decode_result(replace_field(command, field, None)) == "malformed"


@pytest.mark.parametrize(
    ("command", "field"), [row[:2] for row in OPTIONAL_FIELDS], ids=format_case_id
)
def test_decode_treats_null_optional_field_as_absent(command, field):
    with_null = replace_field(command, field, None)
    expected_digest = decode_command(encode_json(remove_field(with_null, field))).digest
    assert decode_command(encode_json(with_null)).digest == expected_digest


@pytest.mark.parametrize(
    "key", ["x", "\0\x1b[2J\n\x85\u2028", "😀" * 190, "😀" * 99_999], ids=format_case_id
)
def test_decode_rejects_unknown_key_with_safe_message(key):
    locations = [(OPEN, ""), (WRITE, "args."), (WRITE, "base."), (SETTLE, "outcome.")]
    for command, prefix in [*locations, (build_patch("a"), "args.files.0.")]:
        assert get_decode_result(replace_field(command, prefix + key, None)) == "malformed"
    quoted_key = json.dumps(key)
    duplicate_key_object = f"{{{quoted_key}:1,{quoted_key}:1}}"
    too_deep_object = f"{{{quoted_key}:{build_nested_arrays(99, '')}}}"
    assert get_decode_result(encode_with_result(duplicate_key_object)) == "malformed"
    assert get_decode_result(too_deep_object.encode()) == "malformed"
    assert get_decode_result(replace_field(SETTLE, "outcome.kind", key)) == "malformed"
    assert get_decode_result(build_patch(f"{key}/..")) == "bad_path"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (build_patch(*map(str, range(1000))), "ok"),
        (build_patch(*map(str, range(1001))), "malformed"),
        (build_patch("a", "b", "a"), "malformed"),
        (replace_field(build_patch("a"), "args.files.0.content", None), "ok"),
        (remove_field(build_patch("a"), "args.files.0.content"), "malformed"),
        (WRITE | {"tool": "Edit"}, "malformed"),
        (remove_field(SETTLE, "result"), "malformed"),
        (replace_field(SETTLE, "outcome.kind", "no_workspace_change"), "malformed"),
        (replace_field(SETTLE, "outcome.paths", ["a\nb"]), "bad_path"),
        (replace_field(EDIT, "args.path", "../a"), "bad_path"),
        (build_patch("..") | {"actor": "a\nb"}, "malformed"),
        (replace_field(SETTLE, "outcome.paths", [".."]) | {"result": "a" * MIB}, "result_limit"),
        (encode_json(GET).ljust(8 * MIB), "ok"),
        (encode_json(GET).ljust(8 * MIB + 1), "too_large"),
        (b"\xff" * (8 * MIB + 1), "too_large"),
    ],
    ids=format_case_id,
)
def test_decode_enforces_command_level_rules(command, expected):
    assert get_decode_result(command) == expected


def test_decode_sorts_paths_in_utf8_byte_order():
    paths = "B", "a", "a.b", "a/b", "\uff5e", "😀"
    assert decode_command(encode_json(build_patch(*reversed(paths)))).paths == paths


@pytest.mark.parametrize(
    "time", ["1970-01-02T00:00:00Z", "1970-01-02T05:30:00+05:30", "1970-01-01T23:59:60Z"]
)
def test_decode_converts_deadline_to_utc_timestamp(time):
    assert decode_command(encode_json(WRITE | {"deadline": time})).deadline == 86_400_000_000


# Each builds a result that exceeds one limit by `excess`.
BOUNDARY_RESULTS = {
    "bytes": lambda excess: json.dumps("a" * (MIB - 2 + excess)),
    "bytes, not escapes": lambda excess: json.dumps("é" * (MIB // 2 - 1) + "a" * excess),
    "required escapes": lambda excess: json.dumps("\n" * (MIB // 2 - 1) + "a" * excess),
    "bytes, not whitespace": lambda excess: json.dumps({"k": "a" * (MIB - 8 + excess)}, indent=9),
    "depth of a scalar": lambda excess: build_nested_arrays(64 + excess, "1"),
    "depth of a string": lambda excess: build_nested_arrays(64 + excess, '"[]"'),
    "depth of an empty array": lambda excess: build_nested_arrays(64 + excess, "[ ]"),
    "depth of an empty object": lambda excess: '{"a":' * (64 + excess) + "{}" + "}" * (64 + excess),
    "scalars": lambda excess: build_array("0", 65_535 + excess),
    "empty containers": lambda excess: build_array("{}", 65_535 + excess),
    "strings of brackets": lambda excess: build_array(r'"\",[{"', 65_535 + excess),
    "small arrays": lambda excess: build_array("[1]", 32_767)[:-1] + ",0" * (1 + excess) + "]",
    "values, not keys": lambda excess: json.dumps(dict.fromkeys(range(65_535 + excess), "")),
}


@pytest.mark.parametrize("case_name", BOUNDARY_RESULTS)
def test_decode_enforces_result_limit_at_boundary(case_name):
    at_limit, over_limit = map(BOUNDARY_RESULTS[case_name], (0, 1))
    widest_settle = replace_field(SETTLE, "outcome.paths", list(map(str, range(1000))))
    result_first_settle = {"result": None} | widest_settle
    assert get_decode_result(encode_with_result(at_limit, widest_settle)) == "ok"
    assert get_decode_result(encode_with_result(over_limit)) == "result_limit"
    assert get_decode_result(encode_with_result(over_limit, result_first_settle)) == "result_limit"


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        (WRITE | {"actor": "é" * 129}, "`actor` is 258 bytes, over the limit of 256."),
        (WRITE | {"message": "é" * 2049}, "`message` is 4098 bytes, over the limit of 4096."),
        (
            WRITE | {"tool": "Bash"},
            "`tool` is missing or unknown. Use one of: Write, Edit, Patch, ",
        ),
        (build_patch("b", "a", "b"), "`args.files` lists the path 'b' more than once."),
        (GET | {"revision": 1}, "`get` sets 2 of"),
    ],
    ids=format_case_id,
)
def test_decode_reports_field_and_value(command, expected_text):
    assert expected_text in decode_command(encode_json(command)).message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (encode_with_result(build_array("[1]", 40_000)), "result_limit"),
        (encode_with_result(build_array("0", 66_560), {"result": None} | SETTLE), "result_limit"),
        (
            encode_with_result(build_nested_arrays(99, "")).replace(b"result", rb"\u0072esult"),
            "result_limit",
        ),
        (
            encode_with_result(build_nested_arrays(64, "[]"), SETTLE | {"x": [0] * 70_000}),
            "malformed",
        ),
        (encode_with_result(build_array("0", 65_535), {"x": [0] * 2000} | SETTLE), "malformed"),
    ],
    ids=format_case_id,
)
def test_decode_selects_code_by_first_field_over_limit(text, expected):
    assert get_decode_result(text) == expected


PAYLOAD_BYTES = 8 * MIB - 1000
HUGE_COMMANDS = {
    "empty arrays": lambda: encode_with_result(build_array("[]", PAYLOAD_BYTES // 3)),
    "opening brackets": lambda: encode_with_result("[" * PAYLOAD_BYTES),
    "strings": lambda: encode_with_result(build_array('","', PAYLOAD_BYTES // 4)),
    "a number": lambda: encode_with_result("9" * PAYLOAD_BYTES),
    "a key": lambda: encode_json(GET | {"k" * PAYLOAD_BYTES: 1}),
    "a key with an emoji": lambda: encode_json(GET | {"k" * PAYLOAD_BYTES + "😀": 1}),
    "a result with an emoji": lambda: encode_with_result(f'"{"a" * PAYLOAD_BYTES}😀"'),
    "duplicate keys": lambda: encode_with_result("{" + '"a":1,' * (PAYLOAD_BYTES // 6) + '"a":1}'),
}


@pytest.mark.parametrize("case_name", HUGE_COMMANDS)
def test_decode_rejects_huge_command_in_bounded_memory(case_name):
    text = HUGE_COMMANDS[case_name]()
    tracemalloc.start()
    try:
        assert get_decode_result(text) in ("malformed", "result_limit")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", [OPEN, WRITE, EDIT, build_patch("a"), GET], ids=format_case_id)
def test_encode_round_trips_decoded_command(command):
    assert json.loads(encode_command(decode_command(encode_json(command)).command)) == command


@pytest.mark.parametrize(
    "command",
    [
        Get(workspace="\ud800"),
        Get(workspace=type("\n" + "x" * 2000, (), {})()),
        Settle(workspace="w", operation="o", dispatch="d", outcome={}, result=1e999, proof=""),
    ],
)
def test_encode_rejects_value_that_json_cannot_represent(command):
    with pytest.raises(RejectedError, match="malformed") as exc_info:
        encode_command(command)
    assert len(exc_info.value.message.encode()) < 1024
    assert exc_info.value.message.isprintable()

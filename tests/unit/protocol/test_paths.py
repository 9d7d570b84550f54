"""The path policy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from settleq.protocol.errors import RejectedError
from settleq.protocol.path_quoting import canonicalize_path, decode_path, encode_path
from settleq.protocol.paths import (
    casefold_name,
    validate_admitted_path,
    validate_path,
    validate_tracked_path,
)

LONGEST_PATH = "/".join(["é" * 120] * 17)
IGNORABLE_CODE_POINTS = [
    *range(0x200C, 0x2010),
    *range(0x202A, 0x202F),
    *range(0x206A, 0x2070),
    0xFEFF,
]
WINDOWS_DEVICES = [
    "CON",
    "prn",
    "Aux",
    "nUL",
    "CONIN$",
    "conout$",
    "COM1",
    "com9",
    "LPT1",
    "lpt³",
    "COM¹",
    "lpt0",
]
VALID_PATHS = [
    *["a", "src/a.py", " a", "a b", ".a", "..a", "😀", "e\u0301", "é" * 127 + "a", LONGEST_PATH],
    *[
        "/".join("a" * 65),
        "COM0",
        "com10",
        "lpt⁴",
        "console",
        "aux c",
        "lpt01",
        "a.con",
        "conin",
        "git",
        "git~2",
    ],
    *[".github/x", ".gitignore", "a.git", ".gitattributes", "a/.gitattributes", ".g\u200bit"],
]
INVALID_PATHS = [
    *["", "/a", "a/", "a//b", ".", "..", "./a", "a/../b", "a.", "a ", "a./b", "a /b", "..."],
    *["é" * 128, LONGEST_PATH + "a", "/".join("a" * 66)],
    *[f"a{character}b" for character in '\\<>:"|?*\0\n\x1f\x7f\x85\x9f'],
    *[
        template.format(device)
        for device in WINDOWS_DEVICES
        for template in ("{}", "a/{}.tar.gz/b", "{} .c", "a/{}  .c/b")
    ],
    *[".git", "a/.GIT/config", "git~1", "GiT~1/a", ".GitAttributes", ".gitattribute\u017f"],
    *[f".g{chr(code_point)}it" for code_point in IGNORABLE_CODE_POINTS],
    *["caf\udce9", ".git\uffff", "a/.G\u200cit\ufffex"],
    *[".gitattributes\ufeff", "\u200c" * 80 + ".git"],
]


def format_case_id(path):
    return ascii(path)[:30]


@pytest.mark.parametrize("path", VALID_PATHS, ids=format_case_id)
def test_validate_path_accepts_valid_path(path):
    validate_path(path)


@pytest.mark.parametrize("path", INVALID_PATHS, ids=format_case_id)
def test_validate_path_rejects_invalid_path_with_safe_message(path):
    with pytest.raises(RejectedError) as exc_info:
        validate_path(path)
    assert exc_info.value.code == "bad_path"
    assert exc_info.value.message.isprintable()
    assert len(exc_info.value.message.encode()) < 1024


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ABC", "abc"), ("E\u200d\u0301", "é"), ("Straße", "strasse"), ("\u01f0", "\u01f0")],
)
def test_casefold_name_normalises_case_and_unicode(name, expected):
    assert casefold_name(name) == expected


@pytest.mark.parametrize(
    "path",
    ["", "/a", "a/", "a/../b", "a\0", r'"a\000"', r'"\056git/x"', "\n" * 999],
    ids=format_case_id,
)
def test_validate_tracked_path_rejects_path_that_no_tree_has(path):
    with pytest.raises(RejectedError, match="bad_path"):
        validate_tracked_path(path)


@given(
    st.lists(st.sampled_from([b'"', b"\\", b"n", b"351", b"\xe9", "é".encode(), b"\n"]), min_size=1)
)
def test_encode_path_has_one_json_form_for_each_name(pieces):
    path = b"".join(pieces).decode(errors="surrogateescape")
    json_form = encode_path(path).encode().decode()
    assert decode_path(json_form) == decode_path(canonicalize_path(json_form)) == path
    validate_admitted_path(canonicalize_path(json_form))

"""The built-in tools, and the diffs in their results."""

import tracemalloc
from contextlib import suppress
from hashlib import sha1
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from settleq import Edit, File, MultiEdit, NoEffectError, Patch, Write, WriteText
from settleq.protocol.canonical_json import encode_canonical
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.reads import MAX_FILE_BYTES
from settleq.tools import transforms
from settleq.tools.diffs import build_tool_result
from settleq.tools.entries import TreeEntry
from settleq.tools.transforms import apply_tool
from tests.support.git import make_repository, run_git

BOM = "\ufeff"
EXECUTABLE = 0o100755
MIB = 1024 * 1024


def hash_blob(data):
    return sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def run_tool(tool, files, has_base=False):
    """Apply `tool` to `files`, a dict of contents by path. Files named *.sh are executable."""

    def find_entry(path):
        if path not in files:
            return None
        data = files[path] if isinstance(files[path], bytes) else files[path].encode()
        return TreeEntry.from_content(data, EXECUTABLE if path.endswith(".sh") else 0o100644)

    tree = SimpleNamespace(
        find_entry=find_entry, build_not_found_error=lambda path: WorkspaceError("not_found", path)
    )
    return apply_tool(tool, tree, has_base=has_base)


def build_result(changes, max_bytes):
    object_ids = [change.new and change.new.object_id for change in changes]
    return build_tool_result(changes, max_bytes, object_ids)


def get_failure_message(tool, files):
    with pytest.raises(NoEffectError) as exc_info:
        run_tool(tool, files)
    return str(exc_info.value)


@pytest.mark.parametrize(
    ("text", "old", "new", "replace_all", "expected"),
    [
        ("a b c", "b", "é", False, "a é c"),
        ("a", "a", "", False, ""),
        ("a a", "a", "aa", True, "aa aa"),
        ("aaa", "aa", "b", True, "ba"),
        ("a\r\nb\r\n", "a\nb", "x\ny\nz", False, "x\r\ny\r\nz\r\n"),
        ("a\r\nb\r\n", "a", "x\ny", False, "x\r\ny\r\nb\r\n"),
        ("a\r\nb\r\n", "a\n", "x\r\ny\n", False, "x\r\ny\r\nb\r\n"),
        ("a\r\nb\r\n", "\nb", "", False, "a\r\n"),
        ("a\r\nb\r\n", "\r\n", "\n", True, "a\nb\n"),
        ("a\r\nb\r\nc\r\n", "a\r\nb", "a\nx\nb", False, "a\r\nx\r\nb\r\nc\r\n"),
        ("a\r\nb\r\n", "a\r\nb\r\n", "a\nx\nb\n", False, "a\r\nx\r\nb\r\n"),
        ("a\r\nb\r\nc", "a\r\nb\nc", "x", False, "x"),
        ("a\r\nb\r\n", "a\r\n", "a\n", False, "a\r\nb\r\n"),
        ("a\r\nb\r\n", "a\r", "x", False, "x\r\nb\r\n"),
        ("a\r\nb\r\n", "\r", "", True, "a\nb\n"),
        ("a\r\nb\r\n", "\n", "\r\n", True, "a\r\nb\r\n"),
        ("a\nb\n", "a", "x\r\ny", False, "x\ny\nb\n"),
        ("a\nb\n", "\n", "\r\n", True, "a\r\nb\r\n"),
        ("a", "a", "x\r\ny\nz", False, "x\ny\nz"),
        ("a\r\nb\nc\n", "a\r\nb", "a\nx\nb", False, "a\r\nx\r\nb\nc\n"),
        ("a\r\nb\nc\n", "a\nb", "x\ny", False, "x\r\ny\nc\n"),
        ("a\r\nb\nc\r\nd\n", "a\nb\nc", "a\nB\nc", False, "a\r\nB\nc\r\nd\n"),
        ("a\r\nb\nc\r\n", "b", "x\ny", False, "a\r\nx\ny\nc\r\n"),
        ("a\r\nb\n", "\n", "\r\n", True, "a\r\nb\r\n"),
        ("a\r\nb\nc\n", "b\nc", "x\ny", False, "a\r\nx\ny\n"),
        ("a\r\nb\nc\n", "\nb", "\nx", False, "a\r\nx\nc\n"),
        ("a\r\na\n", "a\n", "a\na\n", True, "a\r\na\r\na\na\n"),
        (f"{BOM}a\r\n", "a\n", "b\n", False, f"{BOM}b\r\n"),
        (f"{BOM}a", f"{BOM}a", "b", False, f"{BOM}b"),
        (f"{BOM}a a", f"{BOM}a", f"{BOM}b", False, f"{BOM}b a"),
        (f"{BOM}a{BOM}b", BOM, "", True, f"{BOM}ab"),
    ],
)
def test_edit_replaces_text_and_preserves_line_endings(text, old, new, replace_all, expected):
    (change,) = run_tool(Edit("f.sh", old, new, replace_all), {"f.sh": text})
    assert change.new.read_content().decode() == expected
    assert (change.new.object_id, change.new.mode) == (hash_blob(expected.encode()), EXECUTABLE)


@pytest.mark.parametrize(
    ("text", "old", "message"),
    [
        ("a  b", "a b", "no_match"),
        ("a", "A", "no_match"),
        ("é", "e\u0301", "only in the Unicode form NFC"),
        ("a\nb", "a\r\nb", "no_match"),
        ("a", "", "no_match: `old_string` is empty"),
        (f"{BOM}xa", f"{BOM}a", "no_match"),
        ("aaa", "aa", "ambiguous_match: `old_string` has 2 matches at line(s) 1."),
        ("a\nb\na\r\na", "a", "3 matches at line(s) 1, 3, 4."),
        ("a\r\nb\na\nb", "a\nb", "2 matches at line(s) 1, 3."),
        ("a\n" * 99, "a", "over 50 matches at line(s) 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, …"),
        (b"a\0", "a", "not_text"),
        pytest.param("a" + "b" * MAX_FILE_BYTES, "a", "too_large: 'f'", id="large"),
        pytest.param("a".ljust(MAX_FILE_BYTES), "a", "too_large: The edited", id="grown"),
    ],
)
def test_edit_reports_why_it_cannot_apply(text, old, message):
    assert message in get_failure_message(Edit("f", old, "new"), {"f": text})


@given(
    lines=st.lists(st.text("ab", max_size=2), min_size=2, max_size=4),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    old=st.text("ab\r\n", min_size=1, max_size=3),
    new=st.text("ab\r\n", max_size=4),
)
@example(lines=["", "a"], line_ending="\n", old="a", new="\r\r")
def test_edit_never_mixes_uniform_line_endings(lines, line_ending, old, new):
    text = line_ending.join([*lines, old.replace("\r", "").replace("\n", line_ending)])
    with suppress(NoEffectError):
        (change,) = run_tool(Edit("f", old, new, replace_all=True), {"f": text})
        edited = change.new.read_content()
        assert edited.count(b"\r\n") in (0, edited.count(b"\n"))


@pytest.mark.parametrize(
    ("content", "tool", "expected"),
    [
        (b"// caf\xe9\nint limit = 1;\n", Edit("f", "1", "2"), b"// caf\xe9\nint limit = 2;\n"),
        (b"caf\xe9\r\nx\r\n", Edit("f", "caf\\xe9\nx", "th\\xe9\n"), b"th\xe9\r\n\r\n"),
        (b'\xe9 "\\xff"', Edit("f", "\\xff", "\\xfe"), b'\xe9 "\\xfe"'),
        (b"\xff \xc3\xa9 a", Edit("f", "é a", "é b"), b"\xff \xc3\xa9 b"),
        (b'"\\xe9"', Edit("f", "\\xe9", "\\xe8"), b'"\\xe8"'),
        ("a\r\n".encode("utf-16"), Edit("f", "a", "é\nb"), "é\r\nb\r\n".encode("utf-16")),
        (b"a\r\n", WriteText("f", "x\ny\n", "any"), b"x\r\ny\r\n"),
        (b"a\r\n", WriteText("f", "x\r\ny\n", "any"), b"x\r\ny\r\n"),
        (b"a\r\nb\na\nc\n", WriteText("f", "a\nb\nx\na\n", "any"), b"a\r\nb\nx\na\n"),
        (b"a\n", WriteText("f", "x\r\n", "any"), b"x\r\n"),
        (f"{BOM}a\r\n".encode(), WriteText("f", "x\n", "any"), f"{BOM}x\r\n".encode()),
        (f"{BOM}a".encode(), WriteText("f", f"{BOM}x", "any"), f"{BOM}x".encode()),
        (b"\xfe\xff\0a", WriteText("f", "x", "any"), b"\xfe\xff\0x"),
        (b"caf\xe9", WriteText("f", "café", "any"), "café".encode()),
        (b"\0\r\n", WriteText("f", "x\n", "any"), b"x\n"),
        (b"a\r\n", Write("f", "x\n", "any"), b"x\n"),
        (b"a", MultiEdit((Edit("f", "a", "b"), Edit("f", "b", "c", expect=hash_blob(b"a")))), b"c"),
    ],
)
def test_tool_keeps_conventions_and_other_bytes_of_file(content, tool, expected):
    (change,) = run_tool(tool, {"f": content})
    assert change.new.read_content() == expected


@pytest.mark.parametrize(
    "tool", [Edit("f", "caf", "thé"), Edit("f", "caf", "\\xe9"), WriteText("f", "caf\\xe9!", "any")]
)
def test_tool_refuses_to_corrupt_file_of_unknown_encoding(tool):
    assert get_failure_message(tool, {"f": b"caf\xe9"}).startswith("not_text: 'f' is not UTF-8")


def test_multi_edit_names_the_edit_that_failed():
    tool = MultiEdit((Edit("a", "1", "2"), Edit("b", "1", "2")))
    message = get_failure_message(tool, {"a": "1", "b": "0"})
    assert message.startswith("no_match: Edit 2 of 2, in 'b', failed, so none was applied.")


def test_multi_edit_fails_when_edits_rewrite_too_many_bytes(monkeypatch):
    monkeypatch.setattr(transforms, "MAX_MULTI_EDIT_BYTES", 25)
    tool = MultiEdit((Edit("f", "a", "a"),) * 3)
    assert "The first 3 edits rewrite 30 bytes" in get_failure_message(tool, {"f": "a".ljust(10)})


@pytest.mark.parametrize("text", ["a\n", "a\r\n", "a\na\r\n"])
def test_edit_rejects_oversized_result_before_allocating_it(text):
    tool = Edit("f", "a\n", "b" * 10_000, replace_all=True)
    tracemalloc.start()
    try:
        assert get_failure_message(tool, {"f": text * 10_000}).startswith("too_large")
        assert tracemalloc.get_traced_memory()[1] < MAX_FILE_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("tool", "has_base", "is_changed", "executable"),
    [
        (Write("new", ""), False, True, False),
        (Write("new", "x", "absent"), False, True, False),
        (Write("f.sh", "old"), False, False, True),
        (Write("f.sh", "x", hash_blob(b"old")), False, True, True),
        (Write("f.sh", "x", "any"), False, True, True),
        (Write("f.sh", "x"), True, True, True),
        (Edit("f.sh", "old", "old"), False, False, True),
        (Patch((File("f.sh", "old", executable=False),)), False, True, False),
        (Patch((File("f.sh", None),)), True, True, True),
        (Patch((File("new", None, expect="any"),)), False, False, False),
    ],
)
def test_apply_tool_succeeds_when_precondition_holds(tool, has_base, is_changed, executable):
    (change,) = run_tool(tool, {"f.sh": "old"}, has_base)
    is_executable = (entry := change.new or change.old) is not None and entry.mode == EXECUTABLE
    assert (change.is_effective, is_executable) == (is_changed, executable)


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (Write("f", "x"), "expect_required: 'f' exists. To replace it"),
        (Patch((File("a", "x"), File("f", None))), "expect_required: 'f' exists. To delete it"),
        (Write("f", "old", "absent"), "file_changed: 'f' already exists"),
        (Write("f", "x", hash_blob(b"x")), "file_changed: 'f' has changed"),
        (Write("g", "x", hash_blob(b"old")), "file_changed: 'g' no longer exists"),
        (Edit("f", "old", "x", expect=hash_blob(b"x")), "file_changed: 'f' has changed"),
        (Edit("g", "old", "x"), "not_found"),
        (Patch((File("g", None),)), "not_found"),
    ],
)
def test_apply_tool_fails_when_precondition_is_violated(tool, message):
    assert get_failure_message(tool, {"f": "old"}).startswith(message)


def test_diff_applies_with_git(tmp_path):
    heading = "x" + "é" * 80 + "\n" + " \n" * 9
    # The old content, the new content and the new executable bit of each path.
    cases = {
        "plain": ("a\nb\n", "a\nc\n", False),
        "no newline": ("a", "b", False),
        "crlf": (f"{BOM}a\r\nb\r\n", f"{BOM}a\r\nc\r\n", False),
        "heading": (f"{heading}a\n", f"{heading}b\n", False),
        "large": ("line\n" * 50_000, "x\n", False),
        "d/é ü": (None, "new\n", True),
        "empty": (None, "", False),
        "emptied": ("a\n", "", False),
        "was empty": ("", None, False),
        "deleted.sh": ("a\n", None, True),
        "mode é": ("a\n", "a\n", True),
        "both.sh": ("a\n", "b\n", False),
    }
    files = {path: old for path, (old, _, _) in cases.items() if old is not None}
    repository = make_repository(tmp_path / "r", files)
    run_git(repository, "update-index", "--chmod=+x", "deleted.sh", "both.sh")
    tool = Patch(
        tuple(File(path, new, is_executable) for path, (_, new, is_executable) in cases.items())
    )
    result = build_result(run_tool(tool, files, has_base=True), MIB)
    run_git(repository, "apply", "--cached", input=result.diff.encode())
    assert run_git(repository, "ls-files", "--stage", "-z").split("\0")[:-1] == [
        f"{100755 if is_executable else 100644} {hash_blob(new.encode())} 0\t{path}"
        for path, (_, new, is_executable) in sorted(cases.items())
        if new is not None
    ]
    assert "deleted file mode 100755" in result.diff
    assert not result.truncated


@pytest.mark.parametrize(
    ("old", "expected_prefix"),
    [(b"\0", "Binary files"), (b"a" * 9 * MIB, "Files")],
    ids=["nul", "large"],
)
def test_diff_omits_hunks_when_file_is_binary_or_oversized(old, expected_prefix):
    result = build_result(run_tool(Write("f", "x", "any"), {"f": old}), MIB)
    assert result.diff == f"diff --git a/f b/f\n{expected_prefix} a/f and b/f differ\n"


@pytest.mark.parametrize("file_count", [1, 20, 1000])
def test_tool_result_fits_size_limit(file_count):
    files = tuple(File(f"f{index}", '"é\x01😀\n' * 90) for index in range(file_count))
    changes = run_tool(Patch(files), {})
    untruncated_result = build_result(changes, 4 * MIB)
    assert (len(untruncated_result.blobs), untruncated_result.truncated) == (file_count, False)
    for limit in [*range(1024, 2048), *range(43_000, 43_100), MIB]:
        result = build_result(changes, limit)
        assert len(encode_canonical(result)) <= limit
        assert result.blobs == untruncated_result.blobs[: max(1, len(result.blobs))]
        assert untruncated_result.diff.startswith(result.diff)
        assert result.truncated == (result != untruncated_result)

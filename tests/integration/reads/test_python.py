"""The read calls of `Workspace`, against a real owner."""

from pathlib import Path

import pytest

from settleq import ArgumentError, NoEffectError, SetupError, SkippedFile
from settleq.protocol.reads import Grep
from tests.support.git import run_git


def get_paths(items):
    return [item.path for item in items]


def test_read_returns_exact_text_or_symlink_target(workspace, repository):
    assert workspace.read("text/bom.txt").text == "\ufefffirst\r\nsecond\r\n"
    link = workspace.read("opaque/link")
    expected_blob = run_git(repository, "rev-parse", "HEAD:opaque/link")
    assert (link.text, link.symlink, link.blob) == ("../lib", True, expected_blob)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("text/latin1.c", "not_text.*0xe9 at offset 6.*`read_bytes`"),
        ("text/utf16.txt", "not_text.*UTF-16.*`read_bytes`"),
        ("opaque/image", "not_text.*binary.*`read_bytes`"),
        ("opaque/large.txt", "too_large.*`read_bytes`"),
        ("opaque/link/a.py", "symlink.*'../lib'"),
        ("opaque/module", "submodule"),
        ("opaque/module/a", "submodule"),
        ("setup.py/a", "not_found.*is a file"),
        ("", "directory"),
        ("SETUP.py", "not_found.*'setup.py' does.*case"),
        ("src/deep/name.py", "not_found.*'Src/Deep/Name.py' does"),
        ("src/missing.py", "not_found.*'Src' does"),
        ("text/cafe\u0301", r"not_found.*'text/café' does.*caf\\xe9"),
        ("lib/missing.py", "not_found.*does not exist. List"),
    ],
)
def test_read_names_cause_and_remedy(workspace, path, message):
    with pytest.raises(NoEffectError, match=message):
        workspace.read(path)


def test_every_read_call_suggests_case_variant(workspace):
    for call in (
        lambda: workspace.list("LIB"),
        lambda: workspace.glob("*", "LIB"),
        lambda: workspace.grep("a", "LIB"),
        lambda: workspace.fetch(["LIB/a.py"]),
        lambda: workspace.read_slice("LIB/a.py"),
    ):
        with pytest.raises(NoEffectError, match="but 'lib"):
            call()


def test_list_returns_tree_id_of_directory_only(workspace, repository):
    expected = run_git(repository, "rev-parse", "HEAD:lib")
    assert workspace.list("lib/").tree == workspace.list("lib", recursive=True).tree == expected
    assert workspace.list("setup.py").tree is None


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("*.py", "", ["setup.py"]),
        ("./*.py", "", ["setup.py"]),
        ("*.py", "lib/", ["lib/.hidden.py", "lib/a.py"]),
        ("**/?.py", "", ["lib/a.py", "lib/deep/c.py"]),
        ("lib/**/{a,{b,c}}.{py,ts}", "", ["lib/a.py", "lib/b.ts", "lib/deep/c.py"]),
        ("{setup.py,Src/**}", "", ["Src/Deep/Name.py", "setup.py"]),
        ("lib/[^a].*", "", ["lib/b.ts"]),
        ("lib[!x]a.py", "", []),
        ("setup.py/**", "", []),
        (r"lib/\[id\]/?.tsx", "", ["lib/[id]/é.tsx"]),
        ("*", "lib/[id]", ["lib/[id]/é.tsx"]),
        ("**/[dD]eep/", "", ["Src/Deep", "lib/deep"]),
        pytest.param("**/" * 30 + "*語" * 40 + "x", "", [], id="backtracking"),
    ],
)
def test_glob_returns_matching_paths(workspace, pattern, path, expected):
    assert get_paths(workspace.glob(pattern, path).entries) == expected


@pytest.mark.parametrize("pattern", ["", "../*", "*.{py", "{a,b}" * 30])
def test_glob_rejects_invalid_pattern(workspace, pattern):
    with pytest.raises(NoEffectError, match="bad_pattern"):
        workspace.glob(pattern)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("A;$", ("text/crlf.cs", 1, "using A;")),
        (r"B;\r$", ("text/crlf.cs", 2, "using B;")),
        ("^first$", ("text/bom.txt", 1, "first")),
        ("limit", ("text/latin1.c", 2, "int limit = 1;")),
        ("caf.$", ("text/latin1.c", 1, r"// caf\xe9")),
        (r"caf\xe9", ("text/latin1.c", 1, r"// caf\xe9")),
        ("^wide é$", ("text/utf16.txt", 1, "wide é")),
        ("marker", ("text/controls.txt", 2, "marker")),
    ],
)
def test_grep_finds_line_in_any_text_file(workspace, pattern, expected):
    (match,) = workspace.grep(pattern, "text").matches
    assert (match.path, match.line, match.text) == expected


def test_grep_shows_match_in_long_line(workspace):
    (match,) = workspace.grep("needle", "long").matches
    assert (match.column, match.truncated) == (451, True)
    assert match.text == f"…{'é' * 100}needle{'x' * 294}…"
    (match,) = workspace.grep("needle.*", "long").matches
    assert "éneedlex" in match.text
    assert len(match.text) < 1000


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("*.py", "", ["lib/a.py", "lib/deep/c.py"]),
        ("?.{ts,txt}", "", ["lib/b.ts"]),
        ("./*.py", "lib", ["lib/a.py"]),
        ("lib/*.py", "lib", ["lib/a.py"]),
        ("deep/", "", ["lib/deep/c.py"]),
        ("!*.py", "lib", ["lib/b.ts"]),
        ("!deep", "lib", ["lib/a.py", "lib/b.ts"]),
        ("*.py", "lib/a.py", ["lib/a.py"]),
    ],
)
def test_grep_selects_files_by_glob(workspace, glob, path, expected):
    assert get_paths(workspace.grep("needle", path, glob=glob, files_only=True).matches) == expected


def test_grep_returns_context(workspace):
    first, _, last = workspace.grep("needle", "lib/a.py", context=2).matches
    assert (first.before, first.after) == (("one",), ("three", "needle"))
    assert (last.before, last.after) == (("six", "seven"), ())
    with pytest.raises(ArgumentError, match="`context` must be from 0 to 100"):
        workspace.grep("needle", context=-1)


def test_grep_reports_skipped_files_and_limit(workspace):
    result = workspace.grep("needle", "opaque")
    assert (result.matches, result.truncated, result.skipped_count) == ((), False, 5)
    assert result.skipped == (
        SkippedFile("opaque/large.bin", "too_large"),
        SkippedFile("opaque/large.txt", "too_large"),
        SkippedFile("opaque/link", "symlink"),
        SkippedFile("opaque/module", "submodule"),
        SkippedFile("opaque/image", "binary"),
    )
    result = workspace.grep("line", "long")
    assert (len(result.matches), result.truncated) == (500, True)
    assert (result.limit, result.stopped_at) == ("matches", "long/lines.txt")


@pytest.mark.parametrize(
    ("method", "arguments", "parameter"),
    [
        ("read", {"path": Path("setup.py")}, "path"),
        ("read", {"path": b"setup.py"}, "path"),
        ("read", {"path": "setup.py", "revision": True}, "revision"),
        ("read", {"path": "setup.py", "timeout": "1"}, "timeout"),
        ("read_slice", {"path": "setup.py", "offset": 1.0}, "offset"),
        ("list", {"path": None}, "path"),
        ("list", {"recursive": "no"}, "recursive"),
        ("glob", {"pattern": b"*"}, "pattern"),
        ("grep", {"pattern": "a", "glob": ["*.py"]}, "glob"),
        ("grep", {"pattern": "a", "context": "1"}, "context"),
        ("fetch", {"paths": "setup.py"}, "paths"),
        ("fetch", {"paths": iter([b"setup.py"])}, "paths"),
    ],
)
def test_read_calls_reject_argument_of_wrong_type(workspace, method, arguments, parameter):
    with pytest.raises(ArgumentError, match=f"`{parameter}.*must be"):
        getattr(workspace, method)(**arguments)


class FutureGrep(Grep, frozen=True, kw_only=True, tag="grep"):
    multiline: bool = True


class FutureRequest(Grep, frozen=True, kw_only=True, tag="blame"):
    pass


@pytest.mark.parametrize(
    ("request_type", "feature"),
    [
        (lambda **fields: FutureGrep(**fields, multiline=False), "multiline"),
        (FutureRequest, "blame"),
    ],
)
def test_read_asks_for_upgrade_when_owner_is_older(workspace, monkeypatch, request_type, feature):
    monkeypatch.setattr("settleq.client.workspace_reader.Grep", request_type)
    with pytest.raises(SetupError, match=f"older version.*`{feature}`.*upgrade"):
        workspace.grep("a")

"""Where attributes come from, and which paths they refuse, compared with `git check-attr`."""

import subprocess

import pytest

from tests.support.commit_builder import CommitBuilderHarness
from tests.support.git import commit_entries, commit_files, make_repository, run_git

PATHS = [
    *("x.bin", "X.BIN", "a b.bin", "é.bin", "x.txt", "[x]", "-", "#x", "!x", "7"),
    *("d/x.bin", "d/x.txt", "d/e/x.bin", "d/e/f/x.txt", "e/d/x.bin"),
]
PATTERNS = ["*.bin", "d/", "d/**/x.*", "d[/]x.bin", '"\\303\\251.bin"', "\\!x"]
ATTRIBUTES_CASES = [
    *({".gitattributes": f"{pattern} filter=lfs\n"} for pattern in PATTERNS),
    {".gitattributes": " *.bin\tfilter=lfs\r\nx.* -filter\r\nd/x.* filter=a !filter\r\n- filter"},
    {".gitattributes": "*.bin filter=lfs", "d/.gitattributes": "/x.bin !filter\ne/** filter=b"},
    {".gitattributes": "[attr]big filter=lfs\n*.txt big", "d/.gitattributes": "*.bin big"},
    {"d/.gitattributes": "[attr]big filter=lfs\n* big"},
    {".gitattributes": "*.bin filter=lfs", ".git/info/attributes": "d/** -filter\n7 filter=x"},
    {".gitattributes": "*.bin big\n[attr]big text", ".git/info/attributes": "[attr]big filter=x"},
]
FILTER_RULE = "*.key filter=crypt\n"


@pytest.fixture(scope="module")
def shared_builder(tmp_path_factory):
    """One builder for all cases, so that state leaked from an earlier case causes a failure."""
    return CommitBuilderHarness(make_repository(tmp_path_factory.mktemp("attributes") / "repo", {}))


@pytest.fixture
def builder(tmp_path, monkeypatch):
    """A builder whose user has the home directory `tmp_path`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(tmp_path / "system"))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM"):
        monkeypatch.delenv(name, raising=False)
    return CommitBuilderHarness(make_repository(tmp_path / "repo", {}))


@pytest.fixture
def started_commands(monkeypatch):
    """The command line of each process that this process starts."""
    commands, start_process = [], subprocess.Popen

    def record_command(command, **options):
        commands.append(command)
        return start_process(command, **options)

    monkeypatch.setattr(subprocess, "Popen", record_command)
    return commands


def write_files(directory, files):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


@pytest.mark.parametrize("files", ATTRIBUTES_CASES, ids=lambda files: ascii([*files.values()])[:50])
def test_filtered_paths_match_git(shared_builder, files):
    empty_files = dict.fromkeys([".gitattributes", "d/.gitattributes", ".git/info/attributes"], "")
    commit_files(shared_builder.path, empty_files | files)
    output = run_git(shared_builder.path, "check-attr", "-z", "filter", "--", *PATHS)
    expected = [
        path
        for path, value in zip(PATHS, output.split("\0")[2::3], strict=True)
        if value not in ("unspecified", "unset", "set")
    ]
    assert [path for path in PATHS if shared_builder.find_error_code({path: "x"})] == expected


@pytest.mark.parametrize(
    "files",
    [
        {"repo/.git/info/attributes": FILTER_RULE},
        {".config/git/attributes": FILTER_RULE},
        {".gitconfig": "[core]\nattributesFile = ~/rules", "rules": FILTER_RULE},
        {".config/git/config": "[core]\nattributesFile = rules", "repo/rules": FILTER_RULE},
        {"system": "[core]\nattributesFile = ~/rules", "rules": FILTER_RULE},
        {
            ".gitconfig": '[includeIf "gitdir:repo/"]\npath = included',
            "included": "[core]\nattributesFile = ~/rules",
            "rules": FILTER_RULE,
        },
        {".config/git/attributes": "*.KEY filter=crypt", ".gitconfig": "[core]\nignoreCase"},
    ],
    ids=" ".join,
)
def test_builder_follows_each_source_of_attributes_while_it_runs(builder, tmp_path, files):
    for path, text in files.items():
        assert builder.find_error_code({"a.key": "secret"}) is None
        write_files(tmp_path, {path: text})
    assert builder.find_error_code({"a.key": "secret"}) == "filtered_path"
    write_files(tmp_path, {path: "#" * len(text)})
    assert builder.find_error_code({"a.key": "secret"}) is None


def test_builder_ignores_served_working_tree_index_and_head(builder):
    commit_files(builder.path, {".gitattributes": FILTER_RULE})
    run_git(builder.path, "config", "attr.tree", "HEAD")
    assert builder.find_error_code({"a.key": "x"}, base_revision="HEAD^") is None
    write_files(builder.path, {".gitattributes": ""})
    assert builder.find_error_code({"a.key": "x"}) == "filtered_path"


def test_builder_uses_attributes_files_as_change_leaves_them(builder):
    commit_files(builder.path, {"d/.gitattributes": FILTER_RULE, "d/old.key": "pointer"})
    commit_entries(builder.path, {"e/.gitattributes": ("120000", FILTER_RULE.encode())})
    assert builder.find_error_code({"d/.gitattributes": None, "d/a.key": "x"}) is None
    assert builder.find_error_code({"d/a.key": "x"}) == "filtered_path"
    assert builder.find_error_code({"d/old.key": None, "e/a.key": "x"}) is None
    args = {"path": "d/old.key", "old_string": "secret", "new_string": "new"}
    assert builder.find_error_code({}, tool="Edit", args=args) == "filtered_path"


def test_builder_discards_macros_of_failed_candidate(builder):
    commit_files(builder.path, {".gitattributes": "*.bin big\n*.psd filter=lfs"})
    files = {".gitattributes": "[attr]big filter=lfs\n*.bin big", "x.bin": "x"}
    assert builder.find_error_code(files) == "filtered_path"
    assert builder.find_error_code({"x.bin": "x"}) is None


def test_builder_runs_no_configured_program(builder, tmp_path):
    commit_files(builder.path, {".gitattributes": "* text diff=x\n" + FILTER_RULE, "a": "a\n"})
    program = tmp_path / "hooks/post-index-change"
    write_files(tmp_path, {program: f"#!/bin/sh\ntouch {tmp_path}/executed\n"})
    program.chmod(0o755)
    config = (
        f"[core]\nhooksPath = {program.parent}\nfsmonitor = {program}\n"
        f'[filter "crypt"]\nclean = {program}\nrequired\n[diff "x"]\ntextconv = {program}\n'
    )
    write_files(tmp_path, {".gitconfig": config})
    assert builder.find_error_code({"a": "b\r\n"}) is None
    assert builder.find_error_code({"a.key": "b\r\n"}) == "filtered_path"
    assert not (tmp_path / "executed").exists()


def test_builder_starts_no_process_for_ordinary_edit(builder, started_commands):
    commit_files(builder.path, {"crlf": "a\r\n"})
    commit_entries(builder.path, {".gitattributes": ("100644", b"* text=auto ident")})
    commit_entries(builder.path, {"d/.gitattributes": ("100644", b"*.bat eol=crlf")})
    builder.build_candidate({"first": "a\n"})
    started_commands.clear()
    for files in ({"a": "$Id$\n"}, {"d/e/a.bat": "a\n"}, {"crlf": "b\r\n"}, {"image": "\0\r\n"}):
        builder.build_candidate(files)
    assert started_commands == []


def test_builder_starts_fixed_number_of_processes_for_many_paths(builder, started_commands):
    commit_files(builder.path, {".gitattributes": "* text"})
    started_commands.clear()
    builder.build_candidate({f"{index % 10}/{index}": "a\r\n" for index in range(1000)})
    assert len(started_commands) < 10


def test_builder_fails_only_that_change_when_matching_times_out(tmp_path):
    """Some versions of Git take exponential time for this pattern."""
    rules = "**/a/" * 20 + "**/c filter=x\n" + "*a" * 30 + " filter=x"
    repository = make_repository(tmp_path / "repo", {".gitattributes": rules})
    builder = CommitBuilderHarness(repository, timeout=0.5)
    assert builder.find_error_code({"a/" * 60 + "a" * 200 + "b": "x"}) in ("too_large", None)
    builder.converter = CommitBuilderHarness(repository).converter
    assert builder.find_error_code({".gitattributes": ""}) is None

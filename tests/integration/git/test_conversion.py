"""The blobs that the commit builder stores, compared with those of `git add`."""

import base64
import os
import random

import pytest

from settleq.git.conversion import ContentConverter
from settleq.git.encodings import MAX_ENCODED_BYTES
from settleq.git.repository import Repository
from settleq.owner.operation import Unchanged
from settleq.protocol.errors import NoEffectError
from settleq.tools.entries import PathChange, TreeEntry
from tests.support.commit_builder import CommitBuilderHarness
from tests.support.git import commit_entries, commit_files, list_files, make_repository, run_git

SEED_COUNT = 200 if os.environ.get("CAMPAIGN") == "long" else 12
PATHS = [
    f"{prefix}{name}" for prefix in ("", "d/", "d/e/") for name in ("a.c", "b.C", "c.bat", "d x")
]
PATTERNS = ["*", "*", "*.c", "*.bat", "/a.c", "d/**", "e/*", '"d x"', "[a-b].*"]
SETTINGS = [
    *("text", "-text", "!text", "text=auto", "text=auto", "text=input", "text=other", "binary"),
    *("eol=lf", "eol=crlf", "eol=other", "crlf", "-crlf", "crlf=auto", "ident", "-ident", "macro"),
]
FRAGMENTS = [b"a", b"\n", b"\r\n", "é".encode(), b"x" * 200, b"$Id$", b"$Id: 1 $", b"$Id:", b"$"]
RARE_FRAGMENTS = [b"\r", b"\0", b"\x01", b"\x1a", b"\x1b", b"\x7f", b"\xff"]


def generate_content(generator):
    fragments = generator.choices(FRAGMENTS, k=generator.randrange(8))
    fragments += generator.choices(RARE_FRAGMENTS, k=generator.choice([0, 0, 1]))
    fragments += [b"\r\n"] * generator.randrange(2)
    generator.shuffle(fragments)
    return b"".join(fragments)


def generate_rules(generator, max_line_count):
    patterns = generator.choices([*PATTERNS, "[attr]macro"], k=generator.randint(0, max_line_count))
    lines = (" ".join([pattern, *generator.sample(SETTINGS, 2)]) for pattern in patterns)
    return "\n".join(lines).encode()


def write_bytes(builder, files):
    """Build the candidate that writes `files`, as `{path: bytes}`."""
    entries = [
        {"path": path, "expect": "any", "base64": base64.b64encode(content).decode()}
        for path, content in files.items()
    ]
    return builder.build_candidate({}, tool="Apply", args={"entries": entries})


def rename_path(builder, path, to):
    return builder.build_candidate({}, tool="Rename", args={"path": path, "to": to})


def read_blob(builder, candidate, path):
    return builder.read_object(f"{candidate.commit}:{path}")


def assert_clone_is_clean(builder, candidate):
    clone = builder.path.with_name(candidate.commit)
    run_git(builder.path, "clone", "--no-checkout", builder.path, clone)
    run_git(clone, "checkout", candidate.commit)
    run_git(clone, "read-tree", "HEAD")  # Without file times, Git compares each file's content.
    assert run_git(clone, "status", "--porcelain") == ""


def create_builder(tmp_path, rules, files=frozendict()):
    """Commit `files` before the attributes `rules`, so that Git does not convert them."""
    repository = make_repository(tmp_path / "repo", files)
    commit_entries(repository, {".gitattributes": ("100644", rules.encode())})
    return CommitBuilderHarness(repository)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_builder_stores_same_tree_as_git_add(tmp_path, seed):
    generator = random.Random(seed)
    base_files = {path: generate_content(generator) for path in generator.sample(PATHS, 8)}
    builder = CommitBuilderHarness(repository := make_repository(tmp_path / "repo", base_files))
    run_git(repository, "config", "core.attributesFile", tmp_path / "global")
    for _ in range(3):
        with (repository / ".git/config").open("a") as config_file:
            config_file.write(
                f"[core]\nautocrlf = {generator.choice(['false', 'false', 'true', 'input'])}\n"
                f"eol = {generator.choice(['lf', 'crlf', 'native'])}\n"
                f"ignoreCase = {generator.choice(['true', 'false'])}\n"
            )
        (tmp_path / "global").write_bytes(generate_rules(generator, 2))
        (repository / ".git/info/attributes").write_bytes(generate_rules(generator, 1))
        files = {path: generate_content(generator) for path in PATHS}
        attributes_path = generator.choice([".gitattributes", "d/.gitattributes"])
        files[attributes_path] = generate_rules(generator, 4)

        candidate = write_bytes(builder, files)
        run_git(repository, "read-tree", "HEAD")  # Git would skip a file by its times and size.
        expected_files = list_files(repository, commit_files(repository, files))
        assert list_files(repository, candidate.commit) == expected_files
        assert candidate.result["blobs"] == tuple(expected_files[path][1] for path in sorted(files))


@pytest.mark.parametrize("tool", ["Write", "WriteText"])
def test_write_is_unchanged_when_same_crlf_text_is_written_again(tmp_path, tool):
    builder = create_builder(tmp_path, "*.bat text eol=crlf")
    run_git(builder.path, "config", "core.safecrlf", "true")
    args = {"path": "a.bat", "content": "one\r\ntwo\r\n"}
    first = builder.build_candidate({}, tool=tool, args=args)
    assert first.result["diff"].endswith("+one\n+two\n")
    assert_clone_is_clean(builder, first)
    second = builder.build_candidate({}, base_revision=first.commit, tool=tool, args=args)
    assert isinstance(second, Unchanged)
    assert second.result["blobs"] == first.result["blobs"]


def test_builder_keeps_content_that_checkout_has_cleaned(tmp_path):
    builder = create_builder(tmp_path, "a text\nb filter=lfs")
    args = {"entries": [{"path": path, "text": "x\r\n"} for path in "ab"], "cleaned": True}
    candidate = builder.build_candidate({}, tool="Apply", args=args)
    assert [read_blob(builder, candidate, path) for path in "ab"] == [b"x\r\n"] * 2


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-16LE", "UTF-32BE", "ISO-8859-1"])
def test_builder_stores_utf8_for_text_and_for_bytes_in_working_tree_encoding(tmp_path, encoding):
    builder = create_builder(tmp_path, f"*.txt text working-tree-encoding={encoding}")
    files = {"text.txt": "café!\r\n".encode(), "bytes.txt": "café!\r\n".encode(encoding)}
    candidate = write_bytes(builder, files | {"empty.txt": b""})
    assert {read_blob(builder, candidate, path) for path in files} == {"café!\n".encode()}
    args = {"path": "bytes.txt", "old_string": "é", "new_string": "è"}
    edited = builder.build_candidate({}, base_revision=candidate.commit, tool="Edit", args=args)
    assert read_blob(builder, edited, "bytes.txt") == "cafè!\n".encode()
    assert_clone_is_clean(builder, edited)


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("ISO-8859-1", "€".encode()),
        ("UTF-16", "no byte order mark".encode("utf-16-le")),
        ("UTF-16LE", b"\xff\0\0"),
        ("UTF-16LE", "\ufeffa".encode()),
        ("unknown", b"a"),
    ],
)
def test_builder_refuses_content_that_encoding_cannot_hold(tmp_path, encoding, content):
    builder = create_builder(tmp_path, f"* text\n*.txt working-tree-encoding={encoding}")
    with pytest.raises(NoEffectError, match=r"not_text: Path .b\.txt. has"):
        write_bytes(builder, {"a": b"a\r\n", "b.txt": content})


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-16LE-BOM", "utf-32be"])
def test_builder_refuses_attributes_file_when_checkout_would_be_unparsable(tmp_path, encoding):
    builder = create_builder(tmp_path, "")
    rules = f"* working-tree-encoding={encoding}\n".encode()
    with pytest.raises(NoEffectError, match=r"not_text: .*cannot read attributes") as error:
        write_bytes(builder, {"d/.gitattributes": rules})
    rules += error.value.message.split("`")[-2].encode()
    assert_clone_is_clean(builder, write_bytes(builder, {"d/.gitattributes": rules, "d/a": b"a"}))


def test_rename_has_rename_title_when_file_is_converted(tmp_path):
    builder = create_builder(tmp_path, "*.bat text", {"a.txt": b"a\r\n"})
    candidate = rename_path(builder, "a.txt", "a.bat")
    assert read_blob(builder, candidate, "a.bat") == b"a\n"
    title = run_git(builder.path, "log", "-1", "--format=%s", candidate.commit)
    assert title == "Rename a.txt to a.bat"


def test_converter_streams_large_content(tmp_path):
    rules = "* text ident\n*.16 working-tree-encoding=UTF-16\n*.1 working-tree-encoding=ISO-8859-1"
    repository = Repository(create_builder(tmp_path, rules).path)
    converter = ContentConverter(repository, tmp_path / "conversion")

    def convert_content(path, content):
        """Convert `content`, whose last line ending is split between two pieces."""
        pieces = content[:-1], content[-1:]
        entry = TreeEntry.from_pieces("0" * 40, 0o100644, len(content), lambda: iter(pieces))
        tree = repository.get_head_commit().tree
        (change,) = converter.convert_changes(tree, None, [PathChange(path, None, entry)])
        return change.new.read_content()

    line = "é" * MAX_ENCODED_BYTES
    for path, encoding in {"a": "utf-8", "a.1": "utf-8", "a.16": "utf-16"}.items():
        assert convert_content(path, f"{line}\r\n".encode(encoding)) == f"{line}\n".encode()
    for path, content, code in [
        ("a.1", f"{line}€".encode(), "not_text"),
        ("a.16", line.encode("utf-16-le"), "not_text"),
        ("a.1", f"{line}\n".encode("latin-1"), "too_large"),
    ]:
        with pytest.raises(NoEffectError, match=code):
            convert_content(path, content)


def test_rename_converts_only_files_whose_attributes_change(tmp_path):
    files = {"raw/a.bat": "a\r\n", "raw/sub/b.bat": "b\r\n", "raw/c": "c\r\n", "old.bat": "d\r\n"}
    builder = create_builder(tmp_path, "*.bat text=auto\nraw/** -text", files)

    moved = rename_path(builder, "raw", "src")
    paths = "src/a.bat", "src/sub/b.bat", "src/c"
    assert [read_blob(builder, moved, path) for path in paths] == [b"a\n", b"b\n", b"c\r\n"]
    assert moved.result["blobs"][1] == run_git(builder.path, "rev-parse", f"{moved.commit}:src")
    assert_clone_is_clean(builder, moved)
    run_git(builder.path, "apply", "--cached", input=moved.result["diff"].encode())
    assert run_git(builder.path, "write-tree") == moved.tree

    assert read_blob(builder, rename_path(builder, "raw/c", "c.bat"), "c.bat") == b"c\n"
    assert read_blob(builder, rename_path(builder, "old.bat", "new.bat"), "new.bat") == b"d\r\n"

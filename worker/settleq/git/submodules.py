"""`.gitmodules`, which only Git parses, edits and validates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pygit2.enums import FileMode, ObjectType

from settleq.git.command import GitCommand, GitError
from settleq.git.packfiles import NewObject, iter_pack
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.reads import validate_file_size
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import REGULAR_FILE_MODES, BaseTree, PathChange, TreeEntry

GITMODULES_FILE_NAME = ".gitmodules"
_FSCK_ERROR = re.compile(r"\bgitmodules[A-Z]\w+")
_PARSE_ERROR = "bad config line"


class GitmodulesEditor:
    """Runs Git, in the repository `git_directory`, on files that `file_writer` holds.

    Each method raises `OSError` if Git fails for a reason other than the content.
    """

    def __init__(self, git_directory: Path, file_writer: TemporaryFileWriter) -> None:
        self._git_directory = git_directory
        self._file_writer = file_writer

    def follow_submodules(self, tree: BaseTree, changes: Sequence[PathChange]) -> list[PathChange]:
        """Return what `git mv` or `git rm` also does to `tree` when it makes `changes`.

        Raises `WorkspaceError` if they have a submodule, and `.gitmodules` cannot be parsed.
        """
        new_paths = _find_new_submodule_paths(changes)
        old = tree.find_entry(GITMODULES_FILE_NAME) if new_paths else None
        if old is None or old.mode not in REGULAR_FILE_MODES:
            return []
        validate_file_size(GITMODULES_FILE_NAME, old.size)
        with self._create_directory() as (git, directory):
            file = directory / "gitmodules"
            file.write_bytes(old.read_content())
            for section, path in _read_paths_by_section(git, file).items():
                if new_path := new_paths.get(path):
                    arguments = "--replace-all", "--", f"{section}.path", new_path
                    git.run("config", "--file", file, *map(_encode_argument, arguments))
                elif path in new_paths:
                    git.run("config", "--file", file, "--remove-section", _encode_argument(section))
            new = TreeEntry.from_content(file.read_bytes(), old.mode)
        change = PathChange(GITMODULES_FILE_NAME, old, new)
        return [change] if change.is_effective else []

    def validate_content(self, files: Sequence[tuple[str, TreeEntry]]) -> None:
        """Raise `WorkspaceError` if `git fsck` rejects one of `files`, each a path and an entry."""
        for path, entry in files:
            validate_file_size(quote_truncated(path), entry.size)
        entries = {entry.object_id: entry for _, entry in files}
        objects = [NewObject(ObjectType.BLOB, e.size, e.iter_content) for e in entries.values()]
        objects += map(_build_tree_with_gitmodules, entries)
        with self._create_directory() as (git, directory):
            with (pack_file := directory / "check.pack").open("wb") as file:
                file.writelines(iter_pack(objects))
            try:
                git.run("index-pack", "--strict=gitmodulesParse=error", pack_file)
            except GitError as error:
                if not (match := _FSCK_ERROR.search(error.stderr)):
                    raise
                path = next(path for path, entry in files if entry.object_id in error.stderr)
                # Git's own message quotes the value, and a URL can hold a password.
                raise WorkspaceError(
                    "reserved_path",
                    f"`git fsck` would reject {quote_truncated(path)} with the error {match[0]}."
                    " Correct its content: `git help fsck` explains that error.",
                ) from None

    @contextmanager
    def _create_directory(self) -> Iterator[tuple[GitCommand, Path]]:
        try:
            with self._file_writer.create_directory() as directory:
                yield (
                    GitCommand(directory, environment={"GIT_DIR": str(self._git_directory)}),
                    directory,
                )
        except GitError as error:  # As a `SetupError`, it would stop the owner.
            raise OSError(str(error)) from None


def _find_new_submodule_paths(changes: Sequence[PathChange]) -> dict[str, str | None]:
    """Return the new path of each submodule that `changes` move, or None if they delete it."""
    new_paths: dict[str, str | None] = {}
    for change in changes:
        for leaf in change.iter_leaf_changes():
            if leaf.old and leaf.old.mode == FileMode.COMMIT:
                new_paths.setdefault(leaf.path, None)
            elif leaf.new and leaf.new.mode == FileMode.COMMIT and leaf.source_path:
                new_paths[leaf.source_path] = leaf.path
    return new_paths


def _read_paths_by_section(git: GitCommand, file: Path) -> dict[str, str]:
    try:
        settings = git.read_text("config", "--file", file, "--no-includes", "--null", "--list")
    except GitError as error:
        if _PARSE_ERROR not in error.stderr:
            raise
        raise WorkspaceError(
            "submodule",
            f"Git cannot parse {GITMODULES_FILE_NAME}, which must change with the submodule."
            " Correct that file first.",
        ) from None
    return dict(re.findall(r"(?:\A|(?<=\0))(submodule\.[^\n\0]*)\.path\n([^\0]*)", settings))


def _build_tree_with_gitmodules(blob_id: str) -> NewObject:
    content = b"100644 %b\0%b" % (GITMODULES_FILE_NAME.encode(), bytes.fromhex(blob_id))
    return NewObject(ObjectType.TREE, len(content), lambda: [content])


def _encode_argument(text: str) -> bytes:
    """Encode `text` as UTF-8, as names are in every locale."""
    return text.encode(errors="surrogateescape")

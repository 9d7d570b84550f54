"""Git's own merge, by `git merge-tree --write-tree`, which needs no checkout.

Results are written to a staging repository. As in `git merge`, the configured merge drivers run.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from settleq.git.staging_repository import StagingRepository

OURS_LABEL, THEIRS_LABEL = "HEAD", "MERGE_HEAD"
"""The names of the two sides in conflict markers and in messages."""
_MERGE_TREE = "merge-tree", "--write-tree", "-z", "--name-only", "--messages"
_ATTRIBUTES_ENTRY = re.compile(rb"\x00100\d+ blob (\w+)\t((?:[^\0]*/)?\.gitattributes)(?=\0)")
"""A regular file only, because Git does not follow an attributes file that is a symlink."""


class MergeResult(NamedTuple):
    """A merged tree. After a conflict, it has what `git merge` would leave in a working tree."""

    tree_id: str
    is_clean: bool
    conflicted_paths: list[str]
    conflict_messages: list[str]


def merge_commits(staging: StagingRepository, ours: str, theirs: str) -> MergeResult:
    """Merge the commit `theirs` as `git merge` would in a checkout of the commit `ours`.

    Raises `GitError` if they share no history, or if Git cannot fetch or write an object.
    """
    staging.set_ref(OURS_LABEL, ours)
    staging.set_ref(THEIRS_LABEL, theirs)
    # Git reads attributes from the working tree, and not from the trees that it merges.
    with staging.populate_work_tree(_read_attributes_files(staging, ours)):
        (result,) = _run_merges(staging, [(OURS_LABEL, THEIRS_LABEL)])
    return result


def merge_commit_pairs(
    staging: StagingRepository, pairs: Sequence[tuple[str, str]]
) -> list[MergeResult]:
    """Merge each of `pairs` of commits, in one process, without the commits' own attributes."""
    return _run_merges(staging, pairs, "--allow-unrelated-histories") if pairs else []


def build_pair(staging: StagingRepository, base: str, ours: str, theirs: str) -> tuple[str, str]:
    """Return commits of the trees `ours` and `theirs`, whose merge base has the tree `base`.

    Git has the option `--merge-base` only from version 2.40.
    """
    parent_ids = [staging.create_virtual_commit(base)]
    return (
        staging.create_virtual_commit(ours, parent_ids),
        staging.create_virtual_commit(theirs, parent_ids),
    )


def _run_merges(
    staging: StagingRepository, pairs: Sequence[tuple[str, str]], *options: str
) -> list[MergeResult]:
    lines = "".join(f"{ours} {theirs}\n" for ours, theirs in pairs)
    output = staging.git.run(*_MERGE_TREE, *options, "--stdin", input=lines.encode()).stdout
    fields = iter(os.fsdecode(output).split("\0"))
    return [_parse_result(fields) for _ in pairs]


def _parse_result(fields: Iterator[str]) -> MergeResult:
    is_clean, tree_id = next(fields) == "1", next(fields)
    unmerged_paths = set(takewhile(bool, fields))
    mentioned_paths, messages = set(), []
    while path_count := next(fields):
        *paths, message_type, message = islice(fields, int(path_count) + 2)
        if message_type.startswith("CONFLICT"):
            mentioned_paths.update(paths)
            messages.append(message.removesuffix("\n"))
    # A conflict between directory renames leaves no path unmerged.
    conflicted_paths = [] if is_clean else sorted(unmerged_paths or mentioned_paths)
    return MergeResult(tree_id, is_clean, conflicted_paths, [] if is_clean else messages)


def _read_attributes_files(staging: StagingRepository, commit_id: str) -> dict[str, bytes]:
    """Return the content of each attributes file that applies in a checkout of `commit_id`."""
    listing = b"\0" + staging.git.run("ls-tree", "-r", "-z", commit_id).stdout
    blob_ids = {
        os.fsdecode(path): blob_id.decode()
        for blob_id, path in _ATTRIBUTES_ENTRY.findall(listing)
        if {b"", b".."}.isdisjoint(path.split(b"/"))  # Git would refuse to check these out.
    }
    files = {path: _read_blob(staging, blob_id) for path, blob_id in blob_ids.items()}
    # Before version 2.41, `git merge-tree` ignores `core.attributesFile`. Its rules have the lowest
    # precedence, as do the first lines of the top-level file.
    if "core.attributesfile" in staging.config.values:
        with suppress(OSError):
            global_rules = Path(staging.config.global_attributes_file).read_bytes()
            top_level_rules = files.get(".gitattributes", b"").removeprefix(b"\xef\xbb\xbf")
            files[".gitattributes"] = global_rules + b"\n" + top_level_rules
    return files


def _read_blob(staging: StagingRepository, blob_id: str) -> bytes:
    try:
        return staging.read_object(blob_id)
    except KeyError:  # In a partial clone, the `git` program fetches it.
        return staging.git.run("cat-file", "blob", blob_id).stdout

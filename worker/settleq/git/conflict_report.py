"""The description of a merge's conflicts, for people."""

import re
from collections.abc import Iterator
from contextlib import suppress

from settleq.git import history
from settleq.git.merge import OURS_LABEL, THEIRS_LABEL, MergeResult
from settleq.git.staging_repository import StagingRepository
from settleq.protocol.text import quote_paths

_MAX_NAMED_PATHS = 5
_MAX_LINES_PER_FILE = 200
_MAX_LINE_LENGTH = 500
_HUNK_START = re.compile(rf"<+ {OURS_LABEL}(:|\r?$)")
_HUNK_END = re.compile(rf">+ {THEIRS_LABEL}(:|\r?$)")


def describe_conflicts(staging: StagingRepository, ours: str, result: MergeResult) -> list[str]:
    """Return Git's messages and the conflicting hunks of `result`, a merge into commit `ours`."""
    lines = list(result.conflict_messages)
    changes = history.diff_trees(staging, ours, result.tree_id)
    for path in result.conflicted_paths:
        # A file with markers is a new object. Any other may be absent, or may not be fetched.
        with suppress(KeyError):
            content = staging.read_object(changes[path].new.object_id)
            hunk_lines = list(_iter_hunk_lines(path, content.decode(errors="replace")))
            lines += hunk_lines[:_MAX_LINES_PER_FILE]
            if omitted_count := len(hunk_lines[_MAX_LINES_PER_FILE:]):
                lines.append(f"[{omitted_count} more lines]")
    return lines


def format_paths(paths: list[str]) -> str:
    """Name the first few of `paths` for an error message, and count the others."""
    return quote_paths(paths, _MAX_NAMED_PATHS)


def _iter_hunk_lines(path: str, text: str) -> Iterator[str]:
    depth = 0  # A hunk can overlap the unresolved markers of an earlier merge.
    for line_number, line in enumerate(text.split("\n"), start=1):
        if _HUNK_START.match(line):
            if not depth:
                yield f"{path}:{line_number}:"
            depth += 1
        if depth:
            ellipsis = "…" if len(line) > _MAX_LINE_LENGTH else ""
            yield line[:_MAX_LINE_LENGTH].removesuffix("\r") + ellipsis
            if _HUNK_END.match(line):
                depth -= 1

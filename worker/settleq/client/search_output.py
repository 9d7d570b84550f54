"""The results of searches as lines of text, which the command line and MCP share."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from settleq.protocol.reads import Entry, Matches
from settleq.protocol.text import quote_truncated

_MAX_LISTED_SKIP_COUNT = 10
_MAX_PATH_LENGTH = 200
_BASIC_SYNTAX = re.compile(r"\\[|<>]")


def format_entry(entry: Entry) -> str:
    """Return the path of `entry`, with a trailing slash if it is a directory."""
    return _format_path(entry.path) + ("/" if entry.kind == "directory" else "")


def _format_path(path: str) -> str:
    """Quote `path` as JSON if it would otherwise look like several lines."""
    return json.dumps(path, ensure_ascii=False) if "\n" in path or "\r" in path else path


def format_empty_glob_notice(pattern: str) -> str:
    """Return the notice that nothing matches the glob `pattern`, with a hint where one applies."""
    notice = f"No files match {quote_truncated(pattern)}."
    if not pattern.isascii():
        notice += " A name may be in another Unicode form, so try * for its non-ASCII characters."
    if "[" in pattern.replace(r"\[", ""):
        notice += r" For a literal bracket, write \[."
    if "**" in pattern.split("/"):
        return notice
    recursive_pattern = quote_truncated(f"**/{pattern.removeprefix('./').lstrip('/')}")
    return f"{notice} To match at any depth, use {recursive_pattern}."


def iter_grep_lines(result: Matches, *, files_only: bool) -> Iterator[str]:
    """Yield `result` as grep prints it: `path:1:match`, `path-2-context`, and `--` at each gap."""
    if files_only:
        yield from (_format_path(match.path) for match in result.matches)
        return
    has_context = any(match.before or match.after for match in result.matches)
    is_first_line = True
    for path, matches in groupby(result.matches, key=lambda match: _format_path(match.path)):
        lines: dict[int, str] = {}
        for match in matches:
            context = *match.before, match.text, *match.after
            for number, text in enumerate(context, match.line - len(match.before)):
                lines.setdefault(number, f"{path}-{number}-{text}")
            lines[match.line] = f"{path}:{match.line}:{match.text}"
        for number, line in lines.items():
            if has_context and not is_first_line and number - 1 not in lines:
                yield "--"
            is_first_line = False
            yield line


def iter_grep_notices(result: Matches, pattern: str, *, files_only: bool) -> Iterator[str]:
    """Yield a notice about each thing that the search for `pattern` skipped or truncated."""
    if result.truncated:
        yield _format_limit_notice(result)
    elif result.searched_count == 0 and not result.skipped_count:
        yield "No file was searched. Check the path and the glob."
    elif not result.matches and ("\n" in pattern or r"\n" in pattern):
        yield "A match cannot span lines. Search for one line at a time."
    elif not result.matches and _BASIC_SYNTAX.search(pattern):
        yield r"In RE2, \|, \< and \> are literal. Use | for alternatives, and \b for word edges."
    if not files_only and any(match.truncated for match in result.matches):
        yield "Long lines are truncated at each …. Read the file to see them in full."
    if result.skipped_count:
        files = [
            f"{quote_truncated(file.path, _MAX_PATH_LENGTH)} ({file.reason.replace('_', ' ')})"
            for file in result.skipped[:_MAX_LISTED_SKIP_COUNT]
        ]
        if unlisted_count := result.skipped_count - len(files):
            files.append(f"and {unlisted_count:,} more")
        yield f"Skipped {result.skipped_count:,} file(s): {', '.join(files)}."


def _format_limit_notice(result: Matches) -> str:
    location = ""
    if result.stopped_at is not None:
        location = f" in {quote_truncated(result.stopped_at, _MAX_PATH_LENGTH)}"
    if result.limit == "timeout":
        return (
            f"The search stopped at its time limit{location}, so there may be more matches."
            " Simplify the pattern, or narrow the path or the glob."
        )
    return (
        f"The search stopped at its limit, after {len(result.matches):,} matches{location}. Narrow"
        " the pattern, the path or the glob."
    )

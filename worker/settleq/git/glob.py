"""Glob patterns over the paths of a tree.

`fnmatch` matches one name at a time, without exponential backtracking. Across names, a pattern runs
as a nondeterministic automaton, whose states are the segments that remain to be matched.
"""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache

import pygit2

from settleq.git.entries import get_entry, iter_entries
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.path_quoting import decode_path
from settleq.protocol.reads import Entry
from settleq.protocol.text import quote_truncated

_MAX_ALTERNATIVE_COUNT = 256
_TOKEN = re.compile(r"\\.|\[[!^]?+\]?+[^]/]*+\]|.", re.DOTALL)
"""An escaped character, a bracket expression or any other character."""

type _Segments = tuple[str, ...]


class _PathMatcher:
    """Matches paths, from the repository's root, against any of `alternatives`."""

    def __init__(self, alternatives: Iterable[_Segments]) -> None:
        self._initial_states = _add_skipped_globstars(alternatives)
        self._get_directory_states = cache(self._compute_states)

    def matches(self, path: str) -> bool:
        return () in self._compute_states(decode_path(path))

    def can_match_under(self, directory: str) -> bool:
        return any(self._get_directory_states(decode_path(directory)))

    def _compute_states(self, path: str) -> set[_Segments]:
        if not path:
            return self._initial_states
        parent, _, name = path.rpartition("/")
        return _add_skipped_globstars(
            state if state[0] == "**" else state[1:]
            for state in self._get_directory_states(parent)
            if state and fnmatchcase(name, state[0])
        )


def iter_glob_entries(root: pygit2.Tree, path: str, pattern: str) -> Iterator[Entry]:
    """Yield the files whose path from the directory `path` matches `pattern`.

    A `pattern` with a trailing slash yields directories. Raises `WorkspaceError` if `path` is not a
    directory or `pattern` is invalid.
    """
    start = get_entry(root, path)
    if not isinstance(start, pygit2.Tree):
        raise WorkspaceError(
            "not_a_directory",
            f"`path` {quote_truncated(path)} is not a directory. Pass its parent, or omit `path`.",
        )
    prefix = _escape_path(path)
    matcher = _PathMatcher(prefix + _split_segments(text) for text in _expand_braces(pattern))
    if pattern.endswith("/"):
        entries = _iter_directories(start, path, matcher)
    else:
        entries = _iter_files(start, path, matcher)
    return (entry for entry in entries if matcher.matches(entry.path))


def iter_filtered_files(root: pygit2.Tree, path: str, glob: str | None) -> Iterator[Entry]:
    """Yield the files at or under `path` that `glob` selects, as in ripgrep.

    A glob with no slash, or only a trailing one, matches a name at any depth. Any other matches a
    path from the root or from `path`. A leading `!` excludes the matching files and directories.
    """
    start = get_entry(root, path)
    if not glob:
        return iter_entries(start, path, should_descend=lambda _: True)
    alternatives: list[_Segments] = []
    for text in _expand_braces(glob.removeprefix("!")):
        segments = _split_segments(f"{text}**" if text.endswith("/") else text)
        if "/" in text.removesuffix("/"):
            alternatives += [segments, _escape_path(path) + segments]
        else:
            alternatives.append(("**", *segments))
    if glob.startswith("!"):
        matcher = _PathMatcher((*segments, "**") for segments in alternatives)
        entries = iter_entries(start, path, lambda directory: not matcher.matches(directory))
        return (entry for entry in entries if not matcher.matches(entry.path))
    matcher = _PathMatcher(alternatives)
    return (entry for entry in _iter_files(start, path, matcher) if matcher.matches(entry.path))


def _iter_files(start: pygit2.Object, path: str, matcher: _PathMatcher) -> Iterator[Entry]:
    entries = iter_entries(start, path, matcher.can_match_under)
    return (entry for entry in entries if entry.kind != "directory")


def _iter_directories(tree: pygit2.Tree, path: str, matcher: _PathMatcher) -> Iterator[Entry]:
    for child, entry in zip(tree, iter_entries(tree, path, lambda _: False), strict=True):
        if isinstance(child, pygit2.Tree):
            yield entry
            if matcher.can_match_under(entry.path):
                yield from _iter_directories(child, entry.path, matcher)


def _add_skipped_globstars(states: Iterable[_Segments]) -> set[_Segments]:
    """Return `states`, and those that follow from them when a `**` matches no name."""
    result = set()
    for state in states:
        result.add(state)
        while state[:1] == ("**",):
            state = state[1:]
            result.add(state)
    return result


def _split_segments(text: str) -> _Segments:
    segments = tuple(segment for segment in text.split("/") if segment not in ("", "."))
    if not segments or ".." in segments:
        raise _build_glob_error(text, "is empty or has a .. component. Write it as dir/**/*.py")
    # A trailing `**` matches everything inside a directory, and not the directory itself.
    return (*segments, "*") if segments[-1] == "**" else segments


def _escape_path(path: str) -> _Segments:
    return tuple(_escape_literal(name) for name in decode_path(path).split("/") if name)


def _escape_literal(text: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", text)


def _expand_braces(pattern: str) -> list[str]:
    """Return the alternatives of `pattern`, in the syntax of `fnmatch`."""
    finished: list[str] = []  # The alternatives before the innermost brace's latest comma.
    current = [""]
    outer_levels: list[tuple[list[str], list[str]]] = []
    for token in _TOKEN.findall(pattern):
        if token == "{":
            outer_levels.append((finished, current))
            finished, current = [], [""]
        elif token == "," and outer_levels:
            finished, current = finished + current, [""]
        elif token == "}" and outer_levels:
            # As in a shell, braces with no comma are literal.
            suffixes = finished + current if finished else [f"{{{text}}}" for text in current]
            finished, prefixes = outer_levels.pop()
            current = [prefix + suffix for prefix in prefixes for suffix in suffixes]
        else:
            current = [text + _translate_token(token) for text in current]
        if len(finished) + len(current) > _MAX_ALTERNATIVE_COUNT:
            raise _build_glob_error(
                pattern, f"has over {_MAX_ALTERNATIVE_COUNT} alternatives. Use fewer braces"
            )
    if outer_levels:
        raise _build_glob_error(pattern, r"has an unclosed {. Close it, or escape it as \{")
    return current


def _translate_token(token: str) -> str:
    if token.startswith("\\"):
        return _escape_literal(token[-1])
    return f"[!{token[2:]}" if token.startswith("[^") else token


def _build_glob_error(pattern: str, reason: str) -> WorkspaceError:
    return WorkspaceError("bad_pattern", f"The glob {quote_truncated(pattern)} {reason}.")

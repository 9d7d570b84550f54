"""The preconditions that keep a change from discarding what its producer has not seen."""

from pygit2.enums import FileMode

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import PathChange, TreeEntry

_EXPECTATION_SOURCES: frozendict[int, tuple[str, str]] = frozendict(
    {FileMode.TREE: ("list", "tree"), FileMode.COMMIT: ("list", "commit")}
)
"""The read that gives the id of an entry that is not a blob, and the kind of that id."""


def validate_expectation(path: str, expect: str | None, entry: TreeEntry | None) -> None:
    """Raise `WorkspaceError` (`file_changed`) unless `entry`, at `path`, satisfies `expect`."""
    if expect is None or expect in ("any", entry.object_id if entry else "absent"):
        return
    if entry and expect == f"{entry.mode:o}:{entry.object_id}":
        return
    # The message omits the current id, so that an agent cannot retry without reading the file.
    if entry is None:
        reason = "no longer exists. List its directory to see the existing files."
    elif expect == "absent" and entry.mode == FileMode.TREE:
        reason = "already exists, as a directory. Choose another path, such as a new name in it."
    elif expect == "absent":
        reason = "already exists. Choose another path, or read that file and change it."
    elif entry.mode in _EXPECTATION_SOURCES:
        _, kind = _EXPECTATION_SOURCES[entry.mode]
        reason = f"has changed. List it again, and pass its current {kind} id as `expect`."
    elif expect.endswith(entry.object_id):
        reason = f"now has the mode {entry.mode:o}. Reapply the change to that version."
    else:
        reason = "has changed. Read it again, and reapply the change to its current content."
    raise WorkspaceError("file_changed", f"{quote_truncated(path)} {reason}")


def validate_nothing_discarded(change: PathChange) -> None:
    """Raise `WorkspaceError` (`expect_required`) if `change` replaces or deletes content."""
    old, new = change.old, change.new
    if old and (new is None or new.object_id != old.object_id):
        action = "delete" if new is None else "replace"
        step, kind = _EXPECTATION_SOURCES.get(old.mode, ("read", "blob"))
        raise WorkspaceError(
            "expect_required",
            f"{quote_truncated(change.path)} exists. To {action} it, {step} it and pass its"
            f' {kind} id as `expect`, or pass "any" to {action} it unconditionally.',
        )

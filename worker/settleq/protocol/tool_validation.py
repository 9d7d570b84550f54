"""The rules for a tool's arguments that their types cannot express."""

from collections.abc import Iterator
from itertools import pairwise

from settleq.protocol.entries import EntryValidator
from settleq.protocol.errors import RejectedError
from settleq.protocol.paths import (
    validate_path,
    validate_tracked_path,
    validate_version_3_path,
    validate_version_4_rules,
)
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import (
    Apply,
    Delete,
    MultiEdit,
    Patch,
    Rename,
    Tool,
    Write,
    WriteText,
    get_tool_paths,
)


def validate_tool(tool: Tool) -> tuple[str, ...]:
    """Validate `tool`, and return its sorted paths. Raises `RejectedError`.

    It accepts all that path policy 3 accepted, so that a retry of such an operation still adopts.
    """
    match tool:
        case Apply():
            _validate_apply(tool)
        case Patch():
            for file in tool.files:
                is_deleted = file.content is None
                (validate_tracked_path if is_deleted else validate_version_3_path)(file.path)
        case MultiEdit():
            for edit in tool.edits:
                validate_version_3_path(edit.path)
        case Rename():
            validate_tracked_path(tool.path)
            validate_path(tool.to)
        case Delete():
            validate_tracked_path(tool.path)
        case _:
            validate_version_3_path(tool.path)
    paths = get_tool_paths(tool)
    for path, next_path in pairwise(paths):
        if path == next_path:
            raise _build_duplicate_error(tool, path)
    return paths


def validate_new_input(tool: Tool) -> None:
    """Raise `RejectedError` if `tool`, which is not a retry, violates the latest path policy."""
    for path in _iter_written_paths(tool):
        validate_version_4_rules(path)


def _iter_written_paths(tool: Tool) -> Iterator[str]:
    if isinstance(tool, Write | WriteText):
        yield tool.path
    elif isinstance(tool, Patch):
        yield from (file.path for file in tool.files if file.content is not None)


def _validate_apply(tool: Apply) -> None:
    if bool(tool.entries) == bool(tool.upload) or (tool.entries and tool.paths):
        raise RejectedError(
            "malformed", "`args` must have either `entries`, or `upload` and `paths`. Set one form."
        )
    EntryValidator(is_uploaded=False).validate_all(tool.entries or ())
    for path in tool.paths or ():
        validate_tracked_path(path)


def _build_duplicate_error(tool: Tool, path: str) -> RejectedError:
    if isinstance(tool, Rename):
        return RejectedError(
            "bad_path", f"`path` and `to` are the same, {quote_truncated(path)}. Change one."
        )
    field_name = "files" if isinstance(tool, Patch) else "paths"
    return RejectedError(
        "malformed",
        f"`args.{field_name}` lists the path {quote_truncated(path)} more than once. List each"
        " path once.",
    )

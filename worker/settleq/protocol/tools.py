"""The wire types of the built-in tools. A class name is a `tool`, and its fields are the `args`."""

from typing import TYPE_CHECKING, Annotated, Final, Literal, get_args

from msgspec import Meta, Struct

from settleq.protocol.path_quoting import canonicalize_path
from settleq.protocol.uploads import Upload
from settleq.protocol.values import EXPECTATION_FORMAT, OBJECT_ID_FORMAT, StrictStruct

MAX_FILES = 1000
SYMLINK_MODE: Final = "120000"
SUBMODULE_MODE: Final = "160000"

Expectation = Annotated[str, EXPECTATION_FORMAT]
"""A precondition on the base's file: its blob id, "absent" or "any". A directory has a tree id.

`MODE:ID` also requires that mode.
"""
EntryMode = Literal["100644", "100755", "120000", "160000"]


class Write(StrictStruct, frozen=True):
    """Create or replace the file at `path` with `content`."""

    path: str
    content: str
    expect: Expectation | None = None


class Edit(StrictStruct, frozen=True):
    """Replace the exact text `old_string` with `new_string` in the file at `path`."""

    path: str
    old_string: str
    new_string: str
    replace_all: bool | None = None
    expect: Expectation | None = None


class Symlink(Struct, frozen=True):
    """The `content` of a `File` that is a symbolic link to `target`."""

    target: str


class Submodule(Struct, frozen=True):
    """The `content` of a `File` that is a submodule, checked out at `commit`."""

    commit: str


# The wire form of a `File` has only text. `Workspace.patch` sends other content in an `Apply`.
if TYPE_CHECKING:
    _FileContent = str | bytes | Symlink | Submodule
else:
    _FileContent = str


class File(StrictStruct, frozen=True):
    """One file of a `Patch`. A `content` of null deletes the file."""

    path: str
    content: _FileContent | None
    executable: bool | None = None
    expect: Expectation | None = None

    @property
    def mode(self) -> EntryMode | None:
        """The mode that this file sets, or None if it keeps the existing one."""
        if self.content is None or self.executable is None:
            return None
        return "100755" if self.executable else "100644"


class Patch(StrictStruct, frozen=True):
    """Atomically write, delete or change the mode of each of `files`."""

    files: Annotated[tuple[File, ...], Meta(min_length=1, max_length=MAX_FILES)]


class WriteText(StrictStruct, frozen=True):
    """Like `Write`, but keep the line endings, the BOM and the encoding of the replaced file."""

    path: str
    content: str
    expect: Expectation | None = None


class MultiEdit(StrictStruct, frozen=True):
    """Atomically apply `edits` in order. Each `expect` refers to the base's file."""

    edits: Annotated[tuple[Edit, ...], Meta(min_length=1, max_length=MAX_FILES)]


class Rename(StrictStruct, frozen=True):
    """Move the file or directory at `path` to the unused path `to`."""

    path: str
    to: str
    expect: Expectation | None = None


class Delete(StrictStruct, frozen=True):
    """Delete the file or directory at `path`."""

    path: str
    expect: Expectation | None = None


class ApplyEntry(StrictStruct, frozen=True):
    """The new state of the file, symlink or submodule at `path`.

    The content is one of `text` and `base64` inline, `size` raw bytes in an upload, or the blob at
    the base's path `source`. If `id` is set, the content must have that object id. A submodule has
    only `id`, its commit. Without `mode`, a regular file keeps its mode, or takes that of `source`.
    """

    path: str
    expect: Expectation | None = None
    delete: bool | None = None
    mode: EntryMode | None = None
    id: Annotated[str, OBJECT_ID_FORMAT] | None = None
    text: str | None = None
    base64: bytes | None = None
    size: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    source: str | None = None


class Apply(StrictStruct, frozen=True):
    """Atomically apply `entries`, or the entries in `upload`, which are at or under `paths`.

    An upload without `paths` may change the whole tree. `cleaned` says that Git has already applied
    its filters and line ending conversions to the content.
    """

    entries: Annotated[tuple[ApplyEntry, ...], Meta(max_length=MAX_FILES)] | None = None
    upload: Upload | None = None
    paths: Annotated[tuple[str, ...], Meta(max_length=MAX_FILES)] | None = None
    cleaned: bool | None = None


Tool = Write | Edit | Patch | WriteText | MultiEdit | Rename | Delete | Apply
TOOL_TYPES: frozendict[str, type[Tool]] = frozendict(
    (tool_type.__name__, tool_type) for tool_type in get_args(Tool)
)


class ToolResult(Struct, frozen=True):
    """The result of a tool that the Git owner ran."""

    blobs: tuple[str | None, ...]
    """The resulting object id of each admitted path, in path order, or None if it is absent."""
    diff: str
    truncated: bool
    """Whether `blobs` or `diff` was truncated to fit the result limit."""


def get_tool_paths(tool: Tool) -> tuple[str, ...]:
    """Return the paths that `tool` may change, in code point order, which is UTF-8 byte order."""
    match tool:
        case Patch():
            paths = [file.path for file in tool.files]
        case Apply():
            paths = [*(tool.paths or ()), *(entry.path for entry in tool.entries or ())]
        case MultiEdit():
            return tuple(sorted({edit.path for edit in tool.edits}))
        case Rename():
            paths = [tool.path, tool.to]
        case Delete():
            paths = [tool.path]
        case _:
            return (tool.path,)
    return tuple(sorted(map(canonicalize_path, paths)))


def get_tool_upload(tool: Tool) -> Upload | None:
    """Return the upload that `tool` names, if any."""
    return tool.upload if isinstance(tool, Apply) else None

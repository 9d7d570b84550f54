"""File reads, which a workspace's owner serves without the ledger, and the owner's presence."""

from typing import Annotated, Literal

import msgspec

from settleq.protocol.commands import MAX_COMMAND_BYTES, Revision
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.file_text import decode_file
from settleq.protocol.profile import FIRST_PROFILE
from settleq.protocol.text import quote_truncated
from settleq.protocol.values import ID_FORMAT, Head, StrictStruct

MAX_FILE_BYTES = MAX_COMMAND_BYTES
MAX_FETCH_BYTES = 64 * 1024 * 1024
MAX_LISTING_ENTRIES = 250_000
MAX_RANGE_BYTES = 3 * 1024 * 1024
"""A multiple of 3, so that the base64 of consecutive ranges can be concatenated."""
MAX_READ_REQUEST_BYTES = 32 * 1024
MAX_SLICE_LENGTH = 64 * 1024
MAX_CONTEXT_LINES = 100
MAX_PACK_PIECE_BYTES = 1024 * 1024
CONVERSION_CONFIG_KEYS = (
    "core.autocrlf",
    "core.checkroundtripencoding",
    "core.eol",
    "core.safecrlf",
)
"""The only configuration that a checkout copies. None of it runs a command or holds a secret."""

EntryKind = Literal["file", "executable", "directory", "symlink", "submodule"]
SkipReason = Literal["too_large", "symlink", "submodule", "binary"]


class _ReadRequest(StrictStruct, frozen=True, kw_only=True, tag_field="type"):
    id: Annotated[str, ID_FORMAT]
    path: str = ""
    revision: Revision | None = None


class ReadFile(_ReadRequest, frozen=True, kw_only=True, tag="read"):
    """Read the text file at `path`. The response is `FileText`."""


class ReadSlice(_ReadRequest, frozen=True, kw_only=True, tag="slice"):
    """Read part of any file at `path`, for display. The response is `FileSlice`.

    The part starts `offset` characters after the start of the line `start_line`.
    """

    start_line: Annotated[int, msgspec.Meta(ge=1)] = 1
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class ReadRange(_ReadRequest, frozen=True, kw_only=True, tag="range"):
    """Read the exact bytes of any file at `path`, from `offset`. The response is `FileRange`."""

    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class ListFiles(_ReadRequest, frozen=True, kw_only=True, tag="list"):
    """List the directory at `path`. The response is `Listing`."""

    recursive: bool = False


class Glob(_ReadRequest, frozen=True, kw_only=True, tag="glob"):
    """Find the files whose path from `path` matches `pattern`. The response is `Listing`."""

    pattern: str


class Grep(_ReadRequest, frozen=True, kw_only=True, tag="grep"):
    """Search the files under `path` for the RE2 `pattern`. The response is `Matches`."""

    pattern: str
    ignore_case: bool = False
    glob: str | None = None
    context: Annotated[int, msgspec.Meta(ge=0, le=MAX_CONTEXT_LINES)] = 0
    files_only: bool = False


class Fetch(_ReadRequest, frozen=True, kw_only=True, tag="fetch"):
    """Read the bytes of the files at `paths`. The response is `Blobs`."""

    paths: tuple[str, ...]


class FetchPack(_ReadRequest, frozen=True, kw_only=True, tag="pack"):
    """Read the Git pack of `revision` from the byte `offset`. The response is `PackPiece`.

    The pack has the commit, without its ancestors. Unless `commit_only`, it also has the objects of
    its tree that the accepted head `have` lacks. `transfer` is a new id at the `offset` 0, and the
    same for each later piece.
    """

    transfer: Annotated[str, ID_FORMAT]
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    have: Head | None = None
    commit_only: bool = False


class FetchRules(_ReadRequest, frozen=True, kw_only=True, tag="rules"):
    """Read the served repository's `StagingRules`."""


SearchRequest = Glob | Grep
ReadRequest = (
    ReadFile | ReadSlice | ReadRange | ListFiles | Fetch | SearchRequest | FetchPack | FetchRules
)


class _ReadResponse(msgspec.Struct, frozen=True, gc=False, tag_field="status"):
    pass


class FileText(_ReadResponse, frozen=True, tag="file"):
    """A text file at `head`. Pass `blob` as `expect` to replace only that version."""

    head: Head
    path: str
    text: str
    blob: str
    executable: bool
    symlink: bool = False
    """Whether `path` is a symlink, whose target is then `text`."""


class FileSlice(_ReadResponse, frozen=True, tag="slice"):
    """Up to `MAX_SLICE_LENGTH` characters of a file's display text at `head`.

    The display text has no BOM, has LF for CRLF, and has an escape for each undecodable byte. So it
    is not the exact content. It is a symlink's target, and empty if `kind` is binary or too_large.
    """

    head: Head
    path: str
    blob: str
    size: int
    """The size of the entire file in bytes."""
    kind: Literal["text", "symlink", "binary", "too_large"]
    text: str = ""
    offset: int = 0
    """The index of `text` in the display text."""
    total_length: int = 0
    """The number of characters in the display text."""
    start_line: int = 1
    """The 1-based number of the line in which `text` starts."""
    line_count: int = 0
    """The number of lines in the entire file."""
    has_escapes: bool = False
    """Whether the file has undecodable bytes."""
    has_crlf: bool = False
    bom_encoding: str | None = None
    """The encoding that the file's byte order mark declares, if it has one."""


class FileRange(_ReadResponse, frozen=True, tag="range"):
    """Up to `MAX_RANGE_BYTES` of the `size` bytes of a file or a symlink's target at `head`."""

    head: Head
    path: str
    blob: str
    executable: bool
    symlink: bool
    size: int
    offset: int
    data: bytes


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A directory entry. `id` is its Git object id."""

    path: str
    kind: EntryKind
    id: str


class Listing(_ReadResponse, frozen=True, tag="listing"):
    """The entries of a directory at `head`."""

    head: Head
    entries: tuple[Entry, ...]
    tree: str | None = None
    """The listed directory's tree id. Pass it as `expect` to delete only that version."""


class Match(msgspec.Struct, frozen=True, gc=False):
    """A line that matches a search pattern. `line` is its 1-based number."""

    path: str
    line: int
    text: str
    column: int = 1
    """The 1-based position, in characters, of the line's first match."""
    truncated: bool = False
    """Whether … replaces part of a long line in `text`, `before` or `after`."""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    """The requested lines of context, which may match too."""


class SkippedFile(msgspec.Struct, frozen=True, gc=False):
    """A file that a search did not look into."""

    path: str
    reason: SkipReason


class Matches(_ReadResponse, frozen=True, tag="matches"):
    """The matching lines at `head`. `truncated` is true if the search stopped at a limit."""

    head: Head
    matches: tuple[Match, ...]
    truncated: bool
    limit: Literal["matches", "timeout"] | None = None
    """The limit at which the search stopped."""
    stopped_at: str | None = None
    """The file in which the search stopped. No later file was searched."""
    searched_count: int | None = None
    skipped_count: int = 0
    skipped: tuple[SkippedFile, ...] = ()
    """Up to 100 of the `skipped_count` files, with the binary ones last."""


class Blobs(_ReadResponse, frozen=True, tag="blobs"):
    """The contents of a non-empty prefix of the requested `paths`."""

    head: Head
    blobs: tuple[bytes, ...]


class PackPiece(_ReadResponse, frozen=True, tag="pack"):
    """The next bytes of a pack. `data` is empty while the owner has none ready."""

    data: bytes
    is_last: bool = msgspec.field(default=False, name="last")


class StagingRules(_ReadResponse, frozen=True, tag="rules"):
    """What decides the result of `git add` in the served repository, apart from its trees."""

    exclude: bytes
    """The patterns of `core.excludesFile`, and then those of `info/exclude`."""
    attributes: bytes
    """The rules of `info/attributes`, which override those of a tree."""
    default_attributes: bytes
    """The system's and the user's attribute rules, which those of a tree override."""
    config: dict[str, str]
    """The value of each of `CONVERSION_CONFIG_KEYS` that is set."""
    filters: tuple[str, ...]
    """The names of the filters that have a command to clean, or are required."""


class ReadFailure(_ReadResponse, frozen=True, tag="failed"):
    """A read that failed. Retry if `code` is `outage`."""

    code: str
    message: str


ReadResponse = (
    FileText
    | FileSlice
    | FileRange
    | Listing
    | Matches
    | Blobs
    | PackPiece
    | StagingRules
    | ReadFailure
)


class OwnerPresence(msgspec.Struct, frozen=True):
    """The status that a running owner publishes in Redis."""

    repository_copy_id: str = msgspec.field(name="place")
    """An id that distinguishes the served repository from its copies."""
    path: str
    """The repository's path on the owner's host."""
    revision: int
    """The latest revision that the owner has published, or has attempted to publish."""
    publish_error: str | None = msgspec.field(name="obstacle")
    """The reason why the branch is not at `revision`, or None if it is."""
    tools: tuple[str, ...] = FIRST_PROFILE.tools
    """The tools that the owner runs."""


def build_not_found_error(path: str) -> WorkspaceError:
    """Build the `not_found` error for `path`, with a hint if the path is not normalised."""
    if "\\" in path or {"", ".", ".."} & set(path.split("/")):
        reason = "is not a normalised path relative to the repository's root. Write it as dir/file."
    else:
        reason = "does not exist. List its directory to see the existing files."
    return WorkspaceError("not_found", f"{quote_truncated(path)} {reason}")


def validate_file_size(subject: str, size: int) -> None:
    """Raise `WorkspaceError` with the code `too_large` if `size` exceeds `MAX_FILE_BYTES`.

    `subject` names the file at the start of the message.
    """
    if size > MAX_FILE_BYTES:
        raise WorkspaceError(
            "too_large",
            f"{subject} is {size} bytes, over the limit of {MAX_FILE_BYTES}. Replace it with"
            " smaller files.",
        )


def decode_text(path: str, data: bytes, remedy: str = "Commit it with Git.") -> str:
    """Decode `data`, the content of the file at `path`, exactly.

    Raises `WorkspaceError` with the code `not_text`, the cause and `remedy`, if it is not UTF-8 or
    contains a NUL byte.
    """
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError as error:
        cause = f"has the undecodable byte 0x{data[error.start]:02x} at offset {error.start}"
    content = decode_file(data)
    if content is None:
        cause = "is binary"
    elif content.encoding != "utf-8":
        cause = f"is encoded as {content.encoding.upper()}"
    raise WorkspaceError(
        "not_text", f"{quote_truncated(path)} is not UTF-8 text: it {cause}. {remedy}"
    )

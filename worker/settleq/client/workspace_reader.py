"""Reading, listing and searching the files of a workspace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from uuid import uuid7

from msgspec.structs import replace

from settleq.broker.read_requests import send_read_request
from settleq.client.async_client import AsyncClient
from settleq.client.type_validation import validate_arguments
from settleq.protocol.errors import (
    ArgumentError,
    NoEffectError,
    RejectedError,
    UnavailableError,
)
from settleq.protocol.path_quoting import encode_path_argument
from settleq.protocol.reads import (
    MAX_CONTEXT_LINES,
    Blobs,
    Fetch,
    FileRange,
    FileSlice,
    FileText,
    Glob,
    Grep,
    ListFiles,
    Listing,
    Matches,
    ReadFailure,
    ReadFile,
    ReadRange,
    ReadRequest,
    ReadResponse,
    ReadSlice,
)
from settleq.protocol.values import WorkspaceId


class AsyncWorkspaceReader:
    """The read calls of `AsyncWorkspace`, which the owner of `name` serves through `client`."""

    def __init__(self, name: str, client: AsyncClient | None = None) -> None:
        self.name = WorkspaceId(name)
        self.client = client or AsyncClient()

    @validate_arguments
    async def read(
        self, path: str, *, revision: int | None = None, timeout: float | None = None
    ) -> FileText:
        """Return the exact text and the blob id of the UTF-8 file at `path`.

        The text of a symlink is its target.
        """
        request = ReadFile(id=uuid7().hex, path=path, revision=revision)
        return await self.request_read(request, FileText, timeout)

    @validate_arguments
    async def read_bytes(
        self, path: str, *, revision: int | None = None, timeout: float | None = None
    ) -> bytes:
        """Return the exact bytes of any file at `path`, or the target of a symlink.

        A large file is read in ranges of one revision, and `timeout` applies to each.
        """
        content = BytesIO()
        while True:
            part = await self.read_range(
                path, offset=content.tell(), revision=revision, timeout=timeout
            )
            content.write(part.data)
            if content.tell() >= part.size:
                return content.getvalue()
            revision = part.head.revision

    @validate_arguments
    async def read_range(
        self,
        path: str,
        *,
        offset: int = 0,
        revision: int | None = None,
        timeout: float | None = None,
    ) -> FileRange:
        """Return the size, the blob id and up to 3 MiB from `offset` of any file at `path`."""
        request = ReadRange(id=uuid7().hex, path=path, revision=revision, offset=offset)
        return await self.request_read(request, FileRange, timeout)

    @validate_arguments
    async def read_slice(
        self,
        path: str,
        *,
        start_line: int = 1,
        offset: int = 0,
        revision: int | None = None,
        timeout: float | None = None,
    ) -> FileSlice:
        """Return the size, the blob id and part of the display text of any file at `path`.

        The part starts `offset` characters after the start of the line `start_line`.
        """
        request = ReadSlice(
            id=uuid7().hex, path=path, revision=revision, start_line=start_line, offset=offset
        )
        return await self.request_read(request, FileSlice, timeout)

    @validate_arguments
    async def list(
        self,
        path: str = "",
        *,
        recursive: bool = False,
        revision: int | None = None,
        timeout: float | None = None,
    ) -> Listing:
        """Return the entries of the directory `path` or, if `recursive`, every file under it."""
        request = ListFiles(id=uuid7().hex, path=path, revision=revision, recursive=recursive)
        return await self.request_read(request, Listing, timeout)

    @validate_arguments
    async def glob(
        self,
        pattern: str,
        path: str = "",
        *,
        revision: int | None = None,
        timeout: float | None = None,
    ) -> Listing:
        """Return the files whose path from the directory `path` matches `pattern`.

        `*`, `?` and `[...]` match within a name, `**` matches any number of directories, and
        `{a,b}` either alternative. A `pattern` that ends with a slash finds directories.
        """
        request = Glob(id=uuid7().hex, pattern=pattern, path=path, revision=revision)
        return await self.request_read(request, Listing, timeout)

    @validate_arguments
    async def grep(
        self,
        pattern: str,
        path: str = "",
        *,
        ignore_case: bool = False,
        glob: str | None = None,
        context: int = 0,
        files_only: bool = False,
        revision: int | None = None,
        timeout: float | None = None,
    ) -> Matches:
        """Return the lines that match the RE2 `pattern`, in the text files under `path`.

        `glob` selects the files: without a slash it matches a name at any depth, and a leading `!`
        excludes. `context` adds that many lines before and after each match. `files_only` returns
        only the first match of each file.
        """
        if not 0 <= context <= MAX_CONTEXT_LINES:
            raise ArgumentError(
                f"`context` must be from 0 to {MAX_CONTEXT_LINES} lines, got {context}. To see"
                " more, read the file.",
                parameter="context",
            )
        request = Grep(
            id=uuid7().hex,
            pattern=pattern,
            path=path,
            ignore_case=ignore_case,
            glob=glob or None,
            context=context,
            files_only=files_only,
            revision=revision,
        )
        return await self.request_read(request, Matches, timeout)

    @validate_arguments
    async def fetch(
        self, paths: Iterable[str], *, revision: int | None = None, timeout: float | None = None
    ) -> Blobs:
        """Return the bytes of as many leading `paths` as fit in one response, and at least one."""
        request = _build_fetch_request(tuple(paths), revision)
        return await self.request_read(request, Blobs, timeout)

    async def request_read[R: ReadResponse](
        self, request: ReadRequest, response_type: type[R], timeout: float | None
    ) -> R:
        """Send any `request` of the read protocol, and return its response of `response_type`."""
        response = await send_read_request(
            self.client.session.producer,
            self.name,
            replace(request, path=encode_path_argument(request.path)),
            self.client.resolve_timeout(timeout),
            self._validate_exists,
        )
        if isinstance(response, response_type):
            return response
        if not isinstance(response, ReadFailure):
            raise UnavailableError(
                f"The owner sent a {type(response).__name__} in place of a"
                f" {response_type.__name__}. Try again."
            )
        if response.code == "unavailable":
            raise UnavailableError(response.message)
        raise NoEffectError(response.code, response.message)

    async def _validate_exists(self) -> None:
        """Fail early on a misspelt name, which would otherwise look like a missing owner."""
        with suppress(UnavailableError), self._explain_unknown_workspace():
            await self.client.current(self.name, timeout=1)

    @contextmanager
    def _explain_unknown_workspace(self) -> Iterator[None]:
        """Replace the ledger's remedy, to send `open`, which here is the owner's job."""
        try:
            yield
        except RejectedError as error:
            if error.code != "unknown_workspace":
                raise
            message = (
                f"There is no workspace {self.name}. Check the name, or serve its repository with"
                " `settleq up REPO`."
            )
            raise RejectedError(error.code, message, error.dead_letter) from None


@validate_arguments
def _build_fetch_request(paths: tuple[str, ...], revision: int | None) -> Fetch:
    """Build the request. The items of an iterator can be validated only once it is consumed."""
    return Fetch(id=uuid7().hex, paths=paths, revision=revision)

"""Reading and changing the files of a workspace, with no id, base or proof to build."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Unpack

import msgspec
from msgspec.structs import replace

from settleq.broker.presence import format_no_owner_message
from settleq.client.async_client import MAX_TIMEOUT_SECONDS, AsyncClient
from settleq.client.changes import (
    Change,
    ChangeOptions,
    build_change,
    find_recorded_tool,
    is_recorded_as_patch,
)
from settleq.client.entries import ContentReader, EntryBatch, EntryUpdate
from settleq.client.files import build_file_batch, convert_files, may_fit_text_command
from settleq.client.session import validate_command
from settleq.client.type_validation import validate_arguments, validate_command_arguments
from settleq.client.uploads import compute_upload, send_upload
from settleq.client.workspace_reader import AsyncWorkspaceReader
from settleq.protocol import replies
from settleq.protocol.commands import MAX_COMMAND_BYTES, Admit
from settleq.protocol.episodes import EpisodeId
from settleq.protocol.errors import (
    OutcomeUnknownError,
    RefusedError,
    RejectedError,
    SettleqError,
    SetupError,
    TimedOutError,
    UnavailableError,
)
from settleq.protocol.generated_ids import generate_operation_id
from settleq.protocol.path_quoting import encode_path_argument
from settleq.protocol.profile import FIRST_PROFILE
from settleq.protocol.text import quote_truncated
from settleq.protocol.tools import Delete, Edit, File, MultiEdit, Patch, Rename, Tool, Write
from settleq.protocol.uploads import Upload
from settleq.protocol.values import Digest, OperationId

log = logging.getLogger(__name__)

_PLACEHOLDER_UPLOAD = Upload(1, (Digest("0" * 64),))


class AsyncWorkspace(AsyncWorkspaceReader):
    """The files of the workspace `name`, which a Git owner serves.

    `client` defaults to a new `AsyncClient`. `actor` is the author of the commits, and `episode`
    the agent run that makes them. Paths are relative to the repository's root. Reads take a
    `revision`, which defaults to the head, and changes take the `ChangeOptions`.

    Besides the exceptions of `AsyncClient`, a call can raise:

    - `NoEffectError` if the read or the change failed. Its message gives the remedy.
    - `RefusedError` if the ledger refused the operation id permanently.
    - `TimedOutError` if the change was cancelled at its timeout, and will never apply.
    """

    @validate_arguments
    def __init__(
        self,
        name: str,
        client: AsyncClient | None = None,
        *,
        actor: str | None = None,
        episode: EpisodeId | None = None,
    ) -> None:
        super().__init__(name, client)
        self.actor = actor
        self.episode = episode
        self._last_publish_error: str | None = None
        self._owner_tools = FIRST_PROFILE.tools

    @validate_command_arguments
    async def write(
        self,
        path: str,
        content: str | bytes,
        *,
        expect: str | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Change:
        """Create `path` with `content`. To replace a file, `expect` its blob id, or "any"."""
        if isinstance(content, bytes) and len(content) <= MAX_COMMAND_BYTES:
            with suppress(UnicodeDecodeError):
                content = content.decode()
        file = File(encode_path_argument(path), content, expect=expect)
        text_tool = Write(file.path, content, expect) if isinstance(content, str) else None
        return await self._apply_files([file], text_tool, options)

    @validate_command_arguments
    async def edit(
        self,
        path: str,
        old: str,
        new: str,
        *,
        replace_all: bool = False,
        expect: str | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Change:
        """Replace the one occurrence of `old` in `path` with `new`, or all with `replace_all`.

        The edit applies to the file as it is at the grant, unless `expect` names a blob id.
        """
        return await self.apply_tool(Edit(path, old, new, replace_all or None, expect), options)

    @validate_command_arguments
    async def multi_edit(
        self, edits: Iterable[Edit | Mapping[str, Any]], **options: Unpack[ChangeOptions]
    ) -> Change:
        """Apply `edits` in order, to any files, in one commit. If one fails, none is applied.

        Each is an `Edit`, or a mapping of its fields.
        """
        return await self.apply_tool(MultiEdit(_convert_edits(edits)), options)

    async def patch(
        self, files: Iterable[File | Mapping[str, Any]], **options: Unpack[ChangeOptions]
    ) -> Change:
        """Write, delete and change the mode of several `files` in one commit.

        The `content` of a `File` is text, bytes, a `Symlink`, a `Submodule`, or None to delete. A
        mapping has its fields, with `base64`, `symlink` or `submodule` in place of `content`.
        """
        return await self._patch_files(files, **options)

    @validate_command_arguments
    async def delete(
        self, path: str, *, expect: str | None = None, **options: Unpack[ChangeOptions]
    ) -> Change:
        """Delete the file or directory at `path`. `expect` is its blob or tree id, or "any"."""
        return await self._apply_unless_patched(Delete(encode_path_argument(path), expect), options)

    @validate_command_arguments
    async def rename(
        self, path: str, to: str, *, expect: str | None = None, **options: Unpack[ChangeOptions]
    ) -> Change:
        """Move the file or directory at `path` to the unused path `to`.

        It moves what is there at the grant, unless `expect` names a blob or tree id.
        """
        tool = Rename(encode_path_argument(path), encode_path_argument(to), expect)
        return await self._apply_unless_patched(tool, options)

    @validate_command_arguments
    async def apply_entries(
        self,
        updates: Iterable[EntryUpdate],
        read_contents: ContentReader,
        *,
        is_cleaned: bool = False,
        on_progress: Callable[[int], None] | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Change:
        """Apply `updates`, which may be of any kind of Git entry, in one commit.

        `read_contents` receives the updates that need content, and yields their bytes in order.
        `is_cleaned` says that Git has already applied its filters and line ending conversions.
        `on_progress` receives the size of each uploaded chunk.
        """
        batch = EntryBatch.from_updates(updates, read_contents, is_cleaned=is_cleaned)
        return await self._apply_batch(batch, options, on_progress)

    @validate_command_arguments
    async def _patch_files(
        self, files: Iterable[object], **options: Unpack[ChangeOptions]
    ) -> Change:
        converted_files = convert_files(files)
        return await self._apply_files(converted_files, Patch(tuple(converted_files)), options)

    async def _apply_files(
        self, files: Sequence[File], text_tool: Write | Patch | None, options: ChangeOptions
    ) -> Change:
        """Apply `files` as `text_tool` if one command carries that, or else as entries."""
        if text_tool is not None and may_fit_text_command(files):
            try:
                return await self.apply_tool(text_tool, options)
            except RejectedError as error:
                if error.code != "too_large":
                    raise
        return await self._apply_batch(build_file_batch(files), options)

    async def _apply_batch(
        self,
        batch: EntryBatch,
        options: ChangeOptions,
        on_progress: Callable[[int], None] | None = None,
    ) -> Change:
        if batch.fits_inline:
            return await self.apply_tool(batch.build_inline_tool(), options)
        # Whatever else is wrong with the admission is reported before the upload.
        admission = self._build_admission(batch.build_uploaded_tool(_PLACEHOLDER_UPLOAD), options)
        validate_command(admission)
        await self._validate_owner_runs(admission.tool)
        operation_id = admission.operation
        timeout = self.client.resolve_timeout(options.get("timeout"))
        with self._explain_unknown_workspace():
            state = await self.client.get(self.name, operation_id, timeout=timeout)
        if isinstance(state, replies.Unknown):
            upload = await send_upload(
                self.client.session,
                self.name,
                operation_id,
                batch.iter_upload(),
                timeout,
                on_progress,
            )
        else:
            upload = compute_upload(batch.iter_upload())
        if options.get("timeout") is None:
            timeout = min(timeout + batch.max_build_seconds, MAX_TIMEOUT_SECONDS)
        options = options | {"operation": operation_id, "timeout": timeout}
        return await self.apply_tool(batch.build_uploaded_tool(upload), options)

    async def _apply_unless_patched(self, tool: Rename | Delete, options: ChangeOptions) -> Change:
        """Apply `tool`, or retry the `Patch` that version 0.1.0 recorded for this same call."""
        if operation_id := options.get("operation"):
            with self._explain_unknown_workspace():
                reply = await self.client.get(
                    self.name, operation_id, input=True, timeout=options.get("timeout")
                )
            if is_recorded_as_patch(tool, reply):
                if patch := find_recorded_tool(reply):
                    return await self.apply_tool(patch, options)
                if isinstance(tool, Delete):
                    patch = Patch((File(tool.path, None, expect=tool.expect),))
                    return await self.apply_tool(patch, options)
                if isinstance(reply, replies.Settled):  # The erased input had the file's text.
                    return build_change(operation_id, replace(reply, adopted=True))
        return await self.apply_tool(tool, options)

    async def apply_tool(self, tool: Tool, options: ChangeOptions) -> Change:
        """Admit `tool` with `options`, and wait for its settlement."""
        admission = self._build_admission(tool, options)
        timeout = self.client.resolve_timeout(options.get("timeout"))
        await self._validate_owner_runs(admission.tool)
        try:
            with self._explain_unknown_workspace():
                reply = await self.client.session.wait_for_status(
                    admission, timeout, ("settled", "refused")
                )
        except TimedOutError as error:
            raise TimedOutError(f"{error} {await self.diagnose_timeout()}") from None
        if isinstance(reply, replies.Refused):
            raise RefusedError(reply.code, reply.message)
        if not isinstance(reply, replies.Settled):
            raise OutcomeUnknownError(
                f"Operation {admission.operation} was granted but not settled within {timeout:g} s,"
                f" and its cancellation is requested. {await self.diagnose_timeout()} To learn its"
                " outcome, repeat this call with that operation id."
            )
        change = build_change(admission.operation, reply)
        if change.changed:
            await self._wait_until_published(change.revision)
        return change

    async def _validate_owner_runs(self, tool_name: str) -> None:
        """Raise `SetupError` if the Git owner is too old for `tool_name`, which would stop it."""
        if tool_name in self._owner_tools:
            return
        with suppress(UnavailableError):  # The admission waits for the end of an outage.
            if owner := await self.client.fetch_presence(self.name):
                self._owner_tools = owner.tools
                if tool_name not in owner.tools:
                    raise SetupError(
                        f"The owner of workspace {self.name} is an older version, which does not"
                        f" run the tool {tool_name}, so nothing was sent. Upgrade that owner."
                    )

    def _build_admission(self, tool: Tool, options: ChangeOptions) -> Admit:
        if unknown_names := options.keys() - ChangeOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
        if (operation_id := options.get("operation")) is None:
            operation_id = generate_operation_id()
        return Admit(
            workspace=self.name,
            operation=OperationId(operation_id),
            tool=type(tool).__name__,
            args=tool,
            base=options.get("base"),
            actor=self.actor,
            episode=self.episode,
            message=options.get("message"),
            max_result_bytes=options.get("max_result_bytes"),
        )

    async def diagnose_timeout(self) -> str:
        """Return a sentence that says what a change of this workspace is waiting for."""
        with suppress(SettleqError):
            holder_id = (await self.client.current(self.name, timeout=1)).reserved_by
            holder = await self.client.get(self.name, holder_id, timeout=1) if holder_id else None
            if isinstance(holder, replies.Paused):
                actor = f" of {quote_truncated(holder.actor)}" if holder.actor else ""
                return f"The workspace is held by the pause {holder_id}{actor}."
        with suppress(UnavailableError):
            owner = await self.client.fetch_presence(self.name)
            if owner is None:
                return format_no_owner_message(self.name)
            if owner.publish_error:
                return f"The workspace is busy, and its owner reports: {owner.publish_error}"
        return "The workspace is busy."

    async def _wait_until_published(self, revision: int) -> None:
        """Wait until `git log` shows `revision`, since the branch moves after SQL commits."""
        with suppress(UnavailableError):
            if owner := await self.client.fetch_presence(self.name, revision=revision):
                if owner.publish_error and owner.publish_error != self._last_publish_error:
                    log.warning("The change is accepted, but: %s", owner.publish_error)
                self._last_publish_error = owner.publish_error


def _convert_edits(edits: Iterable[object]) -> tuple[Edit, ...]:
    """Return each of `edits` as an `Edit`, or raise `RejectedError` with the code `malformed`."""
    try:
        return tuple(msgspec.convert(edit, Edit) for edit in edits)
    except msgspec.ValidationError as error:
        raise RejectedError(
            "malformed", f"An item of `edits` is invalid: {error}. Correct it."
        ) from None

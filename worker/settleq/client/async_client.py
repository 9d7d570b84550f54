"""The client. Each call is written once, as a coroutine over an injected transport."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from settleq.broker import presence
from settleq.broker.async_transport import AsyncTransport
from settleq.broker.producer import Producer
from settleq.broker.transport import Transport
from settleq.client import pause_tokens
from settleq.client.session import Sendable, Session
from settleq.client.type_validation import validate_arguments, validate_command_arguments
from settleq.internal.deadline import Deadline
from settleq.protocol import replies
from settleq.protocol.commands import (
    Admit,
    AdmitStored,
    Cancel,
    Get,
    Move,
    Open,
    Outcome,
    Pause,
    Recovery,
    Reference,
    Settle,
    Store,
    Transition,
    Unpause,
)
from settleq.protocol.episodes import Episode, EpisodeAction, EpisodeId, Labels
from settleq.protocol.errors import ArgumentError, RefusedError, RejectedError, SettleqError
from settleq.protocol.proofs import Keyring, SignedCommand
from settleq.protocol.reads import OwnerPresence
from settleq.protocol.replies import OperationReply, OperationStatus, Reply
from settleq.protocol.tools import Tool
from settleq.protocol.values import (
    CommitId,
    FactId,
    Head,
    OperationId,
    OwnerId,
    RepositoryId,
    TreeId,
    WorkspaceId,
)
from settleq.settings import Settings

DEFAULT_TIMEOUT = 30.0
MAX_TIMEOUT_SECONDS = 366 * 24 * 3600
_PUBLISH_TIMEOUT_SECONDS = 2.0
_PRESENCE_POLL_INTERVAL_SECONDS = 0.001
_DEQUEUED_STATUSES: tuple[OperationStatus, ...] = ("admitted", "settled", "refused")

TransitionReply = replies.EpisodeNow | replies.AlreadyClosed | replies.Refused


class AsyncClient:
    """A producer on asyncio, which any number of event loops can share.

    `redis_url`, `queue`, `keys` and `home` default to the environment, and then to the local
    stack. `keys` is `owner:secret,…`, and only the calls that sign need it. `transport` replaces
    the asyncio connection to `redis_url`.

    Every call takes a `timeout` in seconds, which defaults to the client's, and can raise:

    - `RejectedError` if the command is invalid, as when one of its fields has the wrong type. Its
      operation id stays unused.
    - `ArgumentError` if another argument has the wrong type, or `timeout` is out of range.
    - `SetupError` if a setting or key is wrong.
    - `CorruptError` if the workspace is corrupt.
    - `UnavailableError` if Redis is unreachable, or its subclass `OutcomeUnknownError` if the
      command was sent and no reply came. Repeating the call is safe.
    """

    @validate_arguments
    def __init__(
        self,
        redis_url: str | None = None,
        *,
        queue: str | None = None,
        keys: str | None = None,
        home: str | Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        transport: Transport | None = None,
    ) -> None:
        self._settings = Settings(redis_url, queue=queue, home=home)
        self._keyring = Keyring.parse(keys) if keys else None
        self._transport = transport or AsyncTransport(self._settings.redis_url)
        self.timeout = timeout
        self.resolve_timeout(timeout)
        self.session = Session(Producer(self._transport, self._settings.queue))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections to Redis."""
        await self._transport.close()

    # Operations

    @validate_command_arguments
    async def open(
        self,
        workspace: str,
        *,
        repository: str,
        commit: str,
        tree: str,
        owner: str | None = None,
        timeout: float | None = None,
    ) -> replies.Opened:
        """Create `workspace` with `commit` and `tree` of `repository` as revision 1.

        The workspace is bound to `owner`, which defaults to the first owner in the keys.
        """
        command = Open(
            workspace=WorkspaceId(workspace),
            owner=OwnerId(owner or self._load_keyring().owner_ids[0]),
            repository=RepositoryId(repository),
            commit=CommitId(commit),
            tree=TreeId(tree),
            proof="",
        )
        signed_command = self._sign(command.owner, command)
        return await self.session.request(
            signed_command, self.resolve_timeout(timeout), replies.Opened
        )

    @validate_command_arguments
    async def admit(
        self,
        workspace: str,
        operation: str,
        tool: Tool | Reference,
        *,
        base: Head | None = None,
        actor: str | None = None,
        message: str | None = None,
        max_result_bytes: int | None = None,
        episode: EpisodeId | None = None,
        wait: bool = True,
        timeout: float | None = None,
    ) -> OperationReply:
        """Request the reservation of `workspace` for `operation`, which will run `tool`.

        Unless `wait` is false, wait for the grant. With `base`, the operation never waits, and is
        refused unless that is the head. `actor` and `message` describe the commit, `episode` is
        the agent run that makes it, and `max_result_bytes` lowers the limit of its result.

        An interruption cancels the admission. So does a timeout, which raises `TimedOutError`. If
        the grant came first, a timeout returns `Admitted` with `cancel_requested`, and the owner
        must still settle the operation.
        """
        common_fields: dict[str, Any] = {
            "workspace": workspace,
            "operation": operation,
            "base": base,
            "episode": episode,
            "max_result_bytes": max_result_bytes,
        }
        command: Admit | AdmitStored
        if not isinstance(tool, Reference):
            command = Admit(
                **common_fields, tool=type(tool).__name__, args=tool, actor=actor, message=message
            )
        elif actor is None and message is None:
            command = AdmitStored(**common_fields, stored=tool)
        else:
            raise RejectedError(
                "malformed",
                "`actor` and `message` must be None when `tool` is a stored input, which has its"
                " own. Pass them to `store`.",
            )
        statuses = _DEQUEUED_STATUSES if wait else (*_DEQUEUED_STATUSES, "waiting")
        return await self.session.wait_for_status(command, self.resolve_timeout(timeout), statuses)

    @validate_command_arguments
    async def store(
        self,
        workspace: str,
        id: str,
        tool: Tool,
        *,
        actor: str | None = None,
        message: str | None = None,
        timeout: float | None = None,
    ) -> Reference:
        """Record `tool`, `actor` and `message` under `id`, and return a reference for `admit`."""
        command = Store(
            workspace=WorkspaceId(workspace),
            id=id,
            tool=type(tool).__name__,
            args=tool,
            actor=actor,
            message=message,
        )
        reply = await self.session.request(command, self.resolve_timeout(timeout), replies.Stored)
        return reply.stored

    @validate_command_arguments
    async def settle(
        self,
        workspace: str,
        operation: str,
        dispatch: str,
        outcome: Outcome,
        result: object = None,
        *,
        recovery: Recovery | None = None,
        timeout: float | None = None,
    ) -> replies.Settled:
        """End `operation` with `outcome` and the JSON value `result`, signed as the owner.

        `dispatch` comes from the `Admitted` reply. `recovery` records that somebody other than
        the holder attests to the outcome.
        """
        command = Settle(
            workspace=WorkspaceId(workspace),
            operation=OperationId(operation),
            dispatch=FactId(dispatch),
            outcome=outcome,
            result=result,
            recovery=recovery,
            proof="",
        )
        signed_command = await self._sign_as_owner(command, timeout)
        return await self.session.request(
            signed_command, self.resolve_timeout(timeout), replies.Settled
        )

    async def settle_and_get_next(
        self, settlement: Settle, *, timeout: float | None = None
    ) -> tuple[replies.Settled, replies.Admitted | None]:
        """Sign and send `settlement`, and read the next holder's input in the same round trip."""
        signed_command = await self._sign_as_owner(settlement, timeout)
        get_holder = Get(workspace=settlement.workspace, holder=True, input=True)
        settled, holder = await self.session.request_with_followup_read(
            signed_command, get_holder, self.resolve_timeout(timeout), replies.Settled
        )
        if isinstance(holder, replies.Admitted) and holder.dispatch != settlement.dispatch:
            return settled, holder
        return settled, None

    @validate_command_arguments
    async def cancel(
        self, workspace: str, operation: str, *, timeout: float | None = None
    ) -> OperationReply:
        """Cancel `operation`. If it was granted, it keeps the reservation until it is settled."""
        command = Cancel(workspace=WorkspaceId(workspace), operation=OperationId(operation))
        return await self.session.request(command, self.resolve_timeout(timeout), OperationReply)

    # Queries

    @validate_command_arguments
    async def get(
        self, workspace: str, operation: str, *, input: bool = False, timeout: float | None = None
    ) -> OperationReply | replies.Unknown:
        """Return the state of `operation`, with its recorded admission if `input` is true."""
        command = Get(
            workspace=WorkspaceId(workspace), operation=OperationId(operation), input=input or None
        )
        return await self.session.request(
            command, self.resolve_timeout(timeout), OperationReply | replies.Unknown
        )

    @validate_command_arguments
    async def current(self, workspace: str, *, timeout: float | None = None) -> replies.Current:
        """Return the head, the holder and the number of waiters of `workspace`."""
        command = Get(workspace=WorkspaceId(workspace))
        return await self.session.request(command, self.resolve_timeout(timeout), replies.Current)

    @validate_command_arguments
    async def head(
        self, workspace: str, revision: int | None = None, *, timeout: float | None = None
    ) -> Head | None:
        """Return the head at `revision`, or the current one. A future `revision` gives None."""
        command = Get(workspace=WorkspaceId(workspace), revision=revision)
        reply = await self.session.request(
            command, self.resolve_timeout(timeout), replies.Current | replies.Past | replies.Unknown
        )
        return None if isinstance(reply, replies.Unknown) else reply.head

    @validate_arguments
    async def fetch_presence(self, workspace: str, *, revision: int = 0) -> OwnerPresence | None:
        """Return the presence of the Git owner of `workspace`, or None if none is running.

        Wait up to 2 s for that owner to publish `revision`.
        """
        deadline = Deadline(_PUBLISH_TIMEOUT_SECONDS)
        while True:
            owner = await presence.fetch_presence(self.session.producer, workspace)
            if owner is None or owner.revision >= revision or deadline.is_expired:
                return owner
            await self._transport.sleep(_PRESENCE_POLL_INTERVAL_SECONDS)

    # Episodes. Their ids are distinct types, so a type checker refuses to mix them.

    @validate_command_arguments
    async def transition(
        self,
        workspace: WorkspaceId,
        episode: EpisodeId,
        action: EpisodeAction,
        *,
        labels: Labels | None = None,
        older_than: int | None = None,
        id: str | None = None,
        timeout: float | None = None,
    ) -> TransitionReply:
        """Apply `action` to `episode`, and replace its `labels` if any are passed.

        With `older_than`, the action applies only if the last activity is that many seconds old.
        A retry with the same `id` adopts the first outcome.
        """
        command = Transition(
            workspace=workspace,
            episode=episode,
            # An episode opens once, so a repeated `open` is the same command.
            id=id or ("open" if action == "open" else secrets.token_hex(12)),
            action=action,
            labels=labels,
            older_than=older_than,
        )
        return await self.session.request(command, self.resolve_timeout(timeout), TransitionReply)

    @validate_command_arguments
    async def episode(
        self, workspace: WorkspaceId, episode: EpisodeId, *, timeout: float | None = None
    ) -> Episode | None:
        """Return the state of `episode`, or None if it was never opened."""
        command = Get(workspace=workspace, episode=episode)
        reply = await self.session.request(
            command, self.resolve_timeout(timeout), replies.EpisodeNow | replies.Unknown
        )
        return reply.episode if isinstance(reply, replies.EpisodeNow) else None

    # Pauses and moves

    @validate_command_arguments
    async def pause(
        self,
        workspace: str,
        *,
        token: str | None = None,
        actor: str | None = None,
        timeout: float | None = None,
    ) -> str:
        """Wait for the reservation of `workspace`, hold it as `actor`, and return the token.

        A retry with the same `token` adopts. A timeout raises `TimedOutError`, and neither that
        nor an interruption leaves a pause. Raises `RefusedError` if the pause of `token` has ended.
        """
        token, timeout = token or secrets.token_hex(16), self.resolve_timeout(timeout)
        command = pause_tokens.build_pause(WorkspaceId(workspace), token, actor)
        try:
            reply = await self.session.wait_for_status(
                command, timeout, ("paused", "unpaused", "refused")
            )
        except RejectedError, GeneratorExit:
            raise
        except BaseException as error:
            await self._transport.run_shielded(self._release_pause(command, token, error))
            raise
        if isinstance(reply, replies.Refused):
            raise RefusedError(reply.code, reply.message)
        if not isinstance(reply, replies.Paused):
            raise RefusedError("unpaused", "The pause of this `token` has ended. Use a new token.")
        return token

    @validate_command_arguments
    async def unpause(
        self, workspace: str, token: str, *, timeout: float | None = None
    ) -> replies.Unpaused:
        """End the pause of `token`. Repeating the call never releases a later holder."""
        command = pause_tokens.build_unpause(WorkspaceId(workspace), token)
        return await self.session.request(command, self.resolve_timeout(timeout), replies.Unpaused)

    @validate_command_arguments
    async def force_unpause(
        self, workspace: str, operation: str, dispatch: str, *, timeout: float | None = None
    ) -> replies.Unpaused:
        """End the pause `operation`, granted as `dispatch`, with the owner's key for its token."""
        command = Unpause(
            workspace=WorkspaceId(workspace),
            operation=OperationId(operation),
            dispatch=FactId(dispatch),
        )
        signed_command = await self._sign_as_owner(command, timeout)
        return await self.session.request(
            signed_command, self.resolve_timeout(timeout), replies.Unpaused
        )

    @validate_command_arguments
    async def move(
        self, command: Move, *, timeout: float | None = None
    ) -> replies.Moved | replies.Refused:
        """Sign and send `command`: a `Rewind`, `Undo` or `Rebase` whose commit is stored."""
        signed_command = await self._sign_as_owner(command, timeout)
        return await self.session.request(
            signed_command, self.resolve_timeout(timeout), replies.Moved | replies.Refused
        )

    # Raw commands

    @validate_command_arguments
    async def send(self, command: Sendable, *, timeout: float | None = None) -> Reply:
        """Send `command` unchanged, and return its reply, even a `Rejected` one."""
        return await self.session.send(command, self.resolve_timeout(timeout))

    @validate_arguments
    async def send_many(
        self, commands: Iterable[Sendable], *, validate: bool = True, timeout: float | None = None
    ) -> list[Reply]:
        """Send `commands` unchanged, each workspace's in order, and return the replies in order.

        If one is invalid, none is sent. Without `validate`, a worker makes that one a dead letter.
        `timeout` is the longest wait between two replies.
        """
        return await self.session.send_many(
            commands, self.resolve_timeout(timeout), validate=validate
        )

    @validate_arguments
    def resolve_timeout(self, timeout: float | None) -> float:
        """Return `timeout`, or the client's if it is None. Raises `ArgumentError` out of range."""
        timeout = self.timeout if timeout is None else timeout
        if not 0 < timeout <= MAX_TIMEOUT_SECONDS:
            raise ArgumentError(
                f"`timeout` must be greater than 0 and at most {MAX_TIMEOUT_SECONDS} seconds, got"
                f" {timeout!r}.",
                parameter="timeout",
            )
        return timeout

    async def _release_pause(self, pause: Pause, token: str, error: BaseException) -> None:
        """End `pause` if it was granted just before its cancellation, and note that on `error`.

        If no worker replies, the release stays queued behind the pause, which may yet be granted.
        """
        timeout = self.session.cancel_timeout
        with suppress(SettleqError):
            get_pause = Get(workspace=pause.workspace, operation=pause.operation)
            reply = await self.session.send(get_pause, timeout)
            if not isinstance(reply, replies.Paused | replies.Waiting):
                return
        try:
            await self.unpause(pause.workspace, token, timeout=timeout)
            error.add_note("That pause has been ended.")
        except SettleqError:
            error.add_note(f"If the pause was granted, its token is {token}.")

    def _load_keyring(self) -> Keyring:
        if self._keyring is None:
            self._keyring = self._settings.load_owner_keys()
        if not self._keyring.owner_ids:
            raise ArgumentError("`keys` holds no key. Write it as owner:secret.", parameter="keys")
        return self._keyring

    async def _sign_as_owner(self, command: SignedCommand, timeout: float | None) -> SignedCommand:
        """Sign `command` as its workspace's owner, which is looked up if there are several."""
        owner_id, *other_owner_ids = self._load_keyring().owner_ids
        if other_owner_ids:
            owner_id = (await self.current(command.workspace, timeout=timeout)).owner
        return self._sign(owner_id, command)

    def _sign(self, owner_id: OwnerId, command: SignedCommand) -> SignedCommand:
        keyring = self._load_keyring()
        try:
            return keyring.sign(owner_id, command)
        except UnicodeError:
            raise RejectedError(
                "malformed", "The command cannot be signed. Use only valid Unicode in its fields."
            ) from None

"""The commands of protocol version 1.

Constructors validate nothing: `decoding.decode_command` does. Class names and docstrings are
published in `schemas/`, so run `schemas/generate.py` after changing one.
"""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, defstruct, field

from settleq.protocol.episodes import EpisodeAction, EpisodeId, Labels
from settleq.protocol.profile import PROFILE
from settleq.protocol.tools import MAX_FILES, TOOL_TYPES, Tool
from settleq.protocol.uploads import MAX_CHUNK_BYTES
from settleq.protocol.values import (
    DIGEST_FORMAT,
    FACT_ID_FORMAT,
    ID_FORMAT,
    NAME_FORMAT,
    OBJECT_ID_FORMAT,
    PROFILE_ID_FORMAT,
    TIME_FORMAT,
    CommitId,
    Digest,
    FactId,
    Head,
    OperationId,
    OwnerId,
    ProfileId,
    RepositoryId,
    StrictStruct,
    TreeId,
    WorkspaceId,
)

MAX_COMMAND_BYTES = 8 * 1024 * 1024
MAX_ACTOR_BYTES = 256
MAX_MESSAGE_BYTES = 4096

Proof = Annotated[str, Meta(max_length=256, description="HMAC-SHA256 in lowercase hex")]
Revision = Annotated[int, Meta(ge=1)]
Actor = Annotated[str, Meta(max_length=MAX_ACTOR_BYTES)]
Message = Annotated[str, Meta(max_length=MAX_MESSAGE_BYTES)]
Token = Annotated[str, Meta(min_length=1, max_length=256)]
ResultBytes = Annotated[int, Meta(ge=1024, le=PROFILE.result_limits.max_bytes)]


class Successor(StrictStruct, frozen=True, tag_field="kind", tag="successor"):
    """The outcome of an operation that created `commit`. The head advances to it."""

    parent: Annotated[CommitId, OBJECT_ID_FORMAT]
    commit: Annotated[CommitId, OBJECT_ID_FORMAT]
    tree: Annotated[TreeId, OBJECT_ID_FORMAT]
    paths: Annotated[tuple[str, ...], Meta(max_length=MAX_FILES)]
    profile: Annotated[ProfileId, PROFILE_ID_FORMAT]


class NoChange(StrictStruct, frozen=True, tag_field="kind", tag="no_workspace_change"):
    """The outcome of an operation that succeeded and left the head unchanged."""


class FailedNoEffect(StrictStruct, frozen=True, tag_field="kind", tag="operation_failed_no_effect"):
    """The outcome of an operation that failed and left the head unchanged."""


Outcome = Successor | NoChange | FailedNoEffect
OutcomeKind = Literal["successor", "no_workspace_change", "operation_failed_no_effect"]
OUTCOME_KINDS: frozendict[type[Outcome], OutcomeKind] = frozendict(
    {
        Successor: "successor",
        NoChange: "no_workspace_change",
        FailedNoEffect: "operation_failed_no_effect",
    }
)


class Recovery(StrictStruct, frozen=True):
    """The actor who settles an operation on behalf of its holder, and the reason."""

    actor: Actor
    reason: Message


class _Command(StrictStruct, frozen=True, kw_only=True, tag_field="type"):
    # `omit_defaults` would drop a plain default from the encoded command.
    v: Literal[1] = field(default_factory=lambda: 1)
    workspace: Annotated[WorkspaceId, NAME_FORMAT]

    @property
    def traits(self) -> CommandTraits:
        """The traits of this command's type."""
        return COMMAND_TRAITS[str(self.__struct_config__.tag)]


class Open(_Command, frozen=True, kw_only=True, tag="open"):
    """Create the workspace with `commit` as epoch 1, revision 1, and bind it to `owner`."""

    owner: Annotated[OwnerId, NAME_FORMAT]
    repository: Annotated[RepositoryId, NAME_FORMAT]
    commit: Annotated[CommitId, OBJECT_ID_FORMAT]
    tree: Annotated[TreeId, OBJECT_ID_FORMAT]
    proof: Proof


class Reference(StrictStruct, frozen=True):
    """The id of an input that `store` recorded, with the digests of the input and its preview."""

    id: Annotated[str, ID_FORMAT]
    input: Annotated[Digest, DIGEST_FORMAT]
    preview: Annotated[Digest, DIGEST_FORMAT]


class Admission(_Command, frozen=True, kw_only=True):
    """The fields that both forms of `admit` share."""

    operation: Annotated[OperationId, ID_FORMAT]
    base: Head | None = None
    deadline: Annotated[str, TIME_FORMAT] | None = None
    profile: Annotated[ProfileId, PROFILE_ID_FORMAT] | None = None
    max_result_bytes: ResultBytes | None = None
    episode: Annotated[EpisodeId, ID_FORMAT] | None = None


class Admit(Admission, frozen=True, kw_only=True, tag="admit"):
    """Request the workspace's reservation, to run `tool` with `args`."""

    tool: str
    args: Tool
    actor: Actor | None = None
    message: Message | None = None


class AdmitStored(Admission, frozen=True, kw_only=True, tag="admit"):
    """Request the workspace's reservation, to run the input that `stored` references."""

    stored: Reference


class Store(_Command, frozen=True, kw_only=True, tag="store"):
    """Record an input and its preview under `id`, for later admissions to reference."""

    id: Annotated[str, ID_FORMAT]
    tool: str
    args: Tool
    actor: Actor | None = None
    message: Message | None = None


class ChunkCommand(_Command, frozen=True, kw_only=True):
    """The fields that identify a chunk."""

    operation: Annotated[OperationId, ID_FORMAT]
    digest: Annotated[Digest, DIGEST_FORMAT]


class UploadChunk(ChunkCommand, frozen=True, kw_only=True, tag="upload"):
    """Store `data`, whose SHA-256 is `digest`, for the admission of `operation` to name."""

    data: Annotated[bytes, Meta(min_length=1, max_length=MAX_CHUNK_BYTES)]


class DownloadChunk(ChunkCommand, frozen=True, kw_only=True, tag="download"):
    """Read the chunk of `operation` whose SHA-256 is `digest`."""


class Settle(_Command, frozen=True, kw_only=True, tag="settle"):
    """Record the `outcome` and `result` of `operation`, and release its reservation."""

    operation: Annotated[OperationId, ID_FORMAT]
    dispatch: Annotated[FactId, FACT_ID_FORMAT]
    outcome: Outcome
    result: Any
    proof: Proof
    recovery: Recovery | None = None


class Cancel(_Command, frozen=True, kw_only=True, tag="cancel"):
    """Cancel `operation`. If it holds the reservation, only set `cancel_requested`."""

    operation: Annotated[OperationId, ID_FORMAT]


class Get(_Command, frozen=True, kw_only=True, tag="get"):
    """Read `operation`, the `holder`, `revision` or `episode`. The default is the current head."""

    operation: Annotated[OperationId, ID_FORMAT] | None = None
    holder: bool | None = None
    input: bool | None = None
    revision: Revision | None = None
    episode: Annotated[EpisodeId, ID_FORMAT] | None = None
    edits_after: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    """Read the edits of `episode` in place of its state, from 0 or from a reply's `cursor`."""


class Transition(_Command, frozen=True, kw_only=True, tag="episode"):
    """Apply `action` to the state machine of `episode`. `episode` and `id` identify the command."""

    episode: Annotated[EpisodeId, ID_FORMAT]
    id: Annotated[str, ID_FORMAT]
    action: EpisodeAction
    labels: Labels | None = None
    older_than: Annotated[int, Meta(ge=0, le=10**9)] | None = None


class Pause(_Command, frozen=True, kw_only=True, tag="pause"):
    """Join the wait queue, then hold the workspace. `lock` is the SHA-256 of a secret token."""

    operation: Annotated[OperationId, ID_FORMAT]
    lock: Annotated[Digest, DIGEST_FORMAT]
    deadline: Annotated[str, TIME_FORMAT] | None = None
    actor: Actor | None = None


class Unpause(_Command, frozen=True, kw_only=True, tag="unpause"):
    """End a pause, authorised by its `token`, or by its `dispatch` and the owner's `proof`."""

    operation: Annotated[OperationId, ID_FORMAT]
    token: Token | None = None
    dispatch: Annotated[FactId, FACT_ID_FORMAT] | None = None
    proof: Proof | None = None


class _Move(_Command, frozen=True, kw_only=True):
    """A compare-and-swap of the workspace's head, from `head` to `commit`."""

    operation: Annotated[OperationId, ID_FORMAT]
    head: Head
    commit: Annotated[CommitId, OBJECT_ID_FORMAT]
    tree: Annotated[TreeId, OBJECT_ID_FORMAT]
    token: Token | None = None
    proof: Proof


class Rewind(_Move, frozen=True, kw_only=True, tag="rewind"):
    """Add a revision that restores the tree of the earlier `revision`."""

    revision: Revision


class Undo(_Move, frozen=True, kw_only=True, tag="undo"):
    """Add a revision that restores the tree from before the last rewind."""


class Rebase(_Move, frozen=True, kw_only=True, tag="rebase"):
    """Start a new epoch on an external `commit`. `forced` records that commits are dropped."""

    forced: bool | None = None


Move = Rewind | Undo | Rebase
MoveKind = Literal["rewind", "undo", "rebase"]
MOVE_KINDS: frozendict[type[Move], MoveKind] = frozendict(
    {Rewind: "rewind", Undo: "undo", Rebase: "rebase"}
)

QueuedCommand = Admit | AdmitStored | Pause
"""The commands that can join the wait queue."""
Command = (
    Open
    | QueuedCommand
    | Store
    | UploadChunk
    | DownloadChunk
    | Settle
    | Cancel
    | Get
    | Transition
    | Unpause
    | Move
)

COMMAND_TYPES: frozendict[str, type[Command]] = frozendict(
    (str(struct_type.__struct_config__.tag), struct_type)
    for struct_type in get_args(Command)
    if struct_type is not AdmitStored
)
"""The struct type of each command, by its wire `type`. `AdmitStored` shares the tag of `Admit`."""


class CommandTraits(Struct, frozen=True):
    """The properties of a command type that code outside the rules depends on."""

    is_read: bool = False
    """Whether it stores nothing of its own, so that its rejection leaves no dead letter."""
    may_release: bool = False
    """Whether it can free the reservation or the front of the wait queue, and so cause a grant."""


COMMAND_TRAITS: frozendict[str, CommandTraits] = frozendict(
    open=CommandTraits(),
    admit=CommandTraits(),
    pause=CommandTraits(),
    store=CommandTraits(),
    upload=CommandTraits(),
    download=CommandTraits(is_read=True),
    settle=CommandTraits(may_release=True),
    cancel=CommandTraits(may_release=True),
    get=CommandTraits(is_read=True),
    episode=CommandTraits(),
    unpause=CommandTraits(may_release=True),
    rewind=CommandTraits(),
    undo=CommandTraits(),
    rebase=CommandTraits(),
)
"""The traits of each command, by its wire `type`."""


def _build_tool_subclasses[C: Admit | Store](command_type: type[C]) -> frozendict[str, type[C]]:
    """Build one subclass of `command_type` for each tool, keyed by the tool's name.

    The type of `args` depends on the sibling field `tool`, which one struct type cannot express.
    """
    literal: Any = Literal  # mypy does not allow `Literal` to be subscripted with a variable.
    subclasses: dict[str, Any] = {
        tool_name: defstruct(
            command_type.__name__ + tool_name,
            [("tool", literal[tool_name]), ("args", tool_type)],
            bases=(command_type,),
            kw_only=True,
            module=__name__,
            namespace={"__doc__": command_type.__doc__},
        )
        for tool_name, tool_type in TOOL_TYPES.items()
    }
    return frozendict(subclasses)


ADMIT_TYPES = _build_tool_subclasses(Admit)
"""The struct type of an `admit` with an inline input, by its `tool`."""
STORE_TYPES = _build_tool_subclasses(Store)
"""The struct type of a `store`, by its `tool`."""

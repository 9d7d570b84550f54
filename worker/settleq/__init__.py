"""settleq makes each change of a fleet of agents happen exactly once.

Every import here is lazy, so a producer loads neither SQLAlchemy nor pygit2.
"""

lazy from settleq.client.async_client import AsyncClient
lazy from settleq.client.changes import Change
lazy from settleq.client.sync_client import Client, Workspace
lazy from settleq.client.workspace import AsyncWorkspace
lazy from settleq.owner.mover import Mover
lazy from settleq.owner.operation import Candidate, Operation, Unchanged, Work
lazy from settleq.protocol.commands import (
    FailedNoEffect,
    NoChange,
    Rebase,
    Recovery,
    Reference,
    Rewind,
    Successor,
    Undo,
)
lazy from settleq.protocol.episodes import (
    Episode,
    EpisodeId,
    Labels,
    ProviderSession,
    SessionId,
    TaskId,
    WorkerId,
)
lazy from settleq.protocol.errors import (
    ArgumentError,
    CorruptError,
    MergeConflictError,
    NoEffectError,
    OperationStateError,
    OutcomeUnknownError,
    RefusedError,
    RejectedError,
    SettleqError,
    SetupError,
    TimedOutError,
    UnavailableError,
    UnsettledError,
)
lazy from settleq.protocol.reads import Entry, FileText, Listing
lazy from settleq.protocol.replies import (
    Admitted,
    AlreadyClosed,
    Current,
    EpisodeNow,
    Moved,
    Opened,
    Paused,
    Refused,
    Rejected,
    Settled,
    Unknown,
    Unpaused,
    Waiting,
)
lazy from settleq.protocol.tools import Edit, File, Patch, Write
lazy from settleq.protocol.values import Head, RepositoryId, WorkspaceId
lazy from settleq.worker.in_process import apply

__all__ = [
    "Admitted",
    "AlreadyClosed",
    "ArgumentError",
    "AsyncClient",
    "AsyncWorkspace",
    "Candidate",
    "Change",
    "Client",
    "CorruptError",
    "Current",
    "Edit",
    "Entry",
    "Episode",
    "EpisodeId",
    "EpisodeNow",
    "FailedNoEffect",
    "File",
    "FileText",
    "Head",
    "Labels",
    "Listing",
    "MergeConflictError",
    "Moved",
    "Mover",
    "NoChange",
    "NoEffectError",
    "Opened",
    "Operation",
    "OperationStateError",
    "OutcomeUnknownError",
    "Patch",
    "Paused",
    "ProviderSession",
    "Rebase",
    "Recovery",
    "Reference",
    "Refused",
    "RefusedError",
    "Rejected",
    "RejectedError",
    "RepositoryId",
    "Rewind",
    "SessionId",
    "Settled",
    "SettleqError",
    "SetupError",
    "Successor",
    "TaskId",
    "TimedOutError",
    "UnavailableError",
    "Unchanged",
    "Undo",
    "Unknown",
    "Unpaused",
    "UnsettledError",
    "Waiting",
    "Work",
    "WorkerId",
    "Workspace",
    "WorkspaceId",
    "Write",
    "apply",
]

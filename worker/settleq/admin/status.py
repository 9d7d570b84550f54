"""The status of a deployment, and what blocks its queue and each of its workspaces."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict

from settleq.admin.database import open_database
from settleq.broker.connection import connect_redis, translate_redis_errors
from settleq.broker.status import (
    QueueStatus,
    fetch_owner_presences,
    fetch_queue_status,
    fetch_running_workspace_ids,
)
from settleq.ledger.dead_letters import count_by_code
from settleq.ledger.views.workspaces import (
    MAX_LISTED_WAITERS,
    OperationSummary,
    WorkspaceStatus,
    iter_workspace_statuses,
)
from settleq.protocol.errors import UnavailableError, build_unknown_workspace_error
from settleq.protocol.reads import OwnerPresence
from settleq.settings import Settings

__all__ = [
    "OperationSummary",
    "QueueReport",
    "StatusReport",
    "WorkspaceReport",
    "fetch_status",
    "find_queue_problem",
]

SLOW_THRESHOLD_SECONDS = 10
"""The age beyond which a queued job or a reservation is reported as a problem."""
PARKED_THRESHOLD_SECONDS = 300
"""The age beyond which an own-storage reservation may be parked, as in `compose/alerts.yaml`."""
OVERVIEW_WAITER_LIMIT = 10
"""The number of waiters that are described for each workspace, unless one workspace is selected."""

_GIT_REPOSITORY_ID = re.compile("git-[0-9a-f]{24}")
"""The form of the ids that `git.repository.Repository` generates."""

type OwnerState = Literal["running", "stopped", "unknown", "own_storage"]


class QueueReport(QueueStatus, frozen=True):
    """The status of the queue, with a diagnosis."""

    problem: str | None
    """What blocks the queue, and the remedy."""


class WorkspaceReport(WorkspaceStatus, frozen=True):
    """The status of a workspace, with its Git owner and a diagnosis."""

    repository_path: str | None = field(default=None, name="owner")
    """The repository of the running Git owner, if there is one."""
    publish_error: str | None = field(default=None, name="drift")
    """Why that owner cannot move the workspace's branch."""
    problem: str | None = None
    """What blocks the workspace, and the remedy."""
    owner_state: OwnerState = "unknown"
    """Whether its Git owner is running. An owner with its own storage has no presence to check."""


class StatusReport(Struct, frozen=True):
    """The status of a deployment."""

    outages: tuple[str, ...]
    """The error of each server that is unreachable."""
    queue: QueueReport | None
    workspaces: tuple[WorkspaceReport, ...]
    dead_letter_counts: dict[str, int] = field(name="dead_letters")
    """The number of unresolved dead letters for each rejection code that has any."""


def fetch_status(settings: Settings, workspace_id: str | None = None) -> StatusReport:
    """Return the status of the deployment of `settings`, optionally for `workspace_id` only.

    An outage is the most common cause of a blocked agent, so it is reported in `outages`, beside
    whatever the other server returns. With `workspace_id`, more of its waiters are described.

    Raises `RejectedError` if `workspace_id` is unknown.
    """
    outages: list[str] = []
    statuses: list[WorkspaceStatus] = []
    dead_letter_counts: dict[str, int] = {}
    waiter_limit = MAX_LISTED_WAITERS if workspace_id else OVERVIEW_WAITER_LIMIT
    try:
        with open_database(settings) as database:
            statuses = list(
                iter_workspace_statuses(database, workspace_id, waiter_limit=waiter_limit)
            )
            dead_letter_counts = count_by_code(database, workspace_id)
        if workspace_id and not statuses:
            raise build_unknown_workspace_error(workspace_id)
    except UnavailableError as error:
        outages.append(str(error))

    queue_report = None
    presences: dict[str, OwnerPresence | None] = {}
    running_ids: set[str] = set()
    try:
        with translate_redis_errors(), connect_redis(settings.redis_url) as redis:
            queue = fetch_queue_status(redis, settings.queue)
            queue_report = QueueReport(**asdict(queue), problem=find_queue_problem(queue))
            if statuses:
                workspace_ids = [status.workspace_id for status in statuses]
                owners = fetch_owner_presences(redis, settings.queue, workspace_ids)
                presences = dict(zip(workspace_ids, owners, strict=True))
            holders = {status.workspace_id: status.holder for status in statuses if status.holder}
            running_ids = fetch_running_workspace_ids(redis, settings.queue, holders)
    except UnavailableError as error:
        outages.append(str(error))

    return StatusReport(
        tuple(outages),
        queue_report,
        tuple(_build_workspace_report(status, presences, running_ids) for status in statuses),
        {code: count for code, count in dead_letter_counts.items() if count},
    )


def find_queue_problem(queue: QueueStatus) -> str | None:
    """Return what blocks `queue` and the remedy, or `None` if nothing does."""
    if queue.suspended:
        return "The workers are suspended. Run `rq resume`."
    if not queue.workers:
        return "No worker is running. Start one with `settleq up` or `settleq worker`."
    if (queue.age_seconds or 0) > SLOW_THRESHOLD_SECONDS:
        return "The workers are behind. Check their logs, or add workers."
    return None


def _build_workspace_report(
    status: WorkspaceStatus, presences: Mapping[str, OwnerPresence | None], running_ids: Set[str]
) -> WorkspaceReport:
    """Diagnose `status`. `presences` is empty if Redis is unreachable.

    `running_ids` has each workspace whose holder is known to have a live run.
    """
    presence = presences.get(status.workspace_id)
    owner_state = _get_owner_state(status, presences)
    publish_error = presence.publish_error if presence else None
    # Own storage may take any time, so only a holder that is not known to be alive is overdue.
    may_be_stalled = status.workspace_id in presences and status.workspace_id not in running_ids
    stalled_seconds = (status.held_seconds or 0) if may_be_stalled else 0
    problems = _iter_workspace_problems(status, owner_state, publish_error, stalled_seconds)
    return WorkspaceReport(
        **asdict(status),
        repository_path=presence.path if presence else None,
        publish_error=publish_error,
        problem=" ".join(problems) or None,
        owner_state=owner_state,
    )


def _get_owner_state(
    status: WorkspaceStatus, presences: Mapping[str, OwnerPresence | None]
) -> OwnerState:
    if presences.get(status.workspace_id):
        return "running"
    if status.repository_id is None:
        return "unknown"
    if not _GIT_REPOSITORY_ID.fullmatch(status.repository_id):
        return "own_storage"
    return "stopped" if status.workspace_id in presences else "unknown"


def _iter_workspace_problems(
    status: WorkspaceStatus,
    owner_state: OwnerState,
    publish_error: str | None,
    stalled_seconds: float,
) -> Iterator[str]:
    """Yield each cause that blocks the workspace of `status`, with its remedy."""
    if status.corruption:
        yield f"It is corrupt: {status.corruption}. Run `settleq verify`."
        return
    if owner_state == "stopped":
        yield (
            "No Git owner is serving it, so its reads and edits wait. Start one with"
            " `settleq up REPO` or `settleq owner REPO`."
        )
    if publish_error:
        yield publish_error
    if status.is_paused:
        yield (
            "It is paused. If the pause was abandoned, end it with"
            f" `settleq unpause {status.workspace_id} --force --operation {status.holder}`."
        )
    elif owner_state == "own_storage" and stalled_seconds > PARKED_THRESHOLD_SECONDS:
        yield (
            f"Its holder has not settled within {PARKED_THRESHOLD_SECONDS} s. Check its process."
            " If that has died, run the operation again, or end it with `settleq recover`."
        )
    elif owner_state in ("running", "unknown") and stalled_seconds > SLOW_THRESHOLD_SECONDS:
        yield (
            f"Its owner has not settled within {SLOW_THRESHOLD_SECONDS} s. Check the owner's log."
        )

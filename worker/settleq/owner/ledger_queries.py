"""What a move reads from the ledger."""

from settleq.client.sync_client import Client
from settleq.git.repository import Repository
from settleq.protocol.errors import ArgumentError
from settleq.protocol.replies import Current
from settleq.protocol.values import Head


def fetch_validated_state(client: Client, repository: Repository, workspace_id: str) -> Current:
    """Fetch the state of `workspace_id`, and validate that `repository` has its id and its head."""
    current = client.current(workspace_id)
    if not repository.has_id(current.repository):
        raise ArgumentError(
            f"{repository.path} is not the repository of workspace {workspace_id}. Pass that"
            " repository's path as `repository`.",
            parameter="repository",
        )
    repository.get_accepted_commit(current.head.commit)
    return current


def fetch_past_head(client: Client, workspace_id: str, revision: int) -> Head:
    """Fetch the head of `workspace_id` at `revision`, which must exist."""
    head = client.head(workspace_id, revision)
    assert head is not None
    return head

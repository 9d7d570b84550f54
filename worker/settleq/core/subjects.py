"""The subjects and streams under which facts are indexed.

A subject identifies what a fact is about: the workspace's opening, an operation, a stored input or
an episode transition. It has a bounded number of facts, so its whole history can be read. A stream
has any number of facts, so it is read by its latest fact, or in pages.
"""

from settleq.protocol import commands
from settleq.protocol.commands import Command
from settleq.protocol.episodes import EpisodeId

OPENING_SUBJECT = ""
"""The subject of the fact that opens a workspace."""


def is_operation_subject(subject: str) -> bool:
    """Return whether `subject` is an operation id, which is never empty and contains no `/`."""
    return subject != OPENING_SUBJECT and "/" not in subject


def build_stored_subject(stored_id: str) -> str:
    """Return the subject of the input that a `store` command recorded under `stored_id`."""
    return f"stored/{stored_id}"


def build_transition_subject(episode_id: EpisodeId, transition_id: str) -> str:
    """Return the subject of the transition `transition_id` of the episode `episode_id`."""
    return f"episode/{episode_id}/{transition_id}"


def build_episode_stream(episode_id: EpisodeId) -> str:
    """Return the stream of the accepted transitions of `episode_id`."""
    return f"episode/{episode_id}"


def build_edits_stream(episode_id: EpisodeId) -> str:
    """Return the stream of the settlements in `episode_id` that moved the head."""
    return f"edits/{episode_id}"


def get_command_subject(command: Command) -> str:
    """Return the subject of the facts that `command` reads or records."""
    match command:
        case commands.Open():
            return OPENING_SUBJECT
        case commands.Store():
            return build_stored_subject(command.id)
        case commands.Transition():
            return build_transition_subject(command.episode, command.id)
    return command.operation or OPENING_SUBJECT


def get_artifact_subject(artifact_id: str) -> str:
    """Return the subject in `artifact_id`, which has the form `SUBJECT/PART`."""
    return artifact_id.rpartition("/")[0]

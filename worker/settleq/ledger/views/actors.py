"""The actor of an admission, which is in its artifacts and not in its facts."""

import re
from collections.abc import Iterable

import msgspec

from settleq.core.facts import InputArtifacts
from settleq.core.previews import redact_text
from settleq.internal.batching import iter_batches
from settleq.ledger.reader import BodyUnavailable, SqlLedgerReader, build_artifact_key
from settleq.protocol.values import WorkspaceId

_MAX_INPUT_BYTES = 65_536
"""The size of the largest input that is read for its actor."""
_PREVIEW_ACTOR = re.compile(r"\w+ by (.+?)(?: \(|: )")

type InputKey = tuple[WorkspaceId, InputArtifacts]


class _PartialInput(msgspec.Struct):
    actor: str | None = None


def load_actors(
    reader: SqlLedgerReader, input_keys: Iterable[InputKey]
) -> dict[InputKey, str | BodyUnavailable | None]:
    """Map each of `input_keys` to its redacted actor if it has one, or to why that is unreadable.

    To bound the cost, the actor of a large input comes from its preview. A preview does not quote
    the actor, so there it ends at its first ` (` or `: `.
    """
    artifacts = {key: key[1].preview if _is_large(key[1]) else key[1].body for key in input_keys}
    actors: dict[InputKey, str | BodyUnavailable | None] = {}
    for batch in iter_batches(artifacts, lambda key: artifacts[key].size):
        artifact_keys = {key: build_artifact_key(key[0], artifacts[key]) for key in batch}
        bodies = reader.load_bodies(artifact_keys.values())
        for key, artifact_key in artifact_keys.items():
            body = bodies[artifact_key]
            actors[key] = body if isinstance(body, BodyUnavailable) else _parse_actor(key[1], body)
    return actors


def _is_large(input_artifacts: InputArtifacts) -> bool:
    return input_artifacts.body.size > _MAX_INPUT_BYTES


def _parse_actor(input_artifacts: InputArtifacts, body: bytes) -> str | None:
    if _is_large(input_artifacts):
        match = _PREVIEW_ACTOR.match(body.decode())
        return match[1] if match else None
    actor = msgspec.json.decode(body, type=_PartialInput).actor
    return redact_text(actor) if actor else None

"""The two state machines as data, derived from the transition tables that the rules use."""

from typing import NamedTuple

from settleq.core import episode_state, operation_state


class StateTransition(NamedTuple):
    """One edge of a state diagram."""

    source: str | None
    """`None` for the initial state."""
    label: str
    """The episode's action, or the tag of the operation's event."""
    target: str


def build_state_machines() -> dict[str, list[StateTransition]]:
    """Return the transitions of the `episode` and `operation` state machines, by name."""
    return {
        "episode": [
            StateTransition(source, action, target)
            for action, (sources, target) in episode_state.TRANSITIONS.items()
            for source in sources
        ],
        "operation": [
            StateTransition(
                None if source == "unknown" else source,
                str(event_type.__struct_config__.tag),
                target,
            )
            for (source, event_type), target in operation_state.TRANSITIONS.items()
        ],
    }

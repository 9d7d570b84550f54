import pytest

from settleq.core.episode_state import get_freshness
from settleq.protocol.episodes import Episode, Labels
from settleq.protocol.values import to_datetime


@pytest.mark.parametrize(
    ("state", "idle_microseconds", "expected"),
    [
        ("open", -1, "invalid"),
        ("open", 0, "fresh"),
        ("open", 600_000_000, "fresh"),
        ("open", 600_000_001, "aging"),
        ("detached", 1_800_000_000, "aging"),
        ("detached", 1_800_000_001, "stale"),
        ("closed", 1_800_000_001, "unknown"),
    ],
)
def test_get_freshness_classifies_idle_time(state, idle_microseconds, expected):
    seen_time = 10
    episode = Episode("e", state, Labels(), to_datetime(0), to_datetime(seen_time), 0, None)
    assert get_freshness(episode, None, seen_time + idle_microseconds) == expected

"""Short poll intervals for fault tests, which would otherwise spend most of their time idle."""

from settleq.broker import producer, read_requests

SHORT_POLL_INTERVAL_SECONDS = 0.1

# The client takes no argument for these.
_CLIENT_CONSTANTS = (
    (producer, "_POLL_TIMEOUT_SECONDS"),
    (producer, "_MAX_BACKOFF_SECONDS"),
    (read_requests, "_MAX_POLL_TIMEOUT_SECONDS"),
)


def shorten_client_poll_intervals(set_attribute=setattr):
    """Make every client in this process detect a lost job, or the end of an outage, sooner.

    In pytest's own process, pass `monkeypatch.setattr` as `set_attribute`.
    """
    for module, constant_name in _CLIENT_CONSTANTS:
        assert hasattr(module, constant_name), f"{module.__name__} has no {constant_name}"
        set_attribute(module, constant_name, SHORT_POLL_INTERVAL_SECONDS)

"""Stopping a long-running command on a signal."""

lazy import signal
lazy import threading


def create_stop_event() -> threading.Event:
    """Return an event that SIGINT, SIGTERM and SIGHUP set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `set` acquires a lock that the interrupted thread may hold, so another thread calls it.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    return stop_event

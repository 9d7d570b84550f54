"""A Redis failover in which the old primary keeps its connections."""

import socket
from contextlib import contextmanager

from tests.support.servers import RedisServer


@contextmanager
def fail_over(old_primary):
    """Make `old_primary` a replica with stale data, and yield the server that takes its URL."""
    with RedisServer() as new_primary, socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        old_primary.client.ping()  # This connection stays on the old primary.
        link = old_primary.directory / "link"
        link.symlink_to(new_primary.socket)
        link.replace(old_primary.socket)
        old_primary.client.replicaof(*closed_port.getsockname())
        yield new_primary

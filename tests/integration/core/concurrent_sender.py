"""The child process of a race test. It is a separate module so that no child imports pytest."""

import json
from contextlib import closing

from tests.support.ledger import LedgerHarness


def send_at_barrier(database_url, barrier, command):
    """Connect to `database_url`, wait at `barrier`, send `command`, and print its reply."""
    with closing(LedgerHarness(database_url)) as ledger:
        barrier.wait(120)
        print(json.dumps(ledger.send(command)))

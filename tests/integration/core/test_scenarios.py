"""Every rule scenario of tests/unit/core, collected again with this directory's `ledger`.

The imports are wildcards so that a new scenario runs on the databases without being listed here.
"""

# ruff: noqa: F403

from tests.unit.core.test_episodes import *
from tests.unit.core.test_pauses_and_moves import *
from tests.unit.core.test_revisions import *
from tests.unit.core.test_rules import *
from tests.unit.core.test_wait_queue import *

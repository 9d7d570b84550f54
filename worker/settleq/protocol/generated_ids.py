"""Operation ids that a client generates because its caller supplied none.

The caller never learns such an id, so it retries under another. A replay of the first attempt
would then apply the change twice.
"""

import re
from uuid import uuid7

from settleq.protocol.values import OperationId

GENERATED_ID_PREFIX = "auto:"
# The second form is in the dead letters of version 0.1.0.
_GENERATED_ID = re.compile(rf"{GENERATED_ID_PREFIX}.*|[0-9a-f]{{11}}-[0-9a-f]{{16}}")


def generate_operation_id() -> OperationId:
    """Return a new id. Ids that increase with time keep new index entries on few pages."""
    return OperationId(f"{GENERATED_ID_PREFIX}{uuid7().hex}")


def is_generated_id(operation_id: str) -> bool:
    """Return whether a client generated `operation_id`, as opposed to its caller."""
    return _GENERATED_ID.fullmatch(operation_id) is not None

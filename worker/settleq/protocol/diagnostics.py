"""The result type of the deployment checks that `settleq doctor` runs."""

from typing import Literal, NamedTuple


class Diagnostic(NamedTuple):
    """The result of one check. Unless `level` is "ok", `message` includes the remedy."""

    level: Literal["ok", "warning", "problem"]
    message: str

"""The results of `verify` and `rebuild`."""

from typing import Literal

from msgspec import Struct, field

ALL_WORKSPACES = "*"


class Finding(Struct, frozen=True):
    """One inconsistency in a ledger. The attribute names are keys of `--json` output."""

    workspace: str
    """The workspace's id, or `ALL_WORKSPACES` if the corruption is not specific to one."""
    part: Literal["facts", "projections", "evidence", "schema", "store", "keys", "dead letters"]
    problem: str


class AuditResult(Struct):
    """The result of one step of an audit, such as a page of workspaces, or the sum of several."""

    workspace_count: int = 0
    fact_count: int = 0
    findings: list[Finding] = field(default_factory=list)
    rebuilt_workspaces: list[str] = field(default_factory=list)
    unchecked_count: int = 0
    """The number of artifact bodies that were not verified, because their key is missing."""

    def merge(self, other: AuditResult) -> None:
        """Add the counts and the lists of `other` to this result."""
        self.workspace_count += other.workspace_count
        self.fact_count += other.fact_count
        self.findings += other.findings
        self.rebuilt_workspaces += other.rebuilt_workspaces
        self.unchecked_count += other.unchecked_count

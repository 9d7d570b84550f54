"""The execution profiles: the documents that define an operation's tools and limits.

A profile's id is its digest, which is stored in facts and signed in proofs. So a profile never
changes, and a new tool needs a new one.
"""

from typing import Final

from msgspec.structs import replace

from settleq.protocol.canonical_json import compute_digest, encode_canonical
from settleq.protocol.values import ProfileId, StrictStruct


class PathPolicy(StrictStruct, frozen=True):
    """The version of the path rules, and their limits."""

    version: int
    max_bytes: int
    max_components: int
    max_component_bytes: int


class ResultLimits(StrictStruct, frozen=True):
    """The limits on a settlement's `result`."""

    max_bytes: int
    max_depth: int
    max_values: int


class Profile(StrictStruct, frozen=True):
    """The tools and limits that a worker and an owner must agree on."""

    tools: tuple[str, ...]
    transform: str
    object_format: str
    path_policy: PathPolicy
    result_limits: ResultLimits
    generic_fallback: bool


FIRST_PROFILE: Final = Profile(
    tools=("Edit", "Patch", "Write"),
    transform="pure-text-1",
    object_format="sha1",
    path_policy=PathPolicy(version=3, max_bytes=4096, max_components=65, max_component_bytes=255),
    result_limits=ResultLimits(max_bytes=1_048_576, max_depth=64, max_values=65_536),
    generic_fallback=False,
)
PROFILE: Final = replace(
    FIRST_PROFILE,
    tools=("Apply", "Delete", "Edit", "MultiEdit", "Patch", "Rename", "Write", "WriteText"),
    transform="pure-entries-1",
    path_policy=replace(FIRST_PROFILE.path_policy, version=4),
)
"""The latest profile."""

PROFILES: Final = frozendict(
    (ProfileId(f"sha256:{compute_digest(encode_canonical(profile))}"), profile)
    for profile in (FIRST_PROFILE, PROFILE)
)
"""Every accepted profile by its id, oldest first."""

PROFILE_IDS_BY_TOOL: Final = frozendict(
    (tool, tuple(key for key, profile in PROFILES.items() if tool in profile.tools))
    for tool in PROFILE.tools
)
"""The profiles that have each tool. The first is the default, which the most owners know."""

"""The path policy: a path means the same file on Linux, macOS and Windows, and is never in `.git`.

It applies to new names. A name that Git already tracks only has to be addressable.
"""

import posixpath
import re
from collections.abc import Collection, Iterator
from unicodedata import normalize

from settleq.protocol.errors import RejectedError
from settleq.protocol.path_quoting import canonicalize_path, decode_path
from settleq.protocol.profile import PROFILE
from settleq.protocol.text import quote_truncated

_POLICY = PROFILE.path_policy
# The code points that HFS+ ignores when it compares names.
_IGNORABLE_CHARACTER = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_FORBIDDEN_CHARACTER = re.compile(r'[\x00-\x1f\x7f-\x9f\\<>:"|?*]')
_WINDOWS_DEVICE_NAMES = frozenset(
    ["con", "prn", "aux", "nul", "conin$", "conout$"]
    + [port + digit for port in ("com", "lpt") for digit in "123456789¹²³"]
)
_MAX_TRACKED_COMPONENTS = 256
# Git for Windows ignores the spaces after a device name, and it reserves LPT0 but not COM0.
_VERSION_4_DEVICE_NAME = re.compile(
    r"(?:\A|/)(?:lpt0|(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[1-9¹²³]) ) *(?:[./]|\Z)",
    re.IGNORECASE | re.ASCII,
)
# Git takes these two code points for the end of a name.
_VERSION_4_GIT_NAME = re.compile(r"(?:\A|/)\.git[\ufffe\uffff]", re.IGNORECASE | re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEVICE_NAME_VIOLATION = "has a component that is a Windows device name. Choose another name"
_GIT_NAME_VIOLATION = "has a component that resolves to .git. Choose a path in the working tree"
_COMPONENT_VIOLATION = (
    "has an empty, . or .. component. Write it relative to the repository's root, as dir/file"
)


def casefold_name(name: str) -> str:
    """Return `name` in the form that a case-insensitive, normalising file system compares."""
    if name.isascii():
        return name.lower()
    return normalize("NFC", normalize("NFC", _IGNORABLE_CHARACTER.sub("", name)).casefold())


def normalize_path(path: str) -> str:
    """Resolve the `.`, `..` and repeated slashes in `path` lexically, as Git does.

    The root is "". A trailing slash is kept, so that a directory's name never becomes a file's.
    """
    normalized = posixpath.normpath(path)
    return "" if normalized == "." else normalized.removesuffix("/") + "/" * path.endswith("/")


def normalize_entry_path(path: str) -> str:
    """Normalize a `path` that may name a directory, with or without a trailing slash."""
    return normalize_path(path).removesuffix("/")


def normalize_rename_paths(path: str, to: str) -> tuple[str, str]:
    """Normalize the arguments of a rename. `to` may end with a slash only if `path` does."""
    return normalize_entry_path(path), (
        normalize_entry_path(to) if path.endswith("/") else normalize_path(to)
    )


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield the directories that contain `path`, innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def is_path_covered(path: str, covering_paths: Collection[str]) -> bool:
    """Return whether `path` is at or under one of `covering_paths`. An empty set covers all."""
    if not covering_paths or path in covering_paths:
        return True
    return any(directory in covering_paths for directory in iter_ancestors(path))


def validate_path(path: str) -> None:
    """Raise `RejectedError` with the code `bad_path` if `path` violates the path policy."""
    validate_version_3_path(path)
    validate_version_4_rules(path)


def validate_version_3_path(path: str) -> None:
    """Do `validate_path` without the rules of version 4, which a recorded command may violate."""
    _raise_violation(path, _find_path_violation(path))


def validate_version_4_rules(path: str) -> None:
    """Do the part of `validate_path` that `validate_version_3_path` omits."""
    if _VERSION_4_DEVICE_NAME.search(path):
        _raise_violation(path, _DEVICE_NAME_VIOLATION)
    if not path.isascii() and _VERSION_4_GIT_NAME.search(_IGNORABLE_CHARACTER.sub("", path)):
        _raise_violation(path, _GIT_NAME_VIOLATION)


def validate_tracked_path(path: str) -> None:
    """Raise `RejectedError` with `bad_path` unless the JSON form `path` can name a tree's entry."""
    _raise_violation(path, _find_tracked_path_violation(path))


def validate_admitted_path(path: str) -> None:
    """Do `validate_tracked_path`, and require the spelling of a grant, which a proof can sign."""
    validate_tracked_path(path)
    if path != canonicalize_path(path):
        _raise_violation(path, "is not an admitted path. Copy it from the `admitted` reply")


def find_size_violation(path: str) -> str | None:
    """Return the limit on length or depth that `path` exceeds, as the end of a sentence."""
    if (size := len(path.encode(errors="replace"))) > _POLICY.max_bytes:
        return f"is {size} bytes, over the limit of {_POLICY.max_bytes}. Shorten it"
    if (component_count := path.count("/") + 1) > _POLICY.max_components:
        return (
            f"has {component_count} components, over the limit of {_POLICY.max_components}."
            " Use fewer directories"
        )
    return None


def _raise_violation(path: str, violation: str | None) -> None:
    if violation:
        raise RejectedError("bad_path", f"The path {quote_truncated(path)} {violation}.")


def _find_tracked_path_violation(path: str) -> str | None:
    if len(path) > _POLICY.max_bytes or _SURROGATE.search(path):
        return _find_path_violation(path)
    # A settlement repeats each path, and must fit in a command whatever JSON has to escape.
    canonical_path = canonicalize_path(path)
    size = len(canonical_path.encode()) + canonical_path.count("\\") + canonical_path.count('"')
    components = decode_path(path).split("/")
    if size > _POLICY.max_bytes or len(components) > _MAX_TRACKED_COMPONENTS:
        return (
            f"is over the limit of {_POLICY.max_bytes} encoded bytes or {_MAX_TRACKED_COMPONENTS}"
            " components. Name one of its directories"
        )
    if path.endswith("/") or "\0" in "".join(components):
        return _find_path_violation(path)
    if not {"", ".", ".."}.isdisjoint(components):
        return _COMPONENT_VIOLATION
    return _GIT_NAME_VIOLATION if ".git" in components else None


def _find_path_violation(path: str) -> str | None:
    """Return the first rule that `path` violates and its remedy, as the end of a sentence."""
    if violation := find_size_violation(path):
        return violation
    if _SURROGATE.search(path) or _SURROGATE.search(decode_path(path)):
        return "is not valid UTF-8. Choose a name that is"
    if match := _FORBIDDEN_CHARACTER.search(path):
        return f"contains the forbidden character {match[0]!r}. Remove it, and use / as separator"
    if path.endswith("/"):
        return "ends with a slash. Give the whole path, with its last name and no slash after it"
    for component in path.split("/"):
        if violation := _find_component_violation(component):
            return violation
    return None


def _find_component_violation(component: str) -> str | None:
    if component in ("", ".", ".."):
        return _COMPONENT_VIOLATION
    if (size := len(component.encode())) > _POLICY.max_component_bytes:
        return (
            f"has a component of {size} bytes, over the limit of {_POLICY.max_component_bytes}."
            " Shorten it"
        )
    if component[-1] in ". ":
        return "has a component with a trailing dot or space. Remove that character"
    if component.partition(".")[0].lower() in _WINDOWS_DEVICE_NAMES:
        return _DEVICE_NAME_VIOLATION
    # Normalising a run of combining marks takes quadratic time. No mark casefolds to ASCII, so a
    # component that is longer than every reserved name cannot match one.
    if not component.isascii():
        significant_length = len(_IGNORABLE_CHARACTER.sub("", component))
        if significant_length > len(".gitattributes"):
            return None
    casefolded = casefold_name(component)
    if casefolded in (".git", "git~1"):
        return _GIT_NAME_VIOLATION
    if casefolded == ".gitattributes" and component != casefolded:
        return "has a case or Unicode variant of .gitattributes. Use exactly that name"
    return None

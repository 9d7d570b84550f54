"""Errors that explain why a path has no entry in a tree, and name the path to use instead."""

from collections.abc import Iterator, Sequence

import pygit2
from pygit2.enums import FileMode

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.paths import casefold_name
from settleq.protocol.profile import PROFILE
from settleq.protocol.reads import build_not_found_error
from settleq.protocol.text import quote_truncated

_MAX_PATH_BYTES = PROFILE.path_policy.max_bytes


def build_lookup_error(tree: pygit2.Tree, path: str) -> WorkspaceError:
    """Build the error for `path`, which has no entry in `tree`.

    The code is `symlink` or `submodule` if an ancestor is one. Otherwise it is `not_found`, and the
    message names any existing path that differs only in case or Unicode normalization.
    """
    error = build_not_found_error(path)
    if len(path) > _MAX_PATH_BYTES:  # Normalizing a long name can take quadratic time.
        return error
    names = path.split("/")
    variants = dict(_iter_variants(tree, list(map(casefold_name, names))))
    for depth in range(1, len(names)):
        ancestor = "/".join(names[:depth])
        if ancestor in variants and variants[ancestor].filemode != FileMode.TREE:
            return _build_ancestor_error(ancestor, variants[ancestor])
    if not variants or "" in names:
        return error
    variant = max(variants, key=lambda variant: variant.count("/"))
    missing_path = "/".join(names[: variant.count("/") + 1])
    if missing_path in variants:
        return error
    suggestion = quote_truncated(variant, _MAX_PATH_BYTES)
    is_case_variant = variant.lower() == missing_path.lower()
    # Two Unicode forms of a name look identical, so show the code points.
    difference = "in case" if is_case_variant else f"in its Unicode form, {variant!a}"
    return WorkspaceError(
        "not_found",
        f"{quote_truncated(missing_path)} does not exist, but {suggestion} does, which differs"
        f" {difference}. Use that exact name.",
    )


def _iter_variants(
    tree: pygit2.Tree, casefolded_names: Sequence[str], prefix: str = ""
) -> Iterator[tuple[str, pygit2.Object]]:
    """Yield each path, and its entry, whose components casefold to leading `casefolded_names`."""
    for entry in tree:
        name = (entry.raw_name or b"").decode(errors="replace")
        if casefold_name(name) == casefolded_names[0]:
            yield prefix + name, entry
            if isinstance(entry, pygit2.Tree) and casefolded_names[1:]:
                yield from _iter_variants(entry, casefolded_names[1:], f"{prefix}{name}/")


def build_submodule_error(path: str) -> WorkspaceError:
    """Build the error for a read at or under the submodule at `path`."""
    return WorkspaceError(
        "submodule",
        f"Path {quote_truncated(path)} is a submodule, whose files are not in this workspace. Use"
        " a path outside it.",
    )


def _build_ancestor_error(path: str, entry: pygit2.Object) -> WorkspaceError:
    if entry.filemode == FileMode.COMMIT:
        return build_submodule_error(path)
    if entry.filemode == FileMode.LINK:
        target = quote_truncated(entry.read_raw().decode(errors="replace"), _MAX_PATH_BYTES)
        return WorkspaceError(
            "symlink",
            f"Path {quote_truncated(path)} is a symlink to {target}, relative to its directory."
            " Symlinks are not followed, so use the path of that target.",
        )
    return WorkspaceError(
        "not_found",
        f"Path {quote_truncated(path)} is a file, so it has no entries. Read that file.",
    )

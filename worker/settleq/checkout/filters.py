"""Ensuring that content is sent as cleaned only if the served repository's filters have run."""

from collections.abc import Callable, Collection, Sequence

from settleq.checkout.index import IndexCopy
from settleq.checkout.repository import CheckoutRepository
from settleq.checkout.trees import (
    EXECUTABLE_MODE,
    FILE_MODE,
    TreeChange,
    format_path,
    join_fields,
    read_changes,
    read_fields,
)
from settleq.git.command import GitCommand
from settleq.git.config import GitConfig
from settleq.git.staging_rules import list_filters
from settleq.protocol.errors import WorkspaceError
from settleq.protocol.text import quote_truncated


class FilterValidator:
    """Checks one submit from `repository`, where the served repository has `filter_names`."""

    def __init__(self, repository: CheckoutRepository, filter_names: Collection[str]) -> None:
        self._repository = repository
        self._served_names = set(filter_names)
        self._runnable_names: set[str] = set()
        if filter_names:
            config = GitConfig(repository.git, repository.git_directory, repository.git_directory)
            self._runnable_names = self._served_names & list_filters(config, include_required=False)
        self._applied_filters: dict[str, str] = {}

    def require_filters(self, git: GitCommand) -> GitCommand:
        """Return a copy of `git` that fails with a filter, where Git would store the input."""
        return git.derive(
            config={f"filter.{name}.required": "true" for name in self._runnable_names}
        )

    def clean_again(self, index: IndexCopy, list_changes: Callable[[], list[TreeChange]]) -> None:
        """Filter the changed files again: the user may have staged them while a filter failed."""
        if not self._runnable_names:
            return
        filters = self._find_filters(index.git, _list_file_paths(list_changes()))
        self._applied_filters = {
            path: name for path, name in filters.items() if name in self._runnable_names
        }
        if self._applied_filters:
            # An entry without a cached stat is always read.
            index.apply_changes(c for c in list_changes() if c.path in self._applied_filters)
            self.require_filters(index.git).run(
                "update-index", "-z", "--stdin", input=join_fields(self._applied_filters)
            )

    def validate_changes(
        self,
        index: IndexCopy,
        tree: str,
        changes: Sequence[TreeChange],
        source_paths: dict[str, str],
    ) -> None:
        """Raise `WorkspaceError` if one of `changes`, which give `tree`, lacks its filter there.

        They were staged in `index`. `source_paths` has the origin of each blob that is not new.
        """
        if not self._served_names:
            return
        # The attributes of `tree` apply, and not those of the working tree.
        git = index.git
        if read_changes(git, "diff-index", "--cached", tree, "--", ":(glob)**/.gitattributes"):
            git = self._repository.trees.load_index(tree)
        paths = _list_file_paths(changes)
        filters = self._find_filters(git, {*paths, *source_paths.values()}, "--cached")
        for path in filter(filters.__contains__, paths):
            name = filters[path]
            if name in (self._applied_filters.get(path), filters.get(source_paths.get(path, ""))):
                continue
            remedy = (
                "but not under this checkout's attributes. Run `settleq checkout`, and submit"
                " .gitattributes too if you have changed it"
                if name in self._runnable_names
                else "which is not configured in this checkout. Configure its `clean` command here"
                " as in the served repository"
            )
            raise WorkspaceError(
                "filtered_path",
                f"Nothing was sent. Path {quote_truncated(format_path(path))} uses the Git filter"
                f" {quote_truncated(name)}, {remedy}.",
            )

    def _find_filters(
        self, git: GitCommand, paths: Collection[str], *options: str
    ) -> dict[str, str]:
        """Return the served filter of each of `paths` that has one."""
        fields = read_fields(git, "check-attr", *options, "--stdin", "filter", paths=paths)
        filters = zip(fields[::3], fields[2::3], strict=True)
        return {path: name for path, name in filters if name in self._served_names}


def _list_file_paths(changes: Sequence[TreeChange]) -> list[str]:
    return [path for path, _, new in changes if new and new[0] in (FILE_MODE, EXECUTABLE_MODE)]

"""A workspace's branch and `main` as two working trees, merged by the code under test or by Git."""

import shutil
import subprocess
from contextlib import contextmanager
from itertools import count

from settleq.git.branch_merge import BranchMerge
from settleq.git.repository import Repository
from settleq.git.staging_repository import StagingRepository
from tests.support.git import GIT_ENVIRONMENT, commit_files, make_repository, run_git

FILLER_LINE_COUNT = 9


def expand_content(summary):
    """Return one line for each character of `summary`, far enough apart to merge separately."""
    return "".join(
        f"{character} {index}\n" + f"filler line {index}\n" * FILLER_LINE_COUNT
        for index, character in enumerate(summary)
    )


def summarize_content(content):
    return "".join(line[0] for line in content.splitlines()[:: FILLER_LINE_COUNT + 1])


@contextmanager
def open_staging(path):
    repository = Repository(path)
    directory = repository.get_state_directory("w") / "staging"
    try:
        yield StagingRepository(repository, directory)
    finally:
        shutil.rmtree(directory)


def run_git_merge(worktree, ours, theirs):
    """Run `git merge` in `worktree`, and return the tree id, or the set of conflicting paths."""
    run_git(worktree, "checkout", "--quiet", "--force", "--detach", ours)
    process = subprocess.run(
        ["git", "-C", worktree, "merge", "--no-ff", "--no-commit", theirs],
        env=GIT_ENVIRONMENT,
        capture_output=True,
        check=False,
    )
    assert process.returncode in (0, 1), process.stderr
    if process.returncode == 0:
        return run_git(worktree, "write-tree")
    records = run_git(worktree, "ls-files", "--unmerged", "-z").split("\0")[:-1]
    return {record.split("\t", 1)[1] for record in records}


class TwoBranches:
    """A repository in `directory`, whose branches `main` and `agent` start with `files`."""

    def __init__(self, directory, files):
        self.main_worktree = make_repository(directory / "main", files)
        self.agent_worktree = directory / "agent"
        self._operation_numbers = count(1)
        self.run_git("worktree", "add", "--quiet", "-b", "agent", self.agent_worktree)

    def run_git(self, *arguments):
        return run_git(self.main_worktree, *arguments)

    def build_message(self):
        """Return the message of a new accepted commit of workspace `w`."""
        number = next(self._operation_numbers)
        return (
            f"Edit {number}\n\nSettleq-Workspace: w\nSettleq-Operation: op-{number}\n"
            f"Settleq-Dispatch: dispatch-{number}"
        )

    def accept_commit(self, files):
        return commit_files(self.agent_worktree, files, self.build_message())

    def sync(self, squashed=None):
        """Merge `main` into `agent`, and return the `MergeResult` and any `PossibleSquash`."""
        ours, theirs = self.run_git("rev-parse", "agent", "main").split()
        with open_staging(self.main_worktree) as staging:
            merge = BranchMerge(staging, "w", ours, theirs)
            if squashed:
                merge.declare_squashed(squashed)
            result, possible_squash = merge.compute_result(), merge.find_possible_squash()
            if possible_squash and possible_squash.result.tree_id == result.tree_id:
                possible_squash = None
            staged_id = staging.create_virtual_commit(result.tree_id)
            with staging.install_commit(staged_id, [ours, theirs], "test"):
                pass
        if result.is_clean:
            message = self.build_message()
            if merge.squashed_commit_id:
                message += f"\nSettleq-Squashed: {merge.squashed_commit_id}"
            parents = "-p", ours, "-p", theirs
            commit_id = self.run_git("commit-tree", result.tree_id, *parents, "-m", message)
            run_git(self.agent_worktree, "reset", "--hard", commit_id)
        return result, possible_squash

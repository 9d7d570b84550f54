from contextlib import closing
from typing import NamedTuple

import pytest

from settleq.git.repository import Repository
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.owner.branch_publisher import BranchPublisher, get_branch_name
from settleq.owner.journal import Journal
from settleq.protocol.errors import ArgumentError
from settleq.protocol.values import Head
from tests.support.git import commit_files, make_repository, run_git

BRANCH = "settleq/w"


class BranchHarness:
    """A repository with three accepted heads, whose branch is published at `heads[1]`."""

    def __init__(self, path):
        self.path = make_repository(path, {})
        commits = [commit_files(path, {"a": str(index)}) for index in range(3)]
        self.heads = [
            Head(1, revision, "event", commit, commit) for revision, commit in enumerate(commits, 1)
        ]
        self.repository = Repository(path)
        self.state_directory = self.repository.get_state_directory("w")
        self.journal = Journal(self.state_directory / "journal", self.repository.permissions)
        assert self.pin_and_publish(1) is None

    def create_publisher(self):
        """Return a publisher with no in-memory state, as after a restart."""
        file_writer = TemporaryFileWriter(
            self.state_directory / "scratch", self.repository.permissions
        )
        return BranchPublisher(self.repository, "w", self.journal, file_writer)

    def pin_and_publish(self, head_index):
        self.create_publisher().pin_commit(self.heads[head_index].commit)
        return self.create_publisher().publish_head(self.heads[head_index])

    def run_git(self, *arguments):
        return run_git(self.path, *arguments)

    def list_branches(self):
        return self.run_git("for-each-ref", "refs/heads")

    def assert_publishes_latest_head(self):
        assert self.pin_and_publish(2) is None
        assert self.run_git("rev-parse", BRANCH) == self.heads[2].commit


@pytest.fixture
def harness(tmp_path):
    harness = BranchHarness(tmp_path / "repo")
    with closing(harness.journal):
        yield harness


class PublishErrorCase(NamedTuple):
    setup_commands: list[str]
    expected_text: str
    remedy_command: str


PUBLISH_ERROR_CASES = {
    "reset": PublishErrorCase(
        [f"branch -f {BRANCH} {BRANCH}~"], "moved externally", f"branch -m {BRANCH} saved"
    ),
    "external_commit": PublishErrorCase(
        [f"switch {BRANCH}", "commit --allow-empty -m external", "switch main"],
        "moved externally",
        f"branch -m {BRANCH} saved",
    ),
    "checked_out": PublishErrorCase([f"switch {BRANCH}"], "checked out", "switch --detach"),
    "linked_worktree": PublishErrorCase(
        [f"worktree add ../linked {BRANCH}"], "checked out", "-C ../linked switch --detach"
    ),
    "bisecting": PublishErrorCase(
        [f"switch {BRANCH}", "bisect start HEAD HEAD~2"], "checked out", "bisect reset main"
    ),
    "parent_ref": PublishErrorCase(
        [f"branch -m {BRANCH} settleq"], "branch settleq conflicts", "branch -D settleq"
    ),
    "child_ref": PublishErrorCase(
        [f"branch -m {BRANCH} {BRANCH}/x"], f"branch {BRANCH}/x conflicts", f"branch -D {BRANCH}/x"
    ),
}


@pytest.mark.parametrize("is_packed", [False, True], ids=["loose", "packed"])
@pytest.mark.parametrize("case", PUBLISH_ERROR_CASES.values(), ids=PUBLISH_ERROR_CASES)
def test_publish_changes_no_ref_until_remedy_is_applied(harness, case, is_packed):
    for command in case.setup_commands:
        harness.run_git(*command.split())
    if is_packed:
        harness.run_git("pack-refs", "--all")
    original_branches = harness.list_branches()
    assert case.expected_text in harness.pin_and_publish(2)
    assert harness.list_branches() == original_branches
    harness.run_git(*case.remedy_command.split())
    harness.assert_publishes_latest_head()


def test_publish_recreates_deleted_branch_when_its_path_is_empty_directory(harness):
    harness.run_git("branch", "-D", BRANCH)
    (harness.path / ".git/refs/heads" / BRANCH).mkdir(parents=True)
    harness.assert_publishes_latest_head()


def test_publish_preserves_external_lock_when_it_contains_published_commit(harness):
    lock_path = harness.path / f".git/refs/heads/{BRANCH}.lock"
    lock_path.write_text(f"{harness.heads[1].commit}\n")
    assert str(lock_path) in harness.pin_and_publish(2)
    assert harness.run_git("rev-parse", BRANCH) == harness.heads[1].commit
    lock_path.unlink()
    harness.assert_publishes_latest_head()


def test_publish_reports_and_preserves_broken_ref(harness):
    ref_path = harness.path / ".git/refs/heads" / BRANCH
    ref_path.write_text("malformed")
    assert str(ref_path) in harness.pin_and_publish(2)
    assert harness.create_publisher().find_published_head() is None
    assert ref_path.read_text() == "malformed"


def test_publish_only_fast_forwards_when_journal_has_no_published_head(harness):
    harness.journal.record_published_head(None)
    assert "moved externally" in harness.create_publisher().publish_head(harness.heads[0])
    assert harness.create_publisher().publish_head(harness.heads[2]) is None
    assert harness.run_git("rev-parse", BRANCH) == harness.heads[2].commit


def test_publish_succeeds_when_power_failure_lost_last_journal_write(harness):
    harness.journal.record_published_head(harness.heads[0])
    harness.assert_publishes_latest_head()


def test_publish_ignores_head_of_bare_repository(harness):
    harness.run_git("config", "core.bare", "true")
    harness.run_git("symbolic-ref", "HEAD", f"refs/heads/{BRANCH}")
    harness.assert_publishes_latest_head()


@pytest.mark.parametrize("workspace_id", ["a..b", "a.lock", "a.", "../a", ""])
def test_get_branch_name_rejects_invalid_git_ref_name(workspace_id):
    with pytest.raises(ArgumentError) as error_info:
        get_branch_name(workspace_id)
    assert error_info.value.parameter == "workspace"

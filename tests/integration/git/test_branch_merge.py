"""Merges of `main` into a workspace's branch, `agent`, after squashes, rebases and cherry-picks.

A scenario is a sequence of steps, separated by semicolons:

- `agent CHANGES` and `main CHANGES` commit on that branch. `f=ab` writes `f`, and `f=` deletes it.
  Each character of the content stands for one line.
- `merge`, `pick` and `squash` bring `agent` into `main`. `revert` reverts the tip of `main`.
- `squash CHANGES` alters the squash before its commit. `copy` is a squash without the trailers.
- `quote CHANGES` commits on `main` with a squash's message, and none of its content.
- `mark` selects the current tip of `agent` for the next `pick`, `squash` or `copy`.
- `sync` merges `main` into `agent` with the code under test. Every scenario ends with one.

An expected result that ends with `?` also has a possible squash, whose result would differ.
"""

import pytest

from tests.support.git import commit_files, list_files, run_git
from tests.support.merges import TwoBranches, expand_content, summarize_content


class MergeScenario(TwoBranches):
    def __init__(self, directory):
        super().__init__(directory, {"f": expand_content("oo")})
        self.marked_commits = []

    def run_steps(self, steps):
        for step in steps.split(";"):
            self._run_step(step)
        return self

    def summarize_sync(self, squashed=None):
        result, possible_squash = self.sync(squashed)
        if result.is_clean:
            words = [
                f"{path}={summarize_content((self.agent_worktree / path).read_text())}"
                for path in list_files(self.main_worktree, "agent")
            ]
        else:
            words = ["conflict", *result.conflicted_paths]
        return " ".join([*words, "?"] if possible_squash else words)

    def _run_step(self, step):
        match step.split():
            case ["agent", *changes]:
                self._commit_changes(self.agent_worktree, changes, self.build_message())
            case ["main", *changes]:
                self._commit_changes(self.main_worktree, changes, "Change files")
            case ["merge"]:
                self.run_git("merge", "--no-ff", "--no-edit", "agent")
            case ["pick"]:
                self.run_git("cherry-pick", self._pop_source())
            case [("squash" | "copy") as kind, *changes]:
                self.run_git("merge", "--squash", "-Xtheirs", self._pop_source())
                message = (self.main_worktree / ".git/SQUASH_MSG").read_text()
                self._commit_changes(
                    self.main_worktree, changes, message if kind == "squash" else "Squash"
                )
            case ["quote", *changes]:
                self._commit_changes(self.main_worktree, changes, self.run_git("log", "..agent"))
            case ["revert"]:
                self.run_git("revert", "--no-edit", "HEAD")
            case ["mark"]:
                self.marked_commits.append(self.run_git("rev-parse", "agent"))
            case ["sync"]:
                assert self.sync()[0].is_clean
            case _:
                raise ValueError(f"unknown step {step!r}")

    def _pop_source(self):
        return self.marked_commits.pop(0) if self.marked_commits else "agent"

    def _commit_changes(self, worktree, changes, message):
        files = {}
        for path, summary in (change.split("=") for change in changes):
            if summary:
                files[path] = expand_content(summary)
            else:
                run_git(worktree, "rm", "--quiet", "--force", path)
        commit_files(worktree, files, message)


MERGE_SCENARIOS = {
    "agent f=ao; main f=om": "f=am",
    "agent f=ao g=a; main f=mo g=m": "conflict f g",
    "agent f=ao; merge; agent f=bo; main f=am": "f=bm",
    # The agent branch changes again after a squash.
    "agent f=ao; squash; agent f=bo": "f=bo",
    "agent f=ao; squash; agent f=oo": "f=oo",
    "agent g=a; squash; agent g=": "f=oo",
    "agent f=; squash; agent f=oo": "f=oo",
    "agent f=ao; squash; agent f= g=ao": "g=ao",
    "agent f= g=oo; squash; agent g= f=oo": "f=oo",
    "agent d/x=a; squash; sync; agent d/x= d=a f=ao; squash; agent f=oo": "d=a f=oo",
    "agent f= f/x=a; squash; agent f/x=b": "f/x=b",
    "agent f=ao; squash; agent f=bo; squash; agent f=ao": "f=ao",
    "agent f=ao; agent g=a; pick; squash; agent f=oo g=b": "f=oo g=b",
    # Main changes the same file.
    "main f=om; agent f=ao; squash; agent f=oo": "f=om",
    "agent f=ao; squash; main f=am; agent f=bo": "f=bm",
    "agent f=ao; squash; main f=mo; agent f=bo": "conflict f",
    "agent f=ao; squash; main f= g=ao; agent f=bo": "g=bo",
    "main f= g=oo; agent f=ao; squash; agent f=oo": "g=oo",
    "main f=om; agent f=ao; squash; agent f=bo; squash; agent f=co": "f=cm",
    # A sync comes between the marked commit and its squash.
    "agent f=ao; mark; agent f=bo; main g=m; sync; squash; agent f=co": "f=co g=m",
    "agent f=ao; mark; agent f=oo; main g=m; sync; squash": "f=oo g=m",
    "agent g=a; mark; agent g=; main f=om; sync; main f=on; sync; squash": "f=on",
    "agent f=ao; mark; agent f=bo; main f=om; sync; squash": "f=bm",
    "agent f=ao; mark; main f=om; sync; agent f=om; main f=on; squash": "f=on",
    # Main reverts to earlier content.
    "agent f=ao g=a; squash; revert": "f=oo",
    "agent f=ao; squash; agent f=ab; revert": "f=ob",
    "agent f=ao; squash; sync; revert; agent g=a": "f=oo g=a",
    "agent f=ao; agent f=bo; squash; main f=ao": "f=ao",
    "agent f=ao; agent f=bo; squash; sync; agent g=a; main f=ao": "f=ao g=a",
    "agent f=ao; squash; agent f=bo; squash; main f=ao": "f=ao",
    "agent f=ao; squash; revert; sync; main f=ao": "f=ao",
    "agent f=ao; agent f=oo; main f=mo; sync; main f=oo": "f=oo",
    "agent f=ao; agent f=oo; agent g=a; squash; main f=ao": "f=ao g=a",
    "agent g=a; main f=mo; sync; main f=no; sync; main f=mo": "f=mo g=a",
    "agent g=a; main f=ao; main f=oo; sync; agent f=ao; main g=a": "f=ao g=a",
    # Each squash is one sync behind.
    "agent f=ao; mark; agent f=bo; mark; agent f=co; squash; sync; squash": "f=co",
    # A cherry-pick takes one commit, and not its predecessors.
    "agent f=ao; agent g=a; pick": "f=ao g=a",
    "agent f=ao; agent g=a; pick; agent g=": "f=ao",
    "agent f=ao; agent f=ab; pick; agent f=ac": "f=ac",
    "agent f=ao; agent g=a; pick; revert": "f=ao",
    "agent f=ao; mark; agent g=a; pick; agent f=oo g=b": "f=oo g=b",
    "agent f=ao; agent g=a; pick; sync; agent h=a; pick; agent g=b h=": "f=ao g=b",
    # The squash is altered.
    "agent f=ao g=a; squash g=; agent f=bo": "f=bo g=a",
    "agent f=ab; squash f=ao; agent g=a": "f=ab g=a",
    "agent f=ao g=a h=a; squash f=mo g=; agent h=": "f=mo g=a",
    "agent f=ao g=a; squash g=; agent g=b; squash; agent f=oo": "f=oo g=b",
    "agent f=ao; squash h=m; agent f=oo": "f=oo h=m",
    # A message has trailers, but its commit does not have their changes.
    "agent f=ao; quote h=m": "f=ao h=m",
    "agent f=ao g=a; main f=mo; quote g=a": "conflict f",
    "agent f=ao; quote h=m; squash; agent f=oo": "f=oo h=m",
    # There is no evidence, so the result is Git's.
    "agent f=ao; agent f=oo; main f=ao": "f=ao ?",
    "agent f=ao; agent g=a; pick; agent f=oo g=b; main f=ao": "f=ao g=b ?",
    "agent f=ao; copy; agent g=a": "f=ao g=a",
    "agent f=ao; copy; agent f=bo": "conflict f ?",
    "agent g=a; copy h=m; agent g=": "f=oo g=a h=m ?",
    "agent f=ao; copy; revert": "f=ao ?",
    "main f=om; agent f=ao; copy; agent f=oo": "f=am ?",
    "main f= g=oo; agent f=ao; copy; agent f=oo": "g=ao ?",
    "agent f=ao; copy; agent g=a; copy; agent g=": "f=ao g=a ?",
    "agent g=a; agent h=a; agent g=; copy; agent h=": "f=oo h=a ?",
    "agent f=ao; copy; agent g=a; sync; agent h=a; copy; agent g=": "f=ao g=a h=a ?",
    "agent f=ao; squash; agent g=a; copy; agent f=oo g=": "f=oo g=a ?",
}


@pytest.mark.parametrize("steps", MERGE_SCENARIOS)
def test_branch_merge_preserves_edits_of_both_branches(tmp_path, steps):
    assert MergeScenario(tmp_path).run_steps(steps).summarize_sync() == MERGE_SCENARIOS[steps]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("agent f=ao g=a; copy; mark; agent f=bo g=", "f=bo"),
        ("agent f=ao; copy; agent g=a; mark; agent f=oo", "f=oo g=a"),
    ],
)
def test_branch_merge_accepts_declared_squash_of_files_that_main_changed(tmp_path, steps, expected):
    scenario = MergeScenario(tmp_path).run_steps(steps)
    assert scenario.summarize_sync(*scenario.marked_commits) == expected


@pytest.mark.parametrize(
    ("message", "is_evidence"),
    [
        ("Title (#1)\r\n\r\n* Edit 1\r\n\r\nW: w\r\nO: op-1\r\nD: dispatch-1\r\n", True),
        ("Title\n\n> * O: op-1\n> * W: w", True),
        ("Title\n\nW: other\nO: op-1\nD: dispatch-1", False),
        ("Title\n\nW: w\nO: op-1\nD: another-ledger", False),
        ("Title\n\nW: w\nO: op-2", False),
        ("Title\n\nW: w", False),
    ],
)
def test_branch_merge_accepts_only_trailers_of_accepted_commits(tmp_path, message, is_evidence):
    for key in ("Workspace", "Operation", "Dispatch"):
        message = message.replace(f"{key[0]}: ", f"Settleq-{key}: ")
    scenario = MergeScenario(tmp_path).run_steps("agent f=ao")
    commit_files(scenario.main_worktree, {"f": expand_content("ao")}, message)
    assert scenario.run_steps("agent f=oo").summarize_sync() == (
        "f=oo" if is_evidence else "f=ao ?"
    )


def test_branch_merge_follows_squash_when_main_changed_file_mode(tmp_path):
    scenario = MergeScenario(tmp_path)
    (scenario.main_worktree / "f").chmod(0o755)
    commit_files(scenario.main_worktree, {})
    scenario.accept_commit({"f": b"\0\xff"})
    assert scenario.run_steps("squash; agent f=oo").summarize_sync() == "f=oo"
    assert list_files(scenario.main_worktree, "agent")["f"][0] == "100755"

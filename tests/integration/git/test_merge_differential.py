"""Seeded random histories, in which every sync must agree with `git merge`.

The oracle merges a shadow history. It has the same trees, but each squash or rebase that has
trailers is a real merge there. Without trailers, the shadow is the history itself.
"""

import os
import random
import re
import shutil

import pytest

from tests.support.git import commit_files, run_git
from tests.support.merges import TwoBranches, run_git_merge

SEED_COUNT = 150 if os.environ.get("CAMPAIGN") == "long" else 5
STEP_COUNT = 24
PATHS = [f"{directory}{name}" for directory in ("", "a/", "b/c/") for name in ("x", "y.log", "é z")]
ATTRIBUTES = ["*.log merge=union", "x -merge", "* merge=text", "y* binary", "* text=auto", ""]
STEP_WEIGHTS = frozendict(agent=8, main=4, rewind=1, squash=3, rebase=2, revert=1, mark=1, sync=4)


class RandomHistory(TwoBranches):
    def __init__(self, directory, seed, has_trailers):
        self._random = random.Random(seed)
        self._has_trailers = has_trailers
        files = {path: self._generate_text(path) for path in self._random.sample(PATHS, 7)}
        files[".gitattributes"] = "\n".join(self._random.sample(ATTRIBUTES, 2))
        super().__init__(directory, files)
        self._oracle_worktree = directory / "oracle"
        self.run_git("worktree", "add", "--quiet", "--detach", self._oracle_worktree)
        self._main = self._agent = self._taken = self.run_git("rev-parse", "main")
        self._shadows = {self._main: self._main}
        self._revisions = [self._agent]
        self._marked = None

    def run_random_step(self):
        (step,) = self._random.choices(list(STEP_WEIGHTS), list(STEP_WEIGHTS.values()))
        getattr(self, f"run_{step}")()

    def run_agent(self):
        self._change_files(self.agent_worktree)
        self._record_agent(self.accept_commit({}))

    def run_main(self):
        self._change_files(self.main_worktree)
        self._record_main(commit_files(self.main_worktree, {}))

    def run_rewind(self):
        revision = self._random.choice(self._revisions[-4:])
        run_git(self.agent_worktree, "read-tree", "--reset", "-u", revision)
        self._record_agent(self.accept_commit({}))

    def run_revert(self):
        if self._shadows[self._main] != self._main:
            self.run_git("read-tree", "--reset", "-u", "main~")
            self._record_main(commit_files(self.main_worktree, {}, "Revert"))

    def run_mark(self):
        self._marked = self._agent

    def run_squash(self):
        source, self._marked = self._marked or self._agent, None
        tree_id = self._merge_shadows(self._main, source)
        if source == self._taken or isinstance(tree_id, set):
            return
        hosting_format = "--format=* %B", "--reverse"
        message = self.run_git("log", *self._random.choice([(), hosting_format]), f"..{source}")
        self._take_commit(source, tree_id, message)

    def run_rebase(self):
        """Copy each new commit but the syncs, up to the first conflict."""
        self._marked = None
        for source in self.run_git(
            "rev-list", "--reverse", f"{self._taken}..agent", "^main"
        ).split():
            tree_id = self._merge_shadows(self._main, source)
            if isinstance(tree_id, set):
                return
            if len(self.run_git("show", "-s", "--format=%P", source).split()) == 1:
                self._take_commit(
                    source, tree_id, self.run_git("show", "-s", "--format=%B", source)
                )

    def run_sync(self):
        if len(self.run_git("merge-base", "--independent", "agent", "main").split()) == 1:
            return
        expected = self._merge_shadows(self._agent, self._main)
        result, _ = self.sync()
        if isinstance(expected, str):
            assert (result.is_clean, result.tree_id) == (True, expected)
            self._record_agent(self.run_git("rev-parse", "agent"), self._main)
        else:
            assert not result.is_clean
            assert not expected or strip_labels(result.conflicted_paths) == strip_labels(expected)
            self._resolve_conflict()

    def _resolve_conflict(self):
        parents = "-p", "agent", "-p", "main"
        commit_id = self.run_git("commit-tree", "main^{tree}", *parents, "-m", self.build_message())
        run_git(self.agent_worktree, "reset", "--hard", commit_id)
        self._record_agent(commit_id, self._main)

    def _take_commit(self, source, tree_id, message):
        self.run_git("read-tree", "--reset", "-u", tree_id)
        commit_id = commit_files(self.main_worktree, {}, message if self._has_trailers else "Copy")
        self._record_main(commit_id, *([source] if self._has_trailers else []))
        self._taken = source

    def _merge_shadows(self, ours, theirs):
        return run_git_merge(self._oracle_worktree, self._shadows[ours], self._shadows[theirs])

    def _record_agent(self, commit_id, *merged_ids):
        self._create_shadow(commit_id, self._agent, *merged_ids)
        self._agent = commit_id
        self._revisions.append(commit_id)

    def _record_main(self, commit_id, *merged_ids):
        self._create_shadow(commit_id, self._main, *merged_ids)
        self._main = commit_id

    def _create_shadow(self, commit_id, *parent_ids):
        parents = [part for parent_id in parent_ids for part in ("-p", self._shadows[parent_id])]
        tree = f"{commit_id}^{{tree}}"
        self._shadows[commit_id] = self.run_git("commit-tree", tree, *parents, "-m", commit_id)

    def _generate_text(self, path):
        return "".join(f"{path} line {index}\n" for index in range(20))

    def _change_files(self, worktree):
        choose = self._random.choice
        for _ in range(choose([1, 1, 2])):
            file, other = worktree / choose(PATHS), worktree / choose(PATHS)
            if file.is_dir():
                shutil.rmtree(file)
            elif file.is_symlink() or not file.exists():
                file.unlink(missing_ok=True)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(self._generate_text(file.name))
            else:
                self._change_file(worktree, file, other)

    def _change_file(self, worktree, file, other):
        choose = self._random.choice
        match choose([*["edit"] * 9, "delete", "move", "directory", "mode", "kind", "attributes"]):
            case "edit":
                lines = file.read_text().splitlines(keepends=True)
                lines[choose(range(len(lines)))] = f"value {choose('ab')}\n"
                file.write_text("".join(lines))
            case "delete":
                file.unlink()
            case "move" if other.parent.is_dir() and not other.is_dir():
                file.rename(other)
            case "directory" if file.parent != worktree and not (worktree / "moved").exists():
                file.parent.rename(worktree / "moved")
            case "mode":
                file.chmod(file.stat().st_mode ^ 0o111)
            case "kind":
                file.unlink()
                choose([file.symlink_to, file.write_text])("target")
                if not file.is_symlink():
                    file.write_bytes(b"\0binary\n")
            case "attributes":
                (file.parent / ".gitattributes").write_text(choose(ATTRIBUTES))


def strip_labels(paths):
    """Git names a file that makes way for another entry after its side, as in `path~HEAD`."""
    return {re.sub("~.*", "", path) for path in paths}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_sync_agrees_with_git_merge_on_random_history(tmp_path, seed):
    history = RandomHistory(tmp_path, seed, has_trailers=seed % 3 != 0)
    for _ in range(STEP_COUNT):
        history.run_random_step()
    history.run_sync()

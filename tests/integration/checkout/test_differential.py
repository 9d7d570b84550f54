"""Seeded comparisons with `git add --all` and `git merge`. `CHECKOUT_SEEDS` runs more seeds."""

import os
import shutil
import subprocess
from random import Random

import pytest

from settleq import NoEffectError
from tests.support.checkout import change_randomly, get_status, stage_tree, write_files
from tests.support.git import commit_files, run_git

SEEDS = range(int(os.environ.get("CHECKOUT_SEEDS", "2")))
IGNORE_RULES = [
    *("*", "!*/", "!*.py", "build/", "/a", "**/lib/*", "!lib/a", "*.[[:lower:]]in", ".env"),
    *("src/**/c.txt", "é?x", "!.git*", "!build", "\\#a", "*.txt ", "a/"),
]
ATTRIBUTE_RULES = [
    *("* text=auto", "*.bat text eol=crlf", "*.txt text", "*.py ident", "src/** -text"),
    *("*.bin binary", '"é x" eol=lf', "a !text"),
]


def copy_to_reference(root, reference):
    """Copy the checkout `root` without its rules, as the repository in which Git alone works."""
    shutil.rmtree(reference, ignore_errors=True)
    shutil.copytree(root, reference, symlinks=True)
    for path in ("settleq-checkout", "info"):
        shutil.rmtree(reference / ".git" / path)


def list_unmerged(root):
    """Return the stage and the path of each unmerged entry, without the label of a moved file."""
    records = run_git(root, "ls-files", "-z", "--unmerged").split("\0")[:-1]
    return sorted(record[48:].partition("~")[0] for record in records)


@pytest.mark.parametrize("seed", SEEDS)
def test_submit_agrees_with_git_add(harness, root, tmp_path, seed):
    random, reference = Random(seed), tmp_path / "reference"

    def choose_rules(rules):
        return "\n".join(random.sample(rules, random.randrange(4)))

    for _ in range(4):
        change_randomly(root, random, 20)
        directory = random.choice(
            [root, *sorted(p for p in root.glob("[!.]*/") if not p.is_symlink())]
        )
        write_files(directory, {".gitignore": choose_rules(IGNORE_RULES)})
        write_files(directory, {".gitattributes": choose_rules(ATTRIBUTE_RULES)})
        info_files = {
            ".git/info/exclude": choose_rules(IGNORE_RULES),
            ".git/info/attributes": choose_rules(ATTRIBUTE_RULES),
            ".git/ignore": choose_rules(IGNORE_RULES),
            ".git/attributes": choose_rules(ATTRIBUTE_RULES),
        }
        # Whether Git reads a file again depends on timestamps, unless all of them have changed.
        for path in root.rglob("*"):
            if ".git" not in path.parts:
                os.utime(path, (0, random.randrange(10**9)), follow_symlinks=False)
        copy_to_reference(root, reference)
        for repository in (harness.repository, reference):
            write_files(repository, info_files)
            run_git(repository, "config", "core.excludesFile", ".git/ignore")
            run_git(repository, "config", "core.attributesFile", ".git/attributes")

        harness.submit(root)

        assert harness.get_head().tree == stage_tree(reference)
        assert run_git(root, "diff", "--cached", "--name-only") == ""


@pytest.mark.parametrize("seed", SEEDS)
def test_submit_and_checkout_agree_with_git_merge(harness, root, tmp_path, seed):
    random, reference = Random(seed), tmp_path / "reference"
    write_files(root, {".gitattributes": "*.txt merge=union\n*.bat -merge\n"})
    change_randomly(root, random, 30)
    harness.submit(root)
    other = harness.create_checkout("other")

    for _ in range(3):
        harness.update(other)
        change_randomly(other, random, 6)
        change_randomly(root, random, 6)
        harness.submit(other)
        copy_to_reference(root, reference)
        commit_files(reference, {})
        run_git(reference, "fetch", "-q", other, "HEAD:refs/settleq/head", "--force")
        merge = subprocess.run(
            ["git", "-C", reference, "merge", "settleq/head"], capture_output=True
        )

        if merge.returncode:
            with pytest.raises(NoEffectError, match="merge_conflict"):
                harness.submit(root)
            assert harness.update(root).conflicts
            assert list_unmerged(root) == list_unmerged(reference)
            run_git(root, "reset", "-q", "--hard")
            run_git(root, "clean", "-fdq")
            continue
        if random.random() < 0.5:
            assert harness.update(root).skipped == {}
        harness.submit(root)
        assert harness.update(root).skipped == {}
        assert harness.get_head().tree == stage_tree(reference) == stage_tree(root)
        assert get_status(root) == []

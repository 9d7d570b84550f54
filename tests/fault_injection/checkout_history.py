"""Submit consecutive commits of a generated history from a checkout, and compare Git's tree ids.

Run `python -m tests.fault_injection.checkout_history [--commits N] [--seed N]`.
"""

import argparse
import os
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

from tests.support.checkout import CheckoutHarness, change_randomly, get_status, write_files
from tests.support.deployment import Deployment
from tests.support.git import (
    GIT_ENVIRONMENT,
    assert_fsck_passes,
    commit_files,
    make_repository,
    run_git,
)
from tests.support.ledger import LedgerHarness
from tests.support.servers import RedisServer

_UPDATE_INTERVAL = 7
"""After how many commits a second checkout is updated and compared."""


def submit_history(harness, commit_count, seed):
    """Make each change in a plain repository and in a checkout, and assert that the trees agree."""
    files = {".gitattributes": "*.bat text eol=crlf\n*.py ident\n", ".gitignore": ".env\n"}
    harness.serve_repository(files)
    reference = make_repository(harness.directory / "reference", files)
    root, follower = harness.create_checkout(), harness.create_checkout("follower")
    for index in range(commit_count):
        for directory in (reference, root):
            random = Random(f"{seed} {index}")
            change_randomly(directory, random, random.randint(1, 12))
            _change_submodule(directory, random, index)
        commit_files(reference, {})
        if index % 3 == 0:
            commit_files(root, {})
        harness.submit(root)
        expected_tree = run_git(reference, "rev-parse", "HEAD^{tree}")
        assert (harness.get_head().tree, get_status(root)) == (expected_tree, []), index
        if index % _UPDATE_INTERVAL == 0:
            assert harness.update(follower).skipped == {}, index
            assert (run_git(follower, "write-tree"), get_status(follower)) == (expected_tree, []), (
                index
            )
    for repository in (harness.repository, root, follower):
        assert_fsck_passes(repository)


def _change_submodule(directory, random, index):
    """Add, move or delete a submodule pointer, at some values of `index`."""
    if index % 4 == 0:
        # `change_randomly` leaves a name that starts with .git alone.
        path = ".git-module"
        (directory / path).mkdir(exist_ok=True)
        module = f'[submodule "m"]\n\tpath = {path}\n\turl = https://example.invalid/m.git\n'
        write_files(directory, {".gitmodules": module})
        entry = f"160000,{random.randbytes(20).hex()},{path}"
        run_git(directory, "update-index", "--add", "--cacheinfo", entry)
    elif index % 8 == 6:
        (directory / ".git-module").rmdir()
        (directory / ".gitmodules").unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.update(GIT_ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer() as redis,
        closing(LedgerHarness(f"sqlite:///{directory}/ledger.db")) as ledger,
        closing(Deployment(redis, ledger, Path(directory))) as deployment,
        deployment.create_client() as client,
    ):
        deployment.start_worker()
        harness = CheckoutHarness(deployment, client, Path(directory))
        submit_history(harness, arguments.commits, arguments.seed)
        print(f"{arguments.commits} trees agree, in {harness.get_head().revision} revisions.")


if __name__ == "__main__":
    main()

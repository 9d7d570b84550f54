"""`settleq sync` of long histories."""

from statistics import median

from settleq import Workspace
from tests.benchmarks import harness
from tests.benchmarks.repositories import LAST_LINE, format_file_path, start_owner
from tests.support.git import run_git

EDIT_COUNT, COMMIT_COUNT = 300, 100


def commit_to_main(path, file_path):
    """Add `COMMIT_COUNT` commits to `main`, which each insert a first line in `file_path`."""
    text, stream = run_git(path, "show", f"main:{file_path}") + "\n", []
    for index in range(COMMIT_COUNT):
        text = f"main_{index} = 0\n{text}"
        parent = "" if index else "from main^0\n"
        stream.append(
            f"commit refs/heads/main\ncommitter t <t@example.invalid> 0 +0000\ndata 0\n{parent}"
            f"M 100644 inline {file_path}\ndata {len(text)}\n{text}\n"
        )
    run_git(path, "fast-import", "--quiet", input="".join(stream).encode())


def measure_sync(postgres, rounds):
    """300 edits against 100 commits, all of one file."""
    durations, file_path = [], format_file_path(0)
    for _ in range(rounds):
        with harness.start_deployment(postgres) as deployment, deployment.create_client() as client:
            deployment.start_worker()
            path = start_owner(deployment, 1000)
            workspace = Workspace("app", client)
            for index in range(EDIT_COUNT):
                workspace.edit(file_path, LAST_LINE, f"agent_{index} = 0\n{LAST_LINE}")
            commit_to_main(path, file_path)
            durations.append(harness.time_cli(deployment, "sync", "app", "main")[0])
    print(f"settleq sync: {median(durations):.2f} s")

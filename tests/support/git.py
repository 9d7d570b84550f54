"""Creating and inspecting repositories with the real `git`, independently of the product."""

import os
import subprocess

GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


def run_git(repository, *arguments, input=None):
    """Run `git` in `repository`, assert success, and return its output less the final newline."""
    process = _run_git_process(repository, arguments, input)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode(errors="surrogateescape").removesuffix("\n")


def make_repository(repository, files):
    """Create the directory `repository` with one commit of `files` on `main`, and return it."""
    repository.mkdir(parents=True)
    run_git(repository, "init", "--quiet", "--initial-branch=main")
    commit_files(repository, files, "Start")
    return repository


def commit_files(repository, files, message="Change files"):
    """Write `files`, as `{path: content}`, commit the whole working tree, and return the id."""
    for path, content in files.items():
        file = repository / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    run_git(repository, "add", "--all")
    run_git(repository, "commit", "--quiet", "--allow-empty", "--message", message)
    return run_git(repository, "rev-parse", "HEAD")


def commit_entries(repository, entries):
    """Commit `entries`, as `{path: (mode, content)}`, through the index only.

    Bypassing the working tree allows any path and any mode.
    """
    for path, (mode, content) in entries.items():
        blob_id = run_git(repository, "hash-object", "-w", "--stdin", input=content)
        run_git(repository, "update-index", "--add", "--cacheinfo", f"{mode},{blob_id},{path}")
    run_git(repository, "commit", "--quiet", "--message", "Add entries")


def list_files(repository, revision):
    """Return `{path: (mode, object id)}` for every entry of `revision` that is not a directory."""
    records = run_git(repository, "ls-tree", "-rz", revision).split("\0")[:-1]
    fields = (record.split("\t", 1) for record in records)
    return {path: (metadata[:6], metadata[-40:]) for metadata, path in fields}


def get_loose_object_path(repository, revision):
    """Return the path of the loose object that `revision` resolves to."""
    object_id = run_git(repository, "rev-parse", revision)
    return repository / ".git" / "objects" / object_id[:2] / object_id[2:]


def assert_fsck_passes(repository):
    """Assert that `git fsck` prints nothing, because it exits with 0 after some warnings."""
    process = _run_git_process(repository, ("fsck", "--strict", "--no-dangling"))
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")


def _run_git_process(repository, arguments, input=None):
    return subprocess.run(
        ["git", "-C", repository, *arguments],
        env=os.environ | GIT_ENVIRONMENT,
        input=input,
        capture_output=True,
    )

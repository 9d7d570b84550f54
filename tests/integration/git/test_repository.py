"""Repository formats and permissions, with `git` as the oracle."""

import os
import re
import subprocess

import pytest

from settleq.git.repository import Repository
from settleq.protocol.errors import ArgumentError
from tests.support.deployment import run_cli
from tests.support.git import GIT_ENVIRONMENT, commit_files, make_repository, run_git


def run_remedy(repository, command_start, **environment):
    """Run the command that the error for `repository` suggests, in its parent directory."""
    with pytest.raises(ArgumentError) as error_info:
        Repository(repository)
    command = re.search(f"`({command_start}[^`]*)`", str(error_info.value))[1]
    subprocess.run(
        command, shell=True, check=True, cwd=repository.parent, env=os.environ | environment
    )


def test_repository_suggests_working_conversion_when_it_uses_sha256(tmp_path):
    run_git(tmp_path, "init", "--object-format=sha256", "a repo")
    commit_files(tmp_path / "a repo", {"a": "a"})
    run_remedy(tmp_path / "a repo", "git init", **GIT_ENVIRONMENT)
    assert "a" in Repository(tmp_path / "COPY").get_head_commit().tree


@pytest.mark.parametrize(("command_start", "name"), [("git -C", "repo"), ("git clone", "COPY")])
def test_repository_suggests_working_conversion_when_it_uses_reftable(
    tmp_path, command_start, name
):
    if "migrate" not in subprocess.getoutput("git refs -h"):
        pytest.skip("Converting a reftable needs Git 2.46.")
    run_git(tmp_path, "init", "--ref-format=reftable", "repo")
    commit_id = commit_files(tmp_path / "repo", {"a": "a"})
    run_remedy(tmp_path / "repo", command_start, **GIT_ENVIRONMENT)
    assert str(Repository(tmp_path / name).get_head_commit().id) == commit_id


@pytest.mark.parametrize(
    ("key", "expected_message"), [("refStorage", "refs migrate"), ("future", "extensions.future")]
)
def test_repository_names_unsupported_extension(tmp_path, key, expected_message):
    repository = make_repository(tmp_path / "repo", {})
    with (repository / ".git/config").open("a") as config_file:
        config_file.write(f"[core]\nrepositoryFormatVersion = 1\n[extensions]\n{key} = reftable\n")
    with pytest.raises(ArgumentError, match=expected_message):
        Repository(repository)


def test_repository_suggests_clone_when_format_version_is_unsupported(tmp_path):
    repository = make_repository(tmp_path / "repo", {})
    run_git(repository, "config", "core.repositoryFormatVersion", "2")
    with pytest.raises(ArgumentError, match=r"repository version 2.*`git clone"):
        Repository(repository)


@pytest.mark.parametrize("init_options", [[], ["--bare"]])
def test_repository_suggests_working_exception_when_another_user_owns_it(
    tmp_path, monkeypatch, init_options
):
    run_git(tmp_path, "init", *init_options, "a repo")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    run_remedy(tmp_path / "a repo", "git config")
    Repository(tmp_path / "a repo").load_id()


@pytest.mark.parametrize("setting", ["umask", "true", "group", "all", "2", "0640", "0600", "666"])
@pytest.mark.parametrize("umask", [0o022, 0o077], ids=oct)
def test_permissions_match_git(tmp_path, request, setting, umask):
    path = make_repository(tmp_path / "repo", {})
    run_git(path, "config", "core.sharedRepository", setting)
    old_umask = os.umask(umask)
    request.addfinalizer(lambda: os.umask(old_umask))
    run_git(path, "branch", "new/branch")
    repository = Repository(path)
    repository.load_id()
    ref_file = path / ".git/refs/heads/new/branch"
    assert repository.id_file.stat().st_mode == ref_file.stat().st_mode
    assert (
        repository.id_file.parent.stat().st_mode & 0o777 == ref_file.parent.stat().st_mode & 0o777
    )


def test_owner_and_doctor_report_git_that_is_too_old(tmp_path):
    repository = make_repository(tmp_path / "repo", {})
    (tmp_path / "git").write_text("#!/bin/sh\necho git version 2.38.1\n")
    (tmp_path / "git").chmod(0o755)
    expected_message = "`git` is version 2.38.1. Install Git 2.39 or later."
    owner = run_cli("owner", repository, env={"PATH": str(tmp_path)})
    assert (owner.returncode, expected_message in owner.stderr) == (2, True)
    assert expected_message in run_cli("doctor", "--json", env={"PATH": str(tmp_path)}).stdout

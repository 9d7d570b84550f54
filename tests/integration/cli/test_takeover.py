import json
import re

import pytest

from tests.support.git import assert_fsck_passes, commit_files, make_repository


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_pause_and_move_commands_take_over_a_workspace(
    run_in_process, running_deployment, tmp_path
):
    repository = make_repository(tmp_path / "app", {"f": "old"})
    running_deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving")
    run_in_process("edit app f old new")

    token = run_in_process("pause app").out.strip()
    assert "--token" in run_in_process("rewind app 1", 1).err
    rewind = run_in_process(f"rewind app 1 --token {token}")
    assert rewind.out.startswith("Now at revision 3, epoch 1: ")
    assert "No pause with that token" in run_in_process("unpause app wrong", 1).err
    unpause_by_id = re.search("`settleq (unpause .*)`", run_in_process("status app").out)[1]
    assert run_in_process(unpause_by_id).out == "The pause has ended.\n"
    run_in_process("pause app")
    assert run_in_process(unpause_by_id).out == "That pause had already ended.\n"
    assert run_in_process("unpause app --force").out == "The pause has ended.\n"
    assert run_in_process(f"unpause app {token}").out == "That pause had already ended.\n"
    assert run_in_process("unpause app --force").out == "Workspace app is not paused.\n"

    other_repository = make_repository(tmp_path / "other", {})
    assert "--repo" in run_in_process(f"undo app --repo {other_repository}", 2).err
    assert json.loads(run_in_process("undo app --json").out)["head"]["revision"] == 4
    assert run_in_process("sync app main --operation s").out.startswith("Already at revision 4")
    commit_files(repository, {"f": "theirs"})
    assert run_in_process("sync app main --operation s").out.startswith("Already at revision 4")
    assert run_in_process("sync app main", 1).out == "f\n"
    assert "--force" in run_in_process("rebase app main", 1).err
    rebase = run_in_process("rebase app main --force")
    assert rebase.out.startswith("Now at revision 5, epoch 2: ")
    assert_fsck_passes(repository)


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_sync_and_rewind_name_options_that_resolve_their_errors(
    run_in_process, running_deployment, tmp_path
):
    repository = make_repository(tmp_path / "app", {"f": "old"})
    running_deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving")
    run_in_process("edit app f old new")
    run_in_process("rewind app 1")
    commit_files(repository, {"f": "new"})
    ambiguity = run_in_process("sync app main", 1)
    assert ambiguity.out == "f\n"
    assert re.search("--squashed 2.*--not-squashed", ambiguity.err)
    report = json.loads(run_in_process("sync app main --json", 1).out)
    assert report == {"moved": False, "conflicts": ["f"], "ambiguous_squash": 2}
    run_in_process("sync app main --not-squashed")
    assert re.search("--keep-merged.*--force", run_in_process("rewind app 1", 1).err)

    run_in_process("edit app f new ours")
    commit_files(repository, {"f": "\x1btheirs"})
    conflict = run_in_process("sync app main", 1)
    assert conflict.out == "f\n"
    assert "f:1:\n<<<<<<< HEAD\nours\n=======\n\\u001btheirs\n>>>>>>> MERGE_HEAD\n" in conflict.err
    assert "--markers" in conflict.err
    command_line = "sync app main --markers --operation s"
    assert run_in_process(command_line).out.endswith("\nUnresolved: f\n")
    assert json.loads(run_in_process(f"{command_line} --json").out)["conflicts"] == ["f"]

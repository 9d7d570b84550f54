import getpass
from hashlib import sha256

import pytest

from settleq import Candidate, Operation
from tests.support.commands import (
    OWNER,
    build_admit,
    build_get,
    build_open,
    build_settle,
    compute_proof,
)
from tests.support.git import commit_files, make_repository, run_git


@pytest.fixture
def repository(tmp_path):
    return make_repository(tmp_path / "app", {"a.txt": "a"})


@pytest.fixture
def parked_admission(deployment, repository):
    """The `admitted` reply of the operation `op`, behind which `next` waits."""
    commit, tree = run_git(repository, "rev-parse", "HEAD", "HEAD^{tree}").split()
    _, admitted, _ = deployment.ledger.send_batch(
        build_open(commit=commit, tree=tree), build_admit("op"), build_admit("next")
    )
    deployment.start_worker()
    return admitted


def run_recover(deployment, *options, operation_id="op", env=None):
    arguments = "recover", "w", operation_id, "--reason", "I checked", *options
    return deployment.run_cli(*arguments, env=env)


def test_recover_without_commit_grants_next_waiter_and_fences_old_holder(
    deployment, ledger, parked_admission
):
    def recover_during_work(work):
        assert run_recover(deployment).stdout == "Recovered op with no effect.\n"
        return Candidate("c" * 40, "d" * 40)

    with deployment.create_client() as client:
        old_holder = Operation(client, "w", "op")
        assert old_holder.run(recover_during_work).result["code"] == "recovered"
        assert old_holder.won is False
    assert ledger.send(build_settle("op", parked_admission))["code"] == "conflict"
    current = ledger.send(build_get())
    assert (current["head"], current["reserved_by"]) == (parked_admission["base"], "next")
    assert f"no_effect, recovered by {getpass.getuser()}@" in deployment.run_cli("log", "w").stdout
    retry = run_recover(deployment)
    assert (retry.returncode, retry.stdout) == (0, "Recovered op with no effect.\n")
    assert "nothing new was recorded" in retry.stderr
    assert ledger.verify() == []


def test_recover_with_commit_moves_the_head(deployment, ledger, parked_admission, repository):
    commit = commit_files(repository, {"a.txt": "b"})
    tree = run_git(repository, "rev-parse", "HEAD^{tree}")
    result = run_recover(deployment, "--commit", commit[:8], "--repo", repository, "--actor", "Ada")
    assert result.stdout == "Recovered op as revision 2.\n"
    for options in (("--commit", commit[:8]), ("--commit", "HEAD", "--repo", repository)):
        assert run_recover(deployment, *options).stdout == result.stdout
    assert f"not parked. It ended as commit {commit}" in run_recover(deployment).stderr
    next_base = ledger.send(build_get("next"))["base"]
    assert (next_base["commit"], next_base["tree"]) == (commit, tree)
    assert "successor, recovered by Ada: I checked" in deployment.run_cli("log", "w").stdout
    late_settlement = build_settle("op", parked_admission, commit=commit, tree=tree)
    assert ledger.send(late_settlement)["code"] == "conflict"
    assert ledger.verify() == []


@pytest.mark.parametrize("dialect", ["sqlite"])
@pytest.mark.usefixtures("parked_admission")
def test_recover_requires_valid_arguments_and_the_owner_key(deployment, ledger, repository):
    unrelated_commit = commit_files(repository, {"other": ""})
    for options, message in [
        (("--reason", " "), "--reason is empty"),
        (("--commit", ""), "--commit is empty"),
        (("--tree", "d" * 40), "--tree needs --commit"),
        (("--commit", "c" * 40, "--repo", repository), "has no commit"),
        (("--commit", unrelated_commit, "--repo", repository), "only the admitted paths"),
    ]:
        result = run_recover(deployment, *options)
        assert result.returncode == 2, result.stderr
        assert message in result.stderr
    assert "waiting, not parked. op holds" in run_recover(deployment, operation_id="next").stderr
    wrong_key = {"SETTLEQ_OWNER_KEYS": f"{OWNER}:{'x' * 32}"}
    assert "bad_proof" in run_recover(deployment, env=wrong_key).stderr

    assert run_recover(deployment, "--commit", "c" * 40, "--tree", "d" * 40).returncode == 0
    assert ledger.send(build_get())["head"]["tree"] == "d" * 40


@pytest.mark.parametrize("kind", ["successor", "operation_failed_no_effect"])
def test_recovery_proof_covers_actor_and_reason(ledger, kind):
    _, admitted = ledger.send_batch(build_open(), build_admit("op"))
    ordinary_settlement = build_settle("op", admitted, kind=kind)
    recovery = {"actor": "Ada", "reason": "é\nwhy"}
    reason_digest = sha256(recovery["reason"].encode()).hexdigest()
    signed_lines = ["recovery", "Ada", reason_digest, kind, "w", "op", admitted["dispatch"]]
    if kind == "successor":
        outcome = ordinary_settlement["outcome"]
        signed_lines += [outcome[field] for field in ("parent", "commit", "tree", "profile")]
        signed_lines += admitted["paths"]
    settlement = ordinary_settlement | {"recovery": recovery, "proof": compute_proof(*signed_lines)}

    for altered_fields in (
        {"proof": ordinary_settlement["proof"]},
        {"recovery": None},
        {"recovery": recovery | {"actor": "Bob"}},
        {"recovery": recovery | {"reason": "other"}},
    ):
        assert ledger.send(settlement | altered_fields)["code"] == "bad_proof"
    assert [ledger.send(settlement)["adopted"] for _ in range(2)] == [False, True]
    assert ledger.list_log_entries()[-1]["recovery"] == {"actor": "Ada", "reason": r"é\nwhy"}

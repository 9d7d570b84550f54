"""A running owner on partial, shallow and shared repositories."""

import stat

import pytest

from settleq import File, NoEffectError
from settleq.git.partial_clone import ObjectFetcher
from settleq.git.repository import Repository
from tests.support.git import commit_files, make_repository, run_git
from tests.support.owner import OwnerHarness

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])

FILES = {
    ".gitattributes": "*.txt text=auto",
    **{f"d{index % 3}/e/{index}.txt": f"line {index}\n" for index in range(30)},
}


@pytest.fixture
def remote(tmp_path):
    path = make_repository(tmp_path / "remote", {})
    commit_files(path, FILES)
    run_git(path, "config", "uploadpack.allowFilter", "true")
    return path


@pytest.fixture
def serve_clone(deployment, remote, request):
    def start_owner(*clone_options, config=frozendict()):
        path = remote.with_name("app")
        run_git(remote, "clone", "--bare", *clone_options, remote.as_uri(), path)
        for key, value in config.items():
            run_git(path, "config", key, value)
        harness = OwnerHarness(deployment, path)
        request.addfinalizer(harness.client.close)
        harness.cloned_paths = set(path.rglob("*"))
        harness.start_owner()
        return harness

    return start_owner


@pytest.mark.parametrize(
    ("clone_options", "config"),
    [
        (["--filter=blob:none", "--depth=1"], {"extensions.partialClone": "origin"}),
        (["--filter=tree:0"], {}),
    ],
    ids=["blobless", "treeless"],
)
def test_owner_fetches_objects_of_partial_clone(serve_clone, clone_options, config):
    harness = serve_clone(*clone_options, config=config)
    workspace = harness.workspace
    assert workspace.read("d0/e/0.txt").text == "line 0\n"
    assert "+edited 1\n" in workspace.edit("d1/e/1.txt", "line", "edited").diff
    workspace.rename("d2", "moved")
    assert len(workspace.grep("line").matches) == 29
    assert len(list(harness.path.glob("objects/pack/*.pack"))) < 12
    harness.run_git("fsck", "--strict")


def test_owner_fails_only_that_request_when_fetch_fails(serve_clone, remote):
    workspace = serve_clone(
        "--filter=tree:0", config={"remote.origin.url": f"{remote}.new"}
    ).workspace
    requests = [
        lambda: workspace.edit("d0/e/0.txt", "line", "edited"),
        lambda: workspace.read("d1/e/1.txt"),
        lambda: workspace.grep("line"),
    ]
    for send_request in requests:
        with pytest.raises(NoEffectError, match=r"object_unavailable: .* partial clone"):
            send_request()
    remote.rename(f"{remote}.new")
    for send_request in requests:
        send_request()


def test_fetcher_fails_when_remote_does_not_respond(dialect, remote, tmp_path):
    run_git(remote, "clone", "--bare", "--filter=tree:0", remote.as_uri(), tmp_path / "app")
    run_git(tmp_path / "app", "config", "remote.origin.uploadpack", "sleep 600; true")
    repository = Repository(tmp_path / "app")
    with pytest.raises(NoEffectError, match=r"took over 0\.1 s"):
        ObjectFetcher(repository, 0.1).call_with_objects(lambda: repository.get_head_commit().tree)


def test_owner_converts_content_in_shallow_clone_with_alternates(serve_clone, remote):
    commit_files(remote, {".gitattributes": "", "crlf.txt": "a\r\n\x1b"})
    commit_files(remote, {".gitattributes": "*.txt text=auto"})
    workspace = serve_clone("--depth=1", "--reference", remote).workspace
    workspace.write("crlf.txt", "b\r\n", expect="any")
    workspace.write("new.txt", "b\r\n")
    assert [workspace.read(path).text for path in ("crlf.txt", "new.txt")] == ["b\r\n", "b\n"]


def test_owner_gives_group_access_to_each_new_path_in_shared_repository(serve_clone):
    harness = serve_clone(config={"core.sharedRepository": "0660"})
    harness.workspace.write("new/a.txt", "a\r\n")
    change = harness.workspace.patch([File(f"packed/{index}", str(index)) for index in range(101)])
    harness.wait_for_branch(change.commit)
    harness.deployment.close()
    new_paths = set(harness.path.rglob("*")) - harness.cloned_paths
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in new_paths}
    assert {path: mode for path, mode in modes.items() if mode not in (0o2770, 0o660, 0o440)} == {}

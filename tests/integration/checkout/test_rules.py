"""The served repository's ignore rules, attributes and filters, as they apply in a checkout."""

import os

import pytest

from settleq import NoEffectError, SetupError
from tests.support.checkout import get_status, write_files
from tests.support.git import run_git


def test_submit_follows_current_ignore_rules_of_both_sides(harness, root, tmp_path):
    with (root / ".git/info/exclude").open("a") as file:
        file.write("own.txt\n")
    write_files(
        tmp_path, {"owner-home/git/ignore": "\ufeff.env\n*.key", "agent-home/git/ignore": "*.swp"}
    )
    write_files(harness.repository, {".git/info/exclude": "# private comment\n!public.key\nnotes"})
    names = (".env", "a.key", "public.key", "notes", "a.swp", "own.txt")
    write_files(root, dict.fromkeys(names, "x"))

    assert harness.submit(root).sent == ["public.key"]
    assert get_status(root) == []
    assert "private" not in (root / ".git/info/exclude").read_text()

    write_files(tmp_path, {"ignore": "*.key"})
    run_git(harness.repository, "config", "core.excludesFile", str(tmp_path / "ignore"))
    assert harness.submit(root).sent == [".env"]


def test_checkout_converts_by_every_source_and_copies_no_other_config(harness, tmp_path):
    write_files(tmp_path, {"owner-home/git/attributes": "*.txt text eol=crlf\n*.raw text"})
    write_files(tmp_path, {"agent-home/git/attributes": "*.id ident"})
    write_files(harness.repository, {".git/info/attributes": "*.bin -text"})
    for key, value in {
        "core.autocrlf": "input",
        "filter.x.clean": "secret",
        "a.b": "secret",
    }.items():
        run_git(harness.repository, "config", key, value)
    root = harness.create_checkout().rename(tmp_path / "moved")
    assert b"line 1\r\n" in (root / "a.txt").read_bytes()
    assert "secret" not in run_git(root, "config", "--list")

    write_files(root, {".gitattributes": "*.raw -text\n*.bin text\n"})
    write_files(root, dict.fromkeys(["n.raw", "n.bin", "n.c", "n.id"], "$Id: 1 $\r\n"))
    harness.submit(root / "src")
    assert [harness.read_text(f"n.{suffix}") for suffix in ("raw", "bin", "c", "id")] == [
        "$Id: 1 $\r\n",
        "$Id: 1 $\r\n",
        "$Id: 1 $\n",
        "$Id$\n",
    ]


def test_submit_sends_filtered_path_only_when_filter_has_run(harness, root):
    run_git(harness.repository, "config", "filter.crypt.required", "true")
    harness.workspace.write(".gitattributes", "*.secret filter=crypt\n")
    write_files(root, {"a.secret": "plain"})
    os.utime(root / "a.secret", (10**9, 10**9))  # Git trusts the cached stat of an old file.
    run_git(root, "add", "a.secret")

    with pytest.raises(NoEffectError, match="not configured in this checkout"):
        harness.submit(root)
    run_git(root, "config", "filter.crypt.clean", "false")
    with pytest.raises(NoEffectError, match="Run `settleq checkout`"):
        harness.submit(root)
    harness.update(root)
    with pytest.raises(SetupError, match="filter 'crypt' failed"):
        harness.submit(root)
    run_git(root, "config", "filter.crypt.clean", "tr a-z A-Z")
    harness.submit(root)
    assert harness.read_text("a.secret") == "PLAIN"

    other = harness.create_checkout("other")
    (other / "a.secret").rename(other / "b.secret")
    assert harness.submit(other).sent == ["a.secret", "b.secret"]


def test_submit_applies_local_exclude_when_saved_with_bom(harness, root):
    write_files(root, {".git/info/exclude": "\ufeffsecret\r\n", "secret": "s", "new": "n"})
    assert harness.submit(root).sent == ["new"]


def test_submit_drops_served_rule_when_exclude_is_saved_with_crlf(harness):
    write_files(harness.repository, {".git/info/exclude": "new\n"})
    root = harness.create_checkout()
    content = (root / ".git/info/exclude").read_text().replace("\n", "\r\n")
    write_files(root, {".git/info/exclude": content, "new": "n"})
    write_files(harness.repository, {".git/info/exclude": ""})
    assert harness.submit(root).sent == ["new"]

"""The manual's `python` and `bash` blocks run as written, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from settleq.settings import Home
from tests.support.commands import KEYS
from tests.support.deployment import Deployment, parse_json_lines, run_cli
from tests.support.git import GIT_ENVIRONMENT, make_repository, run_git

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
INTERPRETERS = {"python": [sys.executable, "-c"], "bash": ["bash", "-euo", "pipefail", "-c"]}


def extract_code_blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.fixture
def run_examples(monkeypatch, tmp_path, redis_server, sqlite_template):
    """Serve a repository from a home that has the files of `settleq up`."""
    home = Home(redis_server.directory)
    shutil.copy(sqlite_template, home.path / "ledger.db")
    home.owner_keys_path.touch(0o600)
    home.owner_keys_path.write_text(KEYS)
    monkeypatch.setenv("SETTLEQ_HOME", str(home.path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    repository = make_repository(tmp_path / "app", {"app.py": "DEBUG = True\n"})

    def run_page(page, language):
        process = subprocess.run(
            [*INTERPRETERS[language], extract_code_blocks(page, language)],
            cwd=repository,
            env=os.environ | GIT_ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    ledger = SimpleNamespace(url=home.database_url)
    with closing(Deployment(redis_server, ledger, tmp_path)) as deployment:
        deployment.environment = {}
        deployment.start_worker()
        deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving")
        yield run_page


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_code_blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_python_examples_run(run_examples, page):
    run_examples(page, "python")
    assert run_cli("verify").returncode == 0


def test_readme_example_is_idempotent(run_examples):
    assert [run_examples(ROOT / "README.md", "python") for _ in range(2)] == ["3\n", "3\n"]


def test_command_line_example_edits_file(run_examples):
    assert run_examples(ROOT / "docs/git.md", "bash").endswith("DEBUG = False\n")


def test_checkout_example_submits_change(run_examples):
    assert run_examples(ROOT / "docs/agents.md", "bash").endswith("PORT = 80\n")


def test_getting_started_makes_two_commits(run_examples, tmp_path):
    first, retried, *_ = run_examples(ROOT / "docs/getting-started.md", "bash").splitlines()
    assert first == retried == run_git(tmp_path / "app", "rev-parse", "settleq/app~")


def test_episode_example_closes_once(run_examples):
    assert "already closed" in run_examples(ROOT / "docs/episodes.md", "bash")


def test_takeover_example_rewinds_and_syncs(run_examples):
    assert "revision 5, epoch 2" in run_examples(ROOT / "docs/taking-over.md", "bash")


def test_shell_producer_opens_admits_and_settles(run_examples):
    opened, settled = parse_json_lines(run_examples(ROOT / "docs/protocol.md", "bash"))
    assert (opened["status"], settled["status"]) == ("opened", "settled")
    assert settled["committed_successor"]["revision"] == 2
    assert settled["result"] == {"bytes": 6}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]

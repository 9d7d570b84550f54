"""Killing `checkout` and `submit` at every step, and a short run of a generated history."""

import os
import signal
import sys
from itertools import count

import pytest

from settleq import File, Workspace
from settleq.checkout.service import submit_changes, update_checkout
from settleq.checkout.submit import SubmitOptions
from tests.fault_injection.checkout_history import submit_history
from tests.support.checkout import LINES, CheckoutHarness, get_status, replace_text
from tests.support.git import GIT_ENVIRONMENT, assert_fsck_passes, run_git
from tests.support.waiting import wait_until

STEP_EVENTS = frozenset({"subprocess.Popen", "os.rename", "os.link"})
VARIANT_OFFSET = int(os.environ.get("CHECKOUT_VARIANT", "0"))
"""Each step has one variant of what happens before the rerun. Offsets 0 to 3 cover them all."""


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def harness(deployment, tmp_path, monkeypatch):
    for name, value in GIT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    deployment.start_worker()
    with deployment.create_client() as client:
        yield CheckoutHarness(deployment, client, tmp_path)


def run_until_step(step, root, options):
    """Submit with `options`, or check out if they are None, and die before the event `step`."""
    events = count()

    def count_event(event, _):
        if event in STEP_EVENTS and next(events) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    workspace = Workspace("app")
    sys.addaudithook(count_event)
    if options:
        submit_changes(workspace, root, options)
    else:
        update_checkout(workspace, root)


def is_killed_at_step(harness, step, root, options=None):
    process = harness.deployment.spawn_function(run_until_step, step, root, options)
    assert process.wait_for_exit().returncode in (0, -signal.SIGKILL)
    return process.returncode != 0


def append_line(file, line):
    with file.open("a") as stream:
        stream.write(f"{line}\n")


@pytest.mark.parametrize("has_operation_id", [False, True])
def test_submit_applies_once_when_killed_at_any_step(harness, has_operation_id):
    harness.serve_repository({"log": LINES})
    root = harness.create_checkout()
    for step in count():
        operation_id = f"task-{step}" if has_operation_id else None
        append_line(root / "log", f"first {step}")
        is_killed = is_killed_at_step(harness, step, root, SubmitOptions(operation_id=operation_id))
        variant = (step + VARIANT_OFFSET + has_operation_id) % 4
        expected_lines = [f"first {step}"]
        if variant == 1:
            append_line(root / "log", f"second {step}")
            expected_lines.append(f"second {step}")
        elif variant == 2:
            harness.workspace.edit("log", "line 1\n", f"line 1\ntheirs {step}\n")
            expected_lines.append(f"theirs {step}")
        elif variant == 3:
            assert harness.update(root).skipped == {}

        if harness.submit(root, operation_id=operation_id).unsent:
            assert variant == 1
            harness.submit(root)

        assert get_status(root) == []
        assert harness.update(root).skipped == {}
        lines = harness.read_text("log").splitlines()
        assert (
            sorted(line for line in lines[1:] if line.endswith(f" {step}") and line[0] != "l")
            == expected_lines
        )
        if not is_killed:
            break
    assert step > 10
    assert_fsck_passes(root)


def test_submit_adopts_when_killed_while_waiting(harness):
    harness.serve_repository({"log": LINES})
    root = harness.create_checkout()
    append_line(root / "log", "first")
    token = harness.client.pause("app")
    process = harness.deployment.spawn("-m", "settleq", "submit", root)
    wait_until(lambda: harness.client.current("app").waiting)
    process.kill()
    process.wait()
    harness.client.unpause("app", token)

    result = harness.submit(root)
    assert (result.change.adopted, result.sent, get_status(root)) == (True, ["log"], [])
    assert harness.read_text("log") == f"{LINES}first\n"


def test_first_checkout_completes_when_killed_at_any_step(harness):
    harness.serve_repository({"a": "a", "directory/b": "b"})
    for step in count():
        is_killed = is_killed_at_step(harness, step, root := harness.directory / f"work-{step}")
        assert harness.update(root).skipped == {}
        assert (run_git(root, "rev-parse", "HEAD"), get_status(root)) == (
            harness.get_head().commit,
            [],
        )
        if not is_killed:
            break


def test_checkout_loses_nothing_when_killed_at_any_step(harness):
    harness.serve_repository({"log": LINES, "file-0": "0"})
    root = harness.create_checkout()
    for step in count():
        replace_text(root / "log", "line 10\n", f"line 10\nours {step}\n")
        harness.workspace.edit("log", "line 1\n", f"line 1\ntheirs {step}\n")
        files = [File(f"file-{step}", None, expect="any"), File(f"file-{step + 1}", f"{step + 1}")]
        harness.workspace.patch(files)
        is_killed = is_killed_at_step(harness, step, root)
        variant = (step + VARIANT_OFFSET) % 4
        expected_lines = {f"ours {step}", f"theirs {step}"}
        if variant == 1:
            append_line(root / "log", f"later {step}")
            expected_lines.add(f"later {step}")
        elif variant == 2 and not (root / ".git/index.lock").exists():
            run_git(root, "reset", "-q", "--hard")
            expected_lines.remove(f"ours {step}")

        if variant != 3:
            assert harness.update(root).skipped == {}
        harness.submit(root)

        assert harness.update(root).skipped == {}
        lines = harness.read_text("log").splitlines()
        assert expected_lines <= set(lines)
        assert len(lines) == len(set(lines))
        assert (harness.list_paths(), get_status(root)) == ([f"file-{step + 1}", "log"], [])
        if not is_killed:
            break
    assert_fsck_passes(root)


def test_generated_history_gives_git_tree_ids(harness):
    submit_history(harness, commit_count=10, seed=1)

"""The scenario in which concurrent agents edit a Git repository while processes are killed."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

import pygit2
from pygit2.enums import FileMode

from settleq.client.sync_client import Workspace
from settleq.demo.context import DemoContext
from settleq.internal.retry import poll_until

AGENT_COUNT = 50
EDITS_PER_AGENT = 8
EDIT_COUNT = AGENT_COUNT * EDITS_PER_AGENT
FILE_NAMES = [f"notes-{index}.txt" for index in range(5)]
WORKSPACE_ID = "fleet"
LAST_LINE = "# end\n"
_START_MARKER = "start"

type Acknowledgement = tuple[str, ...]
"""The line that an edit added, and the commit in the reply to its agent."""


def edit_concurrently(context: DemoContext) -> None:
    """Kill an agent, a worker and the owner, and check that each edit is committed once."""
    context.print_heading(
        f"{AGENT_COUNT} agents append to {len(FILE_NAMES)} shared files of a Git repository"
    )
    directory = context.stack.home.path
    repository = _create_repository(directory / "fleet.git")
    context.stack.serve(Path(repository.path), WORKSPACE_ID)
    agents = [_start_agent(index, directory) for index in range(AGENT_COUNT)]
    (directory / _START_MARKER).touch()

    def fetch_revision() -> int:
        return context.client.current(WORKSPACE_ID).head.revision

    context.stack.wait_until(lambda: _read_acknowledgements(directory, 0))
    agents[0].kill()
    agents[0].join()
    context.report_check(
        agents[0].exitcode == -signal.SIGKILL,
        f"an agent got SIGKILL at revision {fetch_revision()}",
    )
    agents[0] = _start_agent(0, directory)
    context.kill_busy_worker()
    os.kill(context.get_pid("owner"), signal.SIGKILL)
    revision = fetch_revision()
    context.report_check(revision <= EDIT_COUNT, f"the owner got SIGKILL at revision {revision}")
    while any(agent.is_alive() for agent in agents):
        context.stack.restart_exited_processes()
        time.sleep(0.1)
    acknowledgements = {*_read_acknowledgements(directory, index) for index in range(AGENT_COUNT)}
    _check_history(context, repository, acknowledgements)


def _create_repository(path: Path) -> pygit2.Repository:
    repository = pygit2.init_repository(path, bare=True)
    builder, signature = repository.TreeBuilder(), pygit2.Signature("demo", "demo@settleq.invalid")
    for name in FILE_NAMES:
        builder.insert(name, repository.create_blob(LAST_LINE.encode()), FileMode.BLOB)
    repository.create_commit("HEAD", signature, signature, "Start", builder.write(), [])
    return repository


def _start_agent(agent_index: int, directory: Path) -> BaseProcess:
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload([__name__])
    agent = process_context.Process(target=_run_agent, args=(agent_index, directory), daemon=True)
    agent.start()
    return agent


def _run_agent(agent_index: int, directory: Path) -> None:
    """Make one agent's edits. A restart repeats them all, which their operation ids make safe."""
    poll_until((directory / _START_MARKER).exists, interval=0.05)
    workspace = Workspace(WORKSPACE_ID, actor=f"agent-{agent_index}")
    with _get_acknowledgement_path(directory, agent_index).open("a") as acknowledgement_file:
        for edit_index in range(EDITS_PER_AGENT):
            line = f"agent-{agent_index}-edit-{edit_index}"
            path = FILE_NAMES[(agent_index + edit_index) % len(FILE_NAMES)]
            change = workspace.edit(
                path, LAST_LINE, f"{line}\n{LAST_LINE}", operation=line, timeout=120
            )
            print(line, change.commit, file=acknowledgement_file, flush=True)


def _get_acknowledgement_path(directory: Path, agent_index: int) -> Path:
    return directory / f"agent-{agent_index}.acknowledged"


def _read_acknowledgements(directory: Path, agent_index: int) -> list[Acknowledgement]:
    path = _get_acknowledgement_path(directory, agent_index)
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def _check_history(
    context: DemoContext, repository: pygit2.Repository, acknowledgements: set[Acknowledgement]
) -> None:
    tip = repository.branches[f"settleq/{WORKSPACE_ID}"].peel(pygit2.Commit)
    text = "".join(tip.tree[name].read_raw().decode() for name in FILE_NAMES)
    line_counts = Counter(text.replace(LAST_LINE, "").split())
    once_count = sum(line_counts[line] == 1 for line, _ in acknowledgements)
    context.report_check(
        once_count == len(acknowledgements) == line_counts.total() == EDIT_COUNT,
        f"{len(acknowledgements)} edits acknowledged, and {once_count} are in the final tree"
        " exactly once",
    )
    *commits, root = repository.walk(tip.id)
    merge_count = sum(len(commit.parent_ids) != 1 for commit in commits)
    acknowledged_ids = {commit_id for _, commit_id in acknowledgements}
    context.report_check(
        not merge_count and {str(commit.id) for commit in commits} == acknowledged_ids,
        f"settleq/{WORKSPACE_ID} has {len(commits)} commits after {root.short_id}, and"
        f" {merge_count} merges",
    )

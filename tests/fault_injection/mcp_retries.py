"""An MCP client that cancels and retries at random: `python -m tests.fault_injection.mcp_retries`.

Each change inserts its own line, with an edit that would match again if it were applied twice.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import anyio
lazy import mcp

from settleq.local_stack import LocalStack
from tests.support.git import make_repository, run_git
from tests.support.mcp_agent import connect_agent

FILES = {"a": "head\n", "b": "head\n"}
_CONVERSATION_COUNT = 3


async def make_changes(environment, change_count, seed):
    """Make the changes from parallel conversations, and count the outcomes of their calls."""
    generator, outcome_counts = random.Random(seed), Counter()
    indexes = iter(range(change_count))

    async def run_conversation(agent):
        timeout_bound = 0.05
        for index in indexes:
            arguments = {
                "path": generator.choice(list(FILES)),
                "old_string": "head\n",
                "new_string": f"head\n{index}\n",
                "operation": f"change-{index}" * (generator.random() < 0.25),
            }
            reply = None
            while reply is None:
                with anyio.move_on_after(generator.uniform(0, timeout_bound)):
                    reply = (await agent.call("edit", **arguments)).structured_content
                # This keeps about half of the calls cancelled, on a machine of any speed.
                timeout_bound *= 0.8 if reply else 1.25
                outcome_counts[
                    "cancelled" if reply is None else "adopted" if reply["adopted"] else "applied"
                ] += 1

    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "settleq", "mcp", "app"], env=environment
    )
    async with connect_agent(server) as agent, anyio.create_task_group() as tasks:
        # Otherwise the client does this after a reply, where a cancellation is not reported.
        await agent.client.list_tools()
        for _ in range(_CONVERSATION_COUNT):
            tasks.start_soon(run_conversation, agent)
    return outcome_counts


def run_campaign(directory, change_count, seed):
    """Assert that each change is in Git exactly once, and return the counts of the outcomes."""
    repository = make_repository(directory / "app", FILES)
    with LocalStack(directory / "home") as stack:
        stack.serve(repository, "app")
        outcome_counts = asyncio.run(make_changes(stack.environment, change_count, seed))
    lines = [
        line
        for path in FILES
        for line in run_git(repository, "show", f"settleq/app:{path}").split()[1:]
    ]
    assert sorted(map(int, lines)) == list(range(change_count))
    assert int(run_git(repository, "rev-list", "--count", "HEAD..settleq/app")) == change_count
    return outcome_counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        counts = run_campaign(Path(temporary_directory), options.changes, options.seed)
    print(f"Each of {options.changes} changes was applied exactly once. Calls: {dict(counts)}")

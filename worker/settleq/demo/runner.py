"""Running every scenario in a temporary stack. Everything that the demo prints is measured."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from settleq.demo import git_scenario, protocol_scenarios
from settleq.demo.context import DemoContext
from settleq.local_stack import LocalStack


def run_demo() -> bool:
    """Run the scenarios in order, and return whether every check passed."""
    with _start_temporary_stack() as stack:
        context = DemoContext(stack)
        protocol_scenarios.race_producers(context)
        protocol_scenarios.retry_operation(context)
        protocol_scenarios.forge_settlement(context)
        protocol_scenarios.replay_dead_letter(context)
        git_scenario.edit_concurrently(context)
        _verify_ledger(context)
    failure_count = context.failure_count
    context.print_heading(
        f"{failure_count} check(s) failed." if failure_count else "Every check passed."
    )
    return not failure_count


@contextmanager
def _start_temporary_stack() -> Iterator[LocalStack]:
    """Start a stack, and replace the user's settings in the environment with its own."""
    for name in [name for name in os.environ if name.startswith("SETTLEQ_")]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory(prefix="settleq-") as home,
        LocalStack(home, worker_count=2) as stack,
    ):
        os.environ.update(stack.environment)
        yield stack


def _verify_ledger(context: DemoContext) -> None:
    context.print_heading("settleq verify")
    process = context.run_cli("verify")
    context.report_check(process.returncode == 0, (process.stdout + process.stderr).strip())

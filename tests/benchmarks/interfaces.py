"""Every other feature, through the interface that users call, on a small and a large input."""

import asyncio
import json
import sys
import time
from itertools import count
from statistics import median

import mcp

from settleq import AsyncClient, AsyncWorkspace, Workspace
from settleq.internal.batching import iter_batches
from tests.benchmarks import harness
from tests.benchmarks.ledgers import fill_ledger
from tests.benchmarks.repositories import LAST_LINE, format_file_path, start_owner
from tests.support import commands
from tests.support.git import run_git


def print_durations(label, *seconds):
    print(
        f"  {label:<58}" + "".join(f"{1000 * duration:>11,.1f} ms" for duration in seconds),
        flush=True,
    )


def time_median(function, *arguments, **keywords):
    return median(harness.time_call(function, *arguments, **keywords) for _ in range(5))


def measure_command_line(postgres, _):
    """whole commands, start-up included"""
    with harness.start_deployment(postgres) as deployment:
        ledger = deployment.ledger

        def time_command(*arguments):
            return harness.time_cli(deployment, *arguments)[0]

        def write_command_file(command_list):
            path = deployment.directory / "commands.jsonl"
            path.write_text("".join(json.dumps(command) + "\n" for command in command_list))
            return path

        deployment.start_worker()
        print_durations("--version", median(time_command("--version") for _ in range(5)))
        for name, operations in (("small", 10), ("large", 10_000)):
            ledger.send(commands.build_open(name))
            fill_ledger(ledger, [name], operations, map("op-{:06}".format, count()).__next__)
        print_durations(
            "log --json: 31 and 30,001 facts",
            time_command("log", "small", "--json"),
            time_command("log", "large", "--json"),
        )
        print_durations(
            "inspect, in those",
            time_command("inspect", "small", "op-000005"),
            time_command("inspect", "large", "op-000005"),
        )
        print_durations(
            "erase --older-than, in those",
            *(
                time_command("erase", workspace_id, "--older-than", "0s", "--yes")
                for workspace_id in ("small", "large")
            ),
        )
        print_durations("status, with 2 workspaces", time_command("status"))
        print_durations("doctor", time_command("doctor"))
        command_lists = (
            [commands.build_open(f"n{size}-{index}") for index in range(size)]
            for size in (1, 20_000)
        )
        print_durations(
            "send: 1 and 20,000 commands, a workspace each",
            *(
                time_command("send", write_command_file(command_list))
                for command_list in command_lists
            ),
        )
        print_durations(
            "send: 2,000 commands of one workspace",
            time_command(
                "send",
                write_command_file(
                    commands.build_cancel(f"c{index}", "small") for index in range(2000)
                ),
            ),
        )
        print_durations("status, with 20,003 workspaces", time_command("status"))
        timings = []
        for size in (1, 100_000):
            for batch in iter_batches(range(size), bool):
                ledger.send_batch(
                    *(commands.build_cancel(f"c{index}", f"late{size}") for index in batch)
                )
            ledger.send(commands.build_open(f"late{size}"))
            replay = "dlq", "replay", "--all", "--yes"
            runs = ("dlq", "list"), (*replay, "--dry-run"), replay
            timings.append([harness.time_cli(deployment, *arguments) for arguments in runs])
        for label, *times in zip(("list", "replay --dry-run", "replay"), *timings, strict=True):
            peaks = " and ".join(f"{megabytes:.0f}" for _, megabytes in times)
            print_durations(
                f"dlq {label}: 1 and 100,000, {peaks} MB", *(seconds for seconds, _ in times)
            )


def measure_file_calls(postgres, _):
    """calls on repositories of 2,000 and 100,000 files"""
    with harness.start_deployment(postgres) as deployment:
        deployment.start_worker()
        paths = {
            name: start_owner(deployment, size, name)
            for name, size in (("small", 2000), ("large", 100_000))
        }
        client = deployment.create_client()
        workspaces = [Workspace(name, client) for name in paths]
        large_text = "".join(f"line {index}\n" for index in range(400_000)) + LAST_LINE
        print_durations(
            "read", *(time_median(workspace.read, format_file_path(7)) for workspace in workspaces)
        )
        print_durations(
            "list, recursive",
            *(time_median(workspace.list, recursive=True) for workspace in workspaces),
        )
        print_durations(
            "grep, with no match",
            *(harness.time_call(workspace.grep, r"no\s+such") for workspace in workspaces),
        )
        print_durations(
            "write of 4.7 MB",
            *(
                harness.time_call(workspace.write, "big.txt", large_text)
                for workspace in workspaces
            ),
        )
        print_durations(
            "edit of that file",
            *(
                time_median(workspace.edit, "big.txt", LAST_LINE, f"#\n{LAST_LINE}")
                for workspace in workspaces
            ),
        )
        print_durations(
            "read of that file",
            *(time_median(workspace.read, "big.txt") for workspace in workspaces),
        )

        async def edit_on_asyncio(name):
            async with AsyncClient(deployment.redis_server.url) as client:
                for index in range(200):
                    await AsyncWorkspace(name, client).edit(
                        format_file_path(index), LAST_LINE, f"#\n{LAST_LINE}"
                    )

        print_durations(
            "edit, on asyncio",
            *(harness.time_call(asyncio.run, edit_on_asyncio(name)) / 200 for name in paths),
        )
        print_durations(
            "settleq edit",
            *(
                harness.time_cli(
                    deployment, "edit", name, format_file_path(1), LAST_LINE, f"#\n{LAST_LINE}"
                )[0]
                for name in paths
            ),
        )
        for name, path in paths.items():
            source = f"settleq/{name}~50"
            message = run_git(path, "log", f"main..{source}").encode()
            squash = run_git(path, "commit-tree", f"{source}^{{tree}}", "-p", "main", input=message)
            run_git(path, "update-ref", "refs/heads/main", squash)
        print_durations(
            "settleq sync, after a squash of 150 edits",
            *(harness.time_cli(deployment, "sync", name, "main")[0] for name in paths),
        )
        print_durations(
            "settleq rewind",
            *(harness.time_cli(deployment, "rewind", name, "2", "--force")[0] for name in paths),
        )


def measure_checkouts(postgres, _):
    """checkout, submit and MCP, on repositories of 2,000 and 100,000 files"""
    with harness.start_deployment(postgres) as deployment:
        deployment.start_worker()
        directories = {name: deployment.directory / f"{name}-copy" for name in ("small", "large")}
        for name, size in zip(directories, (2000, 100_000), strict=True):
            start_owner(deployment, size, name)
        for label in ("checkout, into a new directory", "checkout, with nothing new"):
            print_durations(
                label,
                *(
                    harness.time_cli(deployment, "checkout", *pair)[0]
                    for pair in directories.items()
                ),
            )
        for directory in directories.values():
            (directory / format_file_path(3)).write_text("changed\n")
        print_durations(
            "submit of one file",
            *(
                harness.time_cli(deployment, "submit", directory)[0]
                for directory in directories.values()
            ),
        )

        async def time_mcp_calls(name):
            arguments = ["-m", "settleq", "mcp", name]
            server = mcp.StdioServerParameters(
                command=sys.executable, args=arguments, env=deployment.environment
            )
            read = {"path": format_file_path(9)}
            # The edits differ, since an identical one would adopt the first.
            edits = [
                read | {"old_string": LAST_LINE, "new_string": f"#{index}\n{LAST_LINE}"}
                for index in range(50)
            ]
            start_time = time.perf_counter()
            async with mcp.Client(server) as client:
                times = [time.perf_counter() - start_time]
                for tool, calls in (("read", [read] * 50), ("edit", edits)):
                    start_time = time.perf_counter()
                    for tool_arguments in calls:
                        assert not (await client.call_tool(tool, tool_arguments)).is_error
                    times.append((time.perf_counter() - start_time) / 50)
            return times

        timings = [asyncio.run(time_mcp_calls(name)) for name in directories]
        for label, *times in zip(("start", "read", "edit"), *timings, strict=True):
            print_durations(f"MCP {label}", *times)

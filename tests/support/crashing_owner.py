"""Failpoints that kill an owner with SIGKILL at one step of the first operation that it runs."""

import os
import signal
import threading
from typing import Literal, NamedTuple

from settleq import Client
from settleq.owner import commit_builder


class CrashPoint(NamedTuple):
    """The moment before or after a call of `target.function_name`."""

    target: object
    function_name: str
    timing: Literal["before", "after"]
    argument_fragment: str = ""
    """Only a call whose arguments contain this text crashes."""


CRASH_POINTS = frozendict(
    during_build=CrashPoint(commit_builder, "apply_tool", "before"),
    between_objects=CrashPoint(os, "rename", "after", "/objects/"),
    before_pin=CrashPoint(commit_builder, "write_commit", "after"),
    holding_pin_lock=CrashPoint(os, "link", "after", "refs/settleq/pins/"),
    before_settlement=CrashPoint(Client, "settle_and_get_next", "before"),
    after_settlement=CrashPoint(Client, "settle_and_get_next", "after"),
    holding_branch_lock=CrashPoint(os, "link", "after", "refs/heads/"),
    after_branch_move=CrashPoint(os, "rename", "after", "refs/heads/"),
)


def install_crash_point(name):
    """Patch this process to crash at `CRASH_POINTS[name]`.

    The crash point is armed by the first build, because start-up also moves refs.
    """
    target, function_name, timing, argument_fragment = CRASH_POINTS[name]
    original_function = getattr(target, function_name)
    original_build_commit = commit_builder.build_commit
    build_started = threading.Event()

    def arm_and_build_commit(*arguments):
        build_started.set()
        return original_build_commit(*arguments)

    def call_and_crash(*arguments, **options):
        if not (build_started.is_set() and argument_fragment in str(arguments)):
            return original_function(*arguments, **options)
        if timing == "after":
            original_function(*arguments, **options)
        return os.kill(os.getpid(), signal.SIGKILL)

    commit_builder.build_commit = arm_and_build_commit
    setattr(target, function_name, call_and_crash)

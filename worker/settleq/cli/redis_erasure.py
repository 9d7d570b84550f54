"""The last step of `erase` and `dlq purge`: removing the copies in Redis, and reporting that."""

from contextlib import ExitStack

import typer

from settleq.admin.redis_erasure import Database, erase_redis_copies, is_redis_running, locate_redis
from settleq.cli.output import print_error, print_line, print_notice
from settleq.protocol.errors import ArgumentError, SettleqError
from settleq.settings import Settings
lazy from settleq.local_stack import LocalStack

_RETRY_COMMAND = "`settleq erase --redis-only`"


def erase_from_redis(settings: Settings, database: Database, *, is_required: bool = False) -> None:
    """Remove from Redis what `database` no longer has, or exit with the cause of the failure.

    An administrator may have only the database's URL. That is no failure, unless `is_required`.
    """
    location = locate_redis(settings, database)
    if location == "unknown":
        if is_required:
            raise ArgumentError("No Redis URL is set. Set SETTLEQ_REDIS_URL, or add --redis-url.")
        print_notice(
            "Copies in Redis remain, because no Redis URL is set. To remove them, set"
            f" SETTLEQ_REDIS_URL and run {_RETRY_COMMAND}."
        )
        return
    try:
        with ExitStack() as exit_stack:
            if location == "local_stack" and not is_redis_running(settings):
                # Only a running server can rewrite its append-only file.
                exit_stack.enter_context(LocalStack(settings.home.path, worker_count=0))
            erase_redis_copies(settings, database)
    except SettleqError as error:
        print_error(f"Copies in Redis may remain. {error} To try again, run {_RETRY_COMMAND}.")
        raise typer.Exit(error.exit_status) from None
    print_line(f"Removed the copies from the queue {settings.queue} and from Redis's files.")

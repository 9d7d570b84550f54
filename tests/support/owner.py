"""Running Git owners on a test repository."""

import logging
import signal
import threading

from settleq import Workspace
from settleq.owner.service import OwnerService
from settleq.protocol.tools import Edit
from settleq.settings import Settings
from tests.support import commands, rq_jobs
from tests.support.crashing_owner import install_crash_point
from tests.support.git import run_git
from tests.support.waiting import wait_until

SHORT_POLL_INTERVAL_SECONDS = 0.1
"""An idle owner takes up to one poll interval to stop, or to notice a change with no wake-up."""
_EXIT_TIMEOUT_SECONDS = 60


class OwnerHarness:
    """The repository at `path`, a worker, and the owners that a test starts for workspace `app`."""

    def __init__(self, deployment, path):
        self.deployment = deployment
        self.redis = deployment.redis
        self.path = path
        self.client = deployment.create_client()
        self.workspace = Workspace("app", self.client, actor="agent")
        self.worker = deployment.start_worker()

    def spawn_cli_owner(self, path=None, *, env=None, fresh=False):
        """Start `settleq owner` without waiting. See `Deployment.spawn` for `env` and `fresh`."""
        arguments = ("owner", path or self.path, "--workspace", "app")
        return self.deployment.spawn("-m", "settleq", *arguments, env=env, fresh=fresh)

    def start_cli_owner(self, **options):
        """Call `spawn_cli_owner` with `options`, and wait until the owner is serving."""
        return self.spawn_cli_owner(**options).wait_for_log("Serving")

    def start_owner(self, *, crash_point=None):
        """Start an owner with a short poll interval, and wait until it is serving.

        `crash_point` is a key of `CRASH_POINTS`.
        """
        process = self.deployment.spawn_function(run_owner_service, self.path, crash_point)
        return process.wait_for_log("Serving")

    def assert_exits_with_error(self, process, expected_text):
        assert process.wait_for_exit().returncode > 0
        assert expected_text in process.log.read_text()

    def assert_killed(self, process):
        assert process.wait(_EXIT_TIMEOUT_SECONDS) == -signal.SIGKILL, process.log.read_text()

    def stop_process(self, process):
        process.terminate()
        assert process.wait(_EXIT_TIMEOUT_SECONDS) == 0

    def admit_edit(self, operation_id):
        """Admit an edit that would show if it were applied twice. Do not wait for its outcome."""
        self.client.admit("app", operation_id, Edit("log", "end", f"{operation_id} end"))

    def wait_for_settlement(self, operation_id):
        return wait_until(lambda: self._find_settlement(operation_id))

    def run_git(self, *arguments):
        return run_git(self.path, *arguments)

    def wait_for_branch(self, expected_commit):
        arguments = ("for-each-ref", "--format=%(objectname)", "refs/heads/settleq/app")
        wait_until(lambda: self.run_git(*arguments) == expected_commit)

    def _find_settlement(self, operation_id):
        (job_id,) = rq_jobs.enqueue_commands(self.redis, commands.build_get(operation_id, "app"))
        reply = rq_jobs.wait_for_reply(self.redis, job_id)
        return reply if reply["status"] == "settled" else None


def run_owner_service(path, crash_point):
    """Serve the default workspace of the repository at `path` in this process, until SIGTERM."""
    # Tests search the log for the level's name.
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s", force=True)
    if crash_point:
        install_crash_point(crash_point)
    stop = threading.Event()
    # A handler that set the event itself could deadlock with an interrupted `stop.wait`.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    OwnerService(Settings(), path, None, stop, poll_interval=SHORT_POLL_INTERVAL_SECONDS).serve()

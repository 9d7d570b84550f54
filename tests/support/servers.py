"""Real Redis and PostgreSQL servers, each on a private Unix socket."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg
import redis

from tests.support.waiting import wait_until


def find_program(*names):
    for name in names:
        if path := shutil.which(name):
            return path
    raise RuntimeError(f"{names[0]} is not on PATH. Run this through compose/local.")


def get_database_name(url):
    return psycopg.conninfo.conninfo_to_dict(url)["dbname"]


class Server:
    stop_signal = signal.SIGTERM
    exit_signal = None
    user = None

    def __init__(self):
        # Not under pytest's directory: a socket's path must be short, and open to `user`.
        self.directory = Path(tempfile.mkdtemp(prefix="settleq-test-", dir="/tmp"))
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(self.exit_signal)
        shutil.rmtree(self.directory)

    def spawn(self, *argv):
        with (self.directory / "log").open("ab") as log:
            return subprocess.Popen(
                argv, cwd=self.directory, stdout=log, stderr=log, user=self.user
            )

    def stop(self, signal_number=None):
        if self.process:
            self.process.send_signal(signal_number or self.stop_signal)
            self.process.wait(30)


class RedisServer(Server):
    exit_signal = signal.SIGKILL  # It takes up to 100 ms to act on SIGTERM.

    def __init__(self, *options):
        super().__init__()
        self.socket = self.directory / "redis.sock"
        self.url = f"unix://{self.socket}"
        self.options = options
        self.client = redis.Redis.from_url(self.url, protocol=2)

    def start(self):
        self.process = self.spawn(
            find_program("redis-server", "valkey-server"),
            *("--port", "0", "--unixsocket", self.socket, "--save", "", *self.options),
        )
        wait_until(self.client.ping, ignored_exceptions=redis.RedisError)


class PostgresServer(Server):
    stop_signal = signal.SIGINT
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.

    def __init__(self, *options):
        super().__init__()
        self.data = self.directory / "data"
        self.options = options
        self._database_indexes = count()
        if self.user:
            os.chown(self.directory, pwd.getpwnam(self.user).pw_uid, -1)

    def find_tool(self, name):
        return Path(find_program("initdb")).resolve().with_name(name)

    def start(self):
        if not self.data.exists():
            options = ("-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
            status = self.spawn(self.find_tool("initdb"), "-D", self.data, *options).wait()
            assert status == 0, (self.directory / "log").read_text()
        self.process = self.spawn(
            self.find_tool("postgres"),
            "-D",
            self.data,
            "-k",
            self.directory,
            "-h",
            "",
            *self.options,
        )
        wait_until(
            lambda: self.execute_sql("SELECT 1"), ignored_exceptions=psycopg.OperationalError
        )

    def build_url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}@/{database}?host={self.directory}"

    def execute_sql(self, statement):
        with psycopg.connect(self.build_url(), autocommit=True) as connection:
            return connection.execute(statement)

    def create_database(self, template="template1"):
        """Return the URL of a new copy of the database named `template`."""
        name = f"test_{next(self._database_indexes)}"
        self.execute_sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.build_url(name)

    def drop_database(self, url):
        self.execute_sql(f"DROP DATABASE {get_database_name(url)} (FORCE)")

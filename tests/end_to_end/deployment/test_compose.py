"""The Compose file as `docker-compose` resolves it, and its services run as local processes."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

import psycopg
import pytest
from redis import AuthenticationError, Redis

from settleq import Client, Workspace
from tests.end_to_end.deployment.common import SEARCH_PATH, find_free_ports, run_documented_block
from tests.support.git import make_repository, run_git
from tests.support.processes import PROJECT_ROOT
from tests.support.servers import PostgresServer, find_program
from tests.support.waiting import wait_until

REDIS_PORT, POSTGRES_PORT, METRICS_PORT = "6379", "5432", "9464"


@pytest.fixture
def env_variables(tmp_path):
    """The variables of the `.env` file that docs/deploying.md tells the reader to create."""
    (tmp_path / "compose").mkdir()
    run_documented_block("Compose", 0, cwd=tmp_path, HOME=tmp_path)
    return dict(line.split("=") for line in (tmp_path / "compose/.env").read_text().split())


@pytest.fixture
def services(env_variables):
    """The resolved service definitions, by name."""
    completed = run_compose_config(env_variables)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)["services"]


def run_compose_config(variables):
    file_options = ["--env-file", os.devnull, "--file", PROJECT_ROOT / "compose/compose.yaml"]
    argv = [find_program("docker-compose"), *file_options, "config", "--format", "json"]
    return subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True)


class LocalServiceRunner:
    """A substitute for the container engine, which rewrites only addresses and mounted paths.

    Volumes are created under `directory`, and `exit_stack` stops the processes.
    """

    def __init__(self, exit_stack, services, directory):
        self._exit_stack = exit_stack
        self._services = services
        self._directory = directory
        self.redis_port, self.postgres_port = find_free_ports(2)
        self.postgres = None

    def start_service(self, service_name):
        """Start one replica of `service_name`, and wait until it is healthy or has completed."""
        service = self._services[service_name]
        (metrics_port,) = find_free_ports(1)

        def localize_value(value):
            return self._localize_value(value, service, metrics_port)

        environment = os.environ | {"PATH": SEARCH_PATH}
        environment |= {
            name: localize_value(value) for name, value in service["environment"].items()
        }
        health_check = list(map(localize_value, service.get("healthcheck", {}).get("test", [])[1:]))

        def is_healthy():
            return (
                subprocess.run(health_check, env=environment, capture_output=True).returncode == 0
            )

        if service_name == "postgres":
            self._start_postgres(service, environment)
            environment["PATH"] += f":{self.postgres.find_tool('psql').parent}"
            assert is_healthy()
            return
        argv = list(map(localize_value, service["command"]))
        if service_name == "migrate":
            subprocess.run(argv, env=environment, check=True)
            return
        if service_name == "redis":
            argv = [find_program("redis-server", "valkey-server"), *argv[1:], "--bind", "127.0.0.1"]
        assert not is_healthy()
        process = self._exit_stack.enter_context(subprocess.Popen(argv, env=environment))
        self._exit_stack.callback(process.kill)
        wait_until(lambda: process.poll() is not None or is_healthy())
        assert process.poll() is None

    def _localize_value(self, value, service, metrics_port):
        """Replace the container paths, hosts and ports in `value` with local ones."""
        for mount in service.get("volumes", []):
            if value == mount["target"]:
                source_directory = self._directory / mount["source"]
                source_directory.mkdir(exist_ok=True)
                return str(source_directory)
        value = re.sub(r"@(redis|postgres):", "@127.0.0.1:", value).replace("0.0.0.0", "127.0.0.1")
        local_ports = {
            REDIS_PORT: self.redis_port,
            POSTGRES_PORT: self.postgres_port,
            METRICS_PORT: metrics_port,
        }
        port_pattern = rf"\b({'|'.join(local_ports)})\b"
        return re.sub(port_pattern, lambda match: str(local_ports[match[0]]), value)

    def _start_postgres(self, service, environment):
        """Initialize and start PostgreSQL, as the image's entry point does on a new volume."""
        server = self.postgres = PostgresServer("-h", "127.0.0.1", "-p", str(self.postgres_port))
        socket_url = f"{server.build_url()}&port={self.postgres_port}"
        server.build_url = lambda: socket_url
        self._exit_stack.push(server)
        options = ["-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync", "--auth-local=trust"]
        options += environment["POSTGRES_INITDB_ARGS"].split()
        assert server.spawn(server.find_tool("initdb"), "-D", server.data, *options).wait() == 0
        server.start()
        for mount in service["volumes"]:
            if Path(mount["target"]).parent.name == "docker-entrypoint-initdb.d":
                argv = [server.find_tool("psql"), "-Xq", "-f", mount["source"], socket_url]
                subprocess.run(argv, env=environment, check=True)


def test_compose_config_fails_when_any_variable_is_missing(env_variables):
    assert sum("PASSWORD" in name for name in env_variables) == 5
    for missing_name in env_variables:
        variables = {name: value for name, value in env_variables.items() if name != missing_name}
        completed = run_compose_config(variables)
        assert completed.returncode != 0
        assert f"required variable {missing_name} is missing" in completed.stderr


def test_services_publish_only_on_loopback_and_have_only_their_own_secrets(services, env_variables):
    ports = [*service.get("ports", []) for service in services.values()]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert not any(port.get("published") for port in services["worker"]["ports"])
    assert services["owner"]["user"] == env_variables["SETTLEQ_USER"]
    secrets = {
        name: value for name, value in env_variables.items() if re.search("PASSWORD|KEYS", name)
    }
    for service_name, expected_suffixes in {
        "migrate": {"ADMIN_PASSWORD"},
        "worker": {"WORKER_PASSWORD", "REDIS_PASSWORD", "OWNER_KEYS"},
        "owner": {"REDIS_PASSWORD", "OWNER_KEYS"},
    }.items():
        definition = json.dumps(services[service_name])
        secret_names = {name for name, value in secrets.items() if value in definition}
        assert secret_names == {f"SETTLEQ_{suffix}" for suffix in expected_suffixes}


def test_services_accept_edit_when_run_as_local_processes(services, env_variables, tmp_path):
    repository = make_repository(Path(env_variables["SETTLEQ_REPOSITORY"]), {"a.txt": "one"})
    dependencies = {name: service.get("depends_on", {}) for name, service in services.items()}
    with ExitStack() as exit_stack:
        runner = LocalServiceRunner(exit_stack, services, tmp_path)
        for service_name in TopologicalSorter(dependencies).static_order():
            for _ in range(services[service_name].get("deploy", {}).get("replicas", 1)):
                runner.start_service(service_name)

        redis_password = env_variables["SETTLEQ_REDIS_PASSWORD"]
        redis_url = f"redis://:{redis_password}@127.0.0.1:{runner.redis_port}/0"
        with Client(redis_url) as client:
            change = Workspace("app", client=client).edit("a.txt", "one", "two")
        wait_until(lambda: run_git(repository, "rev-parse", "settleq/app") == change.commit)
        assert run_git(repository, "show", "settleq/app:a.txt") == "two"

        with Redis.from_url(redis_url, decode_responses=True) as redis:
            redis_config = redis.config_get("appendonly", "maxmemory-policy")
            assert redis_config == {"appendonly": "yes", "maxmemory-policy": "noeviction"}
            assert redis.scard("rq:workers") == 2
        with pytest.raises(AuthenticationError):
            Redis("127.0.0.1", runner.redis_port, retry=None).ping()
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(
                f"postgresql://settleq_worker:wrong@127.0.0.1:{runner.postgres_port}/settleq"
            )
        with psycopg.connect(runner.postgres.build_url()) as connection:
            query = "SELECT DISTINCT usename FROM pg_stat_activity WHERE datname = 'settleq'"
            assert connection.execute(query).fetchall() == [("settleq_worker",)]

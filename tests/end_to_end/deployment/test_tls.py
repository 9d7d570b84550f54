"""`rediss://` URLs, against a real Redis server with TLS."""

import asyncio
import subprocess

import pytest

from settleq import AsyncClient, AsyncWorkspace, Client, SettleqError, Workspace
from tests.end_to_end.deployment.common import find_free_ports
from tests.support.git import make_repository, run_git
from tests.support.servers import RedisServer, find_program

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])


def create_certificate(directory, name):
    """Write the self-signed certificate `name` and its key `name`.key, and return its path."""
    command = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}"
    )
    argv = [find_program("openssl"), *command.split()]
    subprocess.run(argv, cwd=directory, check=True, capture_output=True)
    return directory / name


@pytest.fixture
def redis_server(tmp_path):
    """A Redis server whose `url` uses TLS and trusts the server's certificate."""
    (port,) = find_free_ports(1)
    certificate = create_certificate(tmp_path, "server")
    with RedisServer(
        *("--bind", "127.0.0.1", "--tls-port", str(port), "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate, "--tls-key-file", f"{certificate}.key"),
    ) as server:
        server.url = f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
        yield server


async def edit_with_async_client(redis_url, **client_options):
    async with AsyncClient(redis_url, **client_options) as client:
        return await AsyncWorkspace("app", client=client).edit("a.txt", "two", "three")


def test_worker_owner_and_both_clients_work_over_tls(deployment, tmp_path):
    repository = make_repository(tmp_path / "app", {"a.txt": "one"})
    deployment.start_worker()
    deployment.spawn("-m", "settleq", "owner", repository).wait_for_log("Serving")
    with deployment.create_client() as client:
        workspace = Workspace("app", client=client)
        workspace.edit("a.txt", "one", "two")
        assert workspace.read("a.txt").text == "two"
    change = asyncio.run(edit_with_async_client(deployment.redis_server.url))
    assert run_git(repository, "show", f"{change.commit}:a.txt") == "three"


def test_errors_name_cause_when_certificate_is_untrusted(deployment, tmp_path):
    base_url = deployment.redis_server.url.partition("?")[0]
    redis_url = f"{base_url}?ssl_ca_certs={create_certificate(tmp_path, 'unrelated')}"
    cause = "certificate verify failed"
    for arguments in (["worker"], ["owner", make_repository(tmp_path / "app", {})]):
        completed = deployment.run_cli(*arguments, env={"SETTLEQ_REDIS_URL": redis_url})
        assert completed.returncode == 3
        assert cause in completed.stderr
    with Client(redis_url, timeout=1) as client, pytest.raises(SettleqError, match=cause):
        client.current("app")
    with pytest.raises(SettleqError, match=cause):
        asyncio.run(edit_with_async_client(redis_url, timeout=1))

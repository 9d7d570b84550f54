"""The check of a Redis user's permissions, against real ACL users."""

import inspect
import re
import shlex
import signal
import socket
from importlib.resources import files

import pytest

from settleq import Client, Operation, Unchanged, Workspace, Write
from settleq.broker.connection import connect_redis
from settleq.broker.health import iter_redis_diagnostics
from settleq.broker.keys import RedisKeys
from settleq.broker.permissions import (
    list_missing_permissions,
    list_required_permissions,
)
from tests.support.commands import KEYS as OWNER_KEYS
from tests.support.commands import build_open
from tests.support.git import make_repository

KEYS = RedisKeys("settleq")
REQUIRED_PERMISSIONS = list_required_permissions(KEYS)


def create_user(redis_server, *rules, database=0):
    """Give the user `app` exactly `rules`, and return its URL."""
    redis_server.client.execute_command(
        "ACL", "SETUSER", "app", "reset", "resetchannels", "on", ">secret", *rules
    )
    return f"unix://app:secret@{redis_server.socket}?db={database}"


def list_diagnostics(url, level):
    with connect_redis(url) as redis:
        diagnostics = list(iter_redis_diagnostics(redis, "settleq"))
    return [diagnostic.message for diagnostic in diagnostics if diagnostic.level == level]


def test_list_missing_permissions_finds_each_permission_alone(redis_server):
    for permission in REQUIRED_PERMISSIONS:
        rules = (other.rule for other in REQUIRED_PERMISSIONS if other != permission)
        with connect_redis(create_user(redis_server, *rules)) as redis:
            assert list_missing_permissions(redis, KEYS) == [permission]


@pytest.mark.parametrize("rules", [(), ("-multi",), ("-exec", "-discard")])
def test_list_missing_permissions_runs_no_probed_command(redis_server, rules):
    with connect_redis(create_user(redis_server, "+@all", "~*", "&*", *rules)) as redis:
        redis_server.client.config_resetstat()
        list_missing_permissions(redis, KEYS)
    statistics = redis_server.client.info("commandstats")
    commands = {re.split("[_|]", name)[1] for name in statistics if statistics[name]["calls"]}
    assert commands <= {"auth", "client", "config", "exec", "multi"}


@pytest.mark.parametrize(
    ("rules", "fragment"),
    [
        ("+@all ~*", "cannot use the channels"),
        ("+@all ~rq:* &*", "cannot read and write the keys settleq:"),
        ("+@all -@scripting -time ~* &*", "`ACL SETUSER app +eval +evalsha +time`"),
        ("+@all -publish ~* &*", "The Redis user app cannot run PUBLISH."),
        ("-@all", "cannot run SELECT"),
    ],
)
def test_redis_diagnostics_give_rules_that_resolve_them(redis_server, rules, fragment):
    url = create_user(redis_server, *rules.split(), database=1)
    assert fragment in list_diagnostics(url, "problem")[0]
    for _ in range(4):  # SELECT, MULTI, the other commands, and then their keys and channels.
        for message in list_diagnostics(url, "problem"):
            redis_server.client.execute_command(*shlex.split(message.split("`")[1]))
    assert list_diagnostics(url, "problem") == []


def test_redis_diagnostics_only_warn_when_info_is_denied(redis_server):
    url = create_user(redis_server, "+@all", "-@dangerous", "~*", "&*")
    assert list_diagnostics(url, "problem") == []
    assert "`ACL SETUSER app +info`" in list_diagnostics(url, "warning")[0]


def test_redis_diagnostics_check_the_channels_of_the_selected_database(redis_server):
    url = create_user(redis_server, "+@all", "~*", "&rq:*", "&settleq:*@2", database=1)
    (problem,) = list_diagnostics(url, "problem")
    assert "'&settleq:wake:*@1'" in problem


def test_redis_diagnostics_name_a_replica_instead_of_probing_it(redis_server):
    with socket.create_server(("127.0.0.1", 0)) as primary:
        redis_server.client.replicaof(*primary.getsockname())
        (problem,) = list_diagnostics(redis_server.url, "problem")
    assert "is a replica" in problem


def test_required_permissions_cover_every_script_command():
    scripts = (files("settleq.broker") / "scripts").iterdir()
    source = "".join(script.read_text() for script in scripts)
    commands = re.findall(r"redis\.p?call\(\s*'(\w+)'", source)
    assert set(commands) <= {item.name.partition("|")[0] for item in REQUIRED_PERMISSIONS}


def test_required_permissions_cover_every_key_and_channel_format():
    patterns = {permission.name for permission in REQUIRED_PERMISSIONS}
    for name, member in inspect.getmembers(KEYS):
        if name.startswith("format_"):
            assert member(*"*" * len(inspect.signature(member).parameters)) in patterns
        elif name.endswith("_key"):
            assert member in patterns


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_required_permissions_suffice_for_worker_owner_and_client(deployment, tmp_path):
    rules = (permission.rule for permission in REQUIRED_PERMISSIONS)
    url = deployment.environment["SETTLEQ_REDIS_URL"] = create_user(deployment.redis_server, *rules)
    worker = deployment.start_worker()
    owner = deployment.spawn("-m", "settleq", "owner", make_repository(tmp_path / "app", {"a": ""}))
    owner.wait_for_log("Serving")
    with Client(url, keys=OWNER_KEYS) as client:
        client.send(build_open())
        with Operation.admit(client, "w", "run", Write("a", "")) as operation:
            operation.run(lambda _: Unchanged(None))
        workspace = Workspace("app", client)
        workspace.write("b", "text")
        assert workspace.read("b").text == "text"
    assert deployment.run_cli("status").returncode == 0
    for process in (owner, worker):
        process.send_signal(signal.SIGTERM)
        process.wait(30)
    denials = {entry["object"] for entry in deployment.redis.acl_log()}
    # redis-py and RQ name their connections if they can.
    assert {name for name in denials if not name.startswith("client")} == set()

from contextlib import closing
from unittest.mock import Mock

import pytest

from settleq.admin.diagnostics import iter_check_results
from settleq.broker.health import iter_redis_diagnostics
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.schema import migrate_schema
from tests.support.servers import PostgresServer

sqlite_only = pytest.mark.parametrize("dialect", ["sqlite"])


def fetch_diagnostic_messages(database):
    with database.begin_read() as (connection, _):
        return " ".join(diagnostic.message for diagnostic in database.iter_diagnostics(connection))


@sqlite_only
def test_checks_cover_every_area_when_redis_is_unreachable(settings, redis_server):
    redis_server.stop()
    assert [(result.area, result.level) for result in iter_check_results(settings)] == [
        ("schema", "ok"),
        ("database", "ok"),
        ("redis", "problem"),
        ("owner keys", "ok"),
        ("artifact keys", "ok"),
        ("git", "ok"),
    ]


@pytest.mark.parametrize(
    ("info", "level", "hint"),
    [
        pytest.param({"redis_version": "6.0.16"}, "problem", "Upgrade", id="old-version"),
        pytest.param({"cluster_enabled": 1}, "problem", "single server", id="cluster"),
        pytest.param({"role": "slave"}, "problem", "primary", id="replica"),
        pytest.param({"maxmemory_policy": "volatile-lru"}, "problem", "noeviction", id="eviction"),
        pytest.param({"aof_enabled": 0}, "warning", "appendonly", id="no-persistence"),
    ],
)
def test_redis_diagnostics_report_unsafe_settings(redis_server, info, level, hint):
    redis = redis_server.client
    redis.info = Mock(return_value=redis.info() | {"aof_enabled": 1} | info)
    unsafe_setting, no_worker = iter_redis_diagnostics(redis, "settleq")
    assert unsafe_setting.level == level
    assert hint in unsafe_setting.message
    assert "Run `settleq worker`" in no_worker.message


@sqlite_only
def test_sqlite_diagnostics_report_unsafe_settings(ledger):
    assert fetch_diagnostic_messages(ledger.database) == ""
    ledger.database.close()
    ledger.execute_sql("PRAGMA journal_mode = DELETE")
    ledger.database.path.chmod(0o644)
    messages = fetch_diagnostic_messages(ledger.database)
    assert "settleq migrate" in messages
    assert "chmod 600" in messages


def test_postgresql_diagnostics_report_unsafe_settings():
    with PostgresServer("-c", "fsync=off", "-c", "full_page_writes=off") as server:
        with closing(connect_database(server.build_url())) as database:
            migrate_schema(database)
            messages = fetch_diagnostic_messages(database)
        for fragment in ("fsync off", "full_page_writes off", "Run workers as settleq_worker"):
            assert fragment in messages

        server.stop()
        (server.data / "standby.signal").touch()
        server.start()
        with closing(connect_database(server.build_url())) as database:
            assert "Use the primary" in fetch_diagnostic_messages(database)

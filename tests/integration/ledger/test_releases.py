"""Backward compatibility with the database fixtures that `releases/write.py` wrote."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import psycopg
import pytest
from packaging.version import Version

from settleq import Client
from settleq.admin.dead_letters import DeadLetterSelection
from settleq.admin.replay import open_replay
from settleq.core import facts
from settleq.ledger.audit.verify import verify_ledger
from settleq.ledger.key_rotation import register_artifact_key
from settleq.ledger.schema import validate_schema
from settleq.local_stack import LocalStack
from settleq.settings import Settings
from tests.support.commands import (
    build_admit,
    build_get,
    build_open,
    build_upload,
    build_uploaded_admission,
)
from tests.support.deployment import parse_json_lines
from tests.support.ledger import LedgerHarness, build_settlement, erase_subjects, send_and_summarize

RELEASE_DIRECTORIES = sorted(
    (path.parent for path in Path(__file__).with_name("releases").glob("*/sqlite.sql")),
    key=lambda directory: Version(directory.name),
)


def restore_dump(url, sql_script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(sql_script)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(sql_script)


@pytest.mark.parametrize("directory", RELEASE_DIRECTORIES, ids=lambda directory: directory.name)
def test_released_database_verifies_and_accepts_commands(
    directory, dialect, database_url, monkeypatch
):
    restore_dump(database_url, (directory / f"{dialect}.sql").read_text("utf-8"))
    manifest, *exchanges = parse_json_lines((directory / f"{dialect}.jsonl").read_text())
    ledger = LedgerHarness(database_url, manifest["owner_keys"], manifest["artifact_keys"])
    with closing(ledger):
        validate_schema(ledger.database)
        assert register_artifact_key(ledger.database) == []
        (result,) = verify_ledger(ledger.database)
        assert (result.findings, result.unchecked_count) == ([], 0)
        for exchange in exchanges:
            command, expected_reply = exchange["command"], exchange["reply"]
            reply = ledger.send(command)
            # A later release may add fields to a reply.
            assert {key: reply.get(key) for key in expected_reply} == expected_reply
            assert reply["adopted"] == (command["type"] != "get")
        entries = ledger.list_log_entries()
        assert [entry["id"] for entry in entries] == manifest["facts"]
        dead_letter_ids = [dead_letter.id for dead_letter in ledger.list_dead_letters()]
        assert dead_letter_ids == manifest["dead_letters"]
        if directory == RELEASE_DIRECTORIES[-1]:
            event_tags = {event_type.__struct_config__.tag for event_type in get_args(facts.Event)}
            assert {entry["type"] for entry in entries} == event_tags

        ledger.send_batch(build_admit("new"), *build_uploaded_admission("uploaded", b"chunk"))
        for operation_id in ("parked", "first", "second", "new", "uploaded"):
            assert send_and_summarize(ledger, build_settlement(ledger, operation_id)) == ["settled"]
        unopened_workspace_ids = "later", "sealed-later"
        ledger.send_batch(*map(build_open, unopened_workspace_ids))
        monkeypatch.setenv("SETTLEQ_OWNER_KEYS", manifest["owner_keys"])
        monkeypatch.setenv("SETTLEQ_ARTIFACT_KEYS", manifest["artifact_keys"])
        selection = DeadLetterSelection(ids=tuple(dead_letter_ids))
        with open_replay(Settings(database_url=database_url), selection) as replay:
            list(replay.iter_outcomes())
        queries = (build_get("early", workspace_id) for workspace_id in unopened_workspace_ids)
        assert send_and_summarize(ledger, *queries) == ["admitted"] * 2
        erase_subjects(ledger, "sealed", "uploaded")
        assert ledger.verify() == []


def test_local_stack_migrates_home_of_first_release(tmp_path, monkeypatch):
    directory = RELEASE_DIRECTORIES[0]
    manifest = parse_json_lines((directory / "sqlite.jsonl").read_text())[0]
    monkeypatch.setenv("SETTLEQ_ARTIFACT_KEYS", manifest["artifact_keys"])
    stack = LocalStack(tmp_path / "home")
    stack.home.path.mkdir()
    restore_dump(stack.settings.database_url, (directory / "sqlite.sql").read_text("utf-8"))
    with stack, Client.from_settings(stack.settings) as client:
        assert not client.send(build_upload("new", b"chunk")).adopted

"""Write the database fixtures of the current release.

Run `python -m tests.integration.ledger.releases.write` once for each release. The fixtures
represent users' databases, so those of a published release are never regenerated.
`test_releases.py` uses the same operation and workspace ids for every release, so they must not
change.
"""

import json
import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from settleq.ledger.key_rotation import register_artifact_key
from tests.support.commands import (
    KEYS,
    build_admit,
    build_admit_stored,
    build_cancel,
    build_command,
    build_get,
    build_open,
    build_settle,
    build_store,
    build_transition,
    compute_proof,
    make_object_id,
)
from tests.support.ledger import LedgerHarness, erase_subjects, make_artifact_key, use_artifact_keys
from tests.support.servers import PostgresServer

ARTIFACT_KEY = make_artifact_key("fixture")


def populate_ledger(ledger):
    """Record every type of fact in `ledger`, and return the commands that were accepted."""
    accepted_commands = []

    def send_command(command):
        reply = ledger.send(command)
        assert reply["status"] != "rejected", reply
        accepted_commands.append(command)
        return reply

    def admit_and_settle(operation_id, result=None, kind="successor", **fields):
        admitted = send_command(build_admit(operation_id, **fields))
        send_command(build_settle(operation_id, admitted, kind=kind, result=result))

    def admit_and_recover(operation_id, actor, reason):
        admitted, kind = send_command(build_admit(operation_id)), "operation_failed_no_effect"
        reason_digest = sha256(reason.encode()).hexdigest()
        proof = compute_proof(
            "recovery", actor, reason_digest, kind, "w", operation_id, admitted["dispatch"]
        )
        recovery_fields = {"recovery": {"actor": actor, "reason": reason}, "proof": proof}
        send_command(build_settle(operation_id, admitted, kind=kind) | recovery_fields)

    def send_transition(action, transition_id):
        send_command(build_transition(action, transition_id, "run"))

    def send_move(kind, tree, *signed_lines, **fields):
        head, commit = ledger.send(build_get())["head"], make_object_id(kind)
        proof = compute_proof(kind, "w", kind, head["event"], commit, tree, *signed_lines)
        fields |= {"head": head, "commit": commit, "tree": tree, "proof": proof}
        send_command(build_command(kind, "w", operation=kind, **fields))

    send_command(build_open())
    send_transition("open", "start")
    admit_and_settle("plain", {"text": "é\0😀", "numbers": [1, 1.5, 2**63]}, episode="run")
    send_transition("checkpoint", "middle")
    send_transition("open", "refused")
    send_transition("close", "end")
    admit_and_settle("erased", "a leak")
    erase_subjects(ledger, "erased")
    ledger.send_batch(b"not a command \xff", build_admit("early", "later"))

    use_artifact_keys(ledger, ARTIFACT_KEY)
    register_artifact_key(ledger.database)
    reference = send_command(build_store("upload"))["stored"]
    admitted = send_command(build_admit_stored("sealed", reference))
    send_command(build_settle("sealed", admitted, result="sealed result"))
    admit_and_settle("unchanged", kind="no_workspace_change")
    admit_and_recover("recovered", "operator", "The owner crashed")
    send_command(build_command("pause", "w", operation="pause", lock=sha256(b"token").hexdigest()))
    send_command(build_command("unpause", "w", operation="pause", token="token"))
    old_head = ledger.send(build_get())["head"]
    send_move("rewind", make_object_id("t"), "1", revision=1)
    send_move("undo", old_head["tree"])
    send_move("rebase", make_object_id("elsewhere"))
    send_command(build_admit("stale", base=old_head))
    for operation_id in ("parked", "first", "withdrawn"):
        send_command(build_admit(operation_id))
    send_command(build_admit("second", deadline="2999-01-01T00:00:00Z"))
    send_command(build_cancel("withdrawn"))
    send_command(build_cancel("parked"))
    ledger.send(build_admit("early", "sealed-later"))
    return accepted_commands


def write_fixture(output_directory, dialect, url, dump_database):
    """Populate the database at `url`, and write its SQL dump and its expected replies."""
    with closing(LedgerHarness(url)) as ledger:
        commands = populate_ledger(ledger)
        operation_ids = dict.fromkeys(
            command["operation"] for command in commands if "operation" in command
        )
        commands += [build_get(), build_get(revision=2), build_get(episode="run")]
        commands += [build_get(operation_id, input=True) for operation_id in operation_ids]
        manifest = {
            "owner_keys": KEYS,
            "artifact_keys": ARTIFACT_KEY,
            "facts": [entry["id"] for entry in ledger.list_log_entries()],
            "dead_letters": [dead_letter.id for dead_letter in ledger.list_dead_letters()],
        }
        exchanges = [{"command": command, "reply": ledger.send(command)} for command in commands]
    json_lines = "".join(json.dumps(record) + "\n" for record in [manifest, *exchanges])
    (output_directory / f"{dialect}.jsonl").write_text(json_lines)
    (output_directory / f"{dialect}.sql").write_text(dump_database(), "utf-8")


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        return "\n".join(connection.iterdump()) + "\n"


def dump_postgresql(server):
    """Dump `server` without comments and psql meta-commands, so that any client can load it."""
    options = "--no-owner", "--no-privileges", "--inserts"
    dump = subprocess.check_output(
        [server.find_tool("pg_dump"), *options, server.build_url()], text=True
    )
    return re.sub(r"(?m)^(--.*|\\.*|)\n", "", dump)


def main():
    output_directory = Path(__file__).with_name(version("settleq"))
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "ledger.db")
        write_fixture(output_directory, "sqlite", f"sqlite:///{path}", lambda: dump_sqlite(path))
    with PostgresServer() as server:
        write_fixture(
            output_directory, "postgresql", server.build_url(), lambda: dump_postgresql(server)
        )


if __name__ == "__main__":
    main()

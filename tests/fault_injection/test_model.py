"""The ledger's replies match the model's, however commands are repeated, delayed and batched.

One ledger applies each command in its own transaction, and is compared with the model. A second
applies the same bytes in batches. They share a store id and a clock, so even their opaque ids must
be equal.
"""

import os
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from itertools import batched
from random import Random

import pytest

from settleq.ledger import tables
from tests.fault_injection.model import MOVE_KINDS, Model, match_reply
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_move,
    build_open,
    build_pause,
    build_settle,
    build_transition,
    build_unpause,
    make_object_id,
)
from tests.support.ledger import (
    NOT_ADMITTED,
    LedgerHarness,
    dump_tables,
    summarize_reply,
    sweep_all,
)

IS_LONG_CAMPAIGN = os.environ.get("CAMPAIGN") == "long"
EXAMPLE_COUNT = 150 if IS_LONG_CAMPAIGN else 10
START_TIME = 2_000_000_000
DATA_TABLES = [name for name in tables.metadata.tables if name not in ("store", "checksums")]
DUMMY_HEAD = {"epoch": 1, "revision": 1, "event": "none", "commit": "0" * 40, "tree": "0" * 40}
# In these and the other arguments of `random.choice`, repetition is a weight.
EPISODE_ACTIONS = ("open", "resume", "checkpoint", *("detach",) * 2, "close", *("recover",) * 2)
OUTCOME_KINDS = ("successor",) * 3 + ("no_workspace_change", "operation_failed_no_effect")
REQUIRED_REPLY_SUMMARIES = {
    *("opened", "current", "past", "unknown", "waiting", "admitted", "settled", "paused"),
    *("unpaused", "moved", "episode", "already_closed"),
    *(f"{status} adopted" for status in ("opened", "waiting", "settled", "unpaused", "moved")),
    *(f"refused {code}" for code in ("stale_base", "busy", "expired", "cancelled", "no_offer")),
    *(f"refused {code}" for code in ("episode_closed", "bad_transition", "still_alive")),
    *(f"rejected {code}" for code in ("conflict", "bad_proof", "mismatch", "not_admitted")),
    *(f"rejected {code}" for code in ("unknown_workspace", "unknown_episode", "result_limit")),
}


class CommandGenerator:
    """The generator of one random, usually valid command, from state that a producer can read."""

    def __init__(self, simulation):
        self.simulation = simulation
        self.random = simulation.random
        self.workspace_id = self.random.choice("wwwwwx")
        self.current = self.send_get()

    def send_get(self, operation_id=None, **fields):
        command = build_get(operation_id, self.workspace_id, **fields)
        reply = self.simulation.send_and_compare(command)
        if reply.get("code") == "expired":  # This read may have recorded the expiry.
            self.simulation.batch_backlog.append((command, reply))
        return reply

    def sample_fields(self, probability, **fields):
        """Keep each of `fields` independently with `probability`."""
        return {name: value for name, value in fields.items() if self.random.random() < probability}

    def sample_wrong_secret(self):
        return self.sample_fields(0.08, secret="forged")

    def sample_deadline(self):
        # Half seconds avoid `deadline == now`, for which the protocol specifies no result.
        timestamp = self.simulation.model.now + self.random.choice([-0.5, 5.5, 5.5, 50.5, 5000.5])
        return self.sample_fields(0.35, deadline=datetime.fromtimestamp(timestamp, UTC).isoformat())

    def choose_recent_id(self):
        return f"op{max(0, self.simulation.id_count - self.random.randrange(-1, 7))}"

    def choose_new_id(self):
        self.simulation.id_count += 1
        is_reused = self.random.random() < 0.08
        return self.choose_recent_id() if is_reused else f"op{self.simulation.id_count}"

    def choose_holder_id(self):
        holder_id = self.current.get("reserved_by")
        return holder_id if holder_id and self.random.random() < 0.9 else self.choose_recent_id()

    def choose_past_head(self):
        head_revision = self.current.get("head", DUMMY_HEAD)["revision"]
        return self.send_get(revision=self.random.randint(1, head_revision)).get("head", DUMMY_HEAD)

    def choose_head(self):
        is_current = self.random.random() < 0.8
        return self.current.get("head", DUMMY_HEAD) if is_current else self.choose_past_head()

    def generate_open(self):
        fields = self.sample_wrong_secret() | self.sample_fields(0.2, repository="b")
        return build_open(self.workspace_id, **fields)

    def generate_admit(self):
        fields = self.sample_deadline()
        fields |= self.sample_fields(0.2, base=self.choose_head(), max_result_bytes=1024)
        fields |= self.sample_fields(0.35, episode=self.random.choice("eef"))
        fields |= self.sample_fields(0.03, profile=NOT_ADMITTED["profile"])
        return build_admit(self.choose_new_id(), self.workspace_id, **fields)

    def generate_pause(self):
        return build_pause(self.choose_new_id(), self.workspace_id, **self.sample_deadline())

    def generate_release(self):
        """Generate an `unpause` for a pause or else a `settle`, and rarely the wrong one."""
        operation_id = self.choose_holder_id()
        reply = self.send_get(operation_id)
        if (reply["status"] == "paused") == (self.random.random() < 0.95):
            return self.generate_unpause(operation_id, reply)
        return self.generate_settle(operation_id, reply if "paths" in reply else NOT_ADMITTED)

    def generate_unpause(self, operation_id, reply):
        dispatch = self.random.choice([reply.get("dispatch")] * 3 + ["other"])
        fields = self.sample_fields(0.3, dispatch=dispatch)
        fields = fields or self.sample_fields(0.1, token="other")
        fields |= self.sample_wrong_secret()
        return build_unpause(operation_id, self.workspace_id, **fields)

    def generate_settle(self, operation_id, admitted):
        mismatched_fields = {
            "dispatch": "other",
            "parent": "1" * 40,
            "paths": ["b.txt"],
            "commit": admitted["base"]["commit"],
            "tree": admitted["base"].get("tree", "1" * 40),
            "profile": NOT_ADMITTED["profile"],
        }
        fields = self.sample_fields(0.03, **mismatched_fields) | self.sample_wrong_secret()
        results = [None, 1, 1.0, True, {"n": 1}, "x" * 1022, "x" * 1023, "x" * 1023]
        fields |= {"result": self.random.choice(results), "kind": self.random.choice(OUTCOME_KINDS)}
        return build_settle(operation_id, admitted, self.workspace_id, **fields)

    def generate_cancel(self):
        return build_cancel(self.choose_recent_id(), self.workspace_id)

    def generate_move(self):
        kind, target_head = self.random.choice(("rewind", *MOVE_KINDS)), self.choose_past_head()
        fields = self.sample_wrong_secret()
        fields |= self.sample_fields(0.7, token=f"key-{self.choose_holder_id()}")
        if undo_revision := self.current.get("undo"):
            kind = self.random.choice([kind, "undo"])
            target_head = self.send_get(revision=undo_revision)["head"]
        if kind == "rewind":
            fields["revision"] = target_head["revision"]
        tree = self.random.choice([target_head["tree"]] * 8 + [make_object_id("other")])
        operation_id, head = self.choose_new_id(), self.choose_head()
        return build_move(kind, operation_id, head, tree, self.workspace_id, **fields)

    def generate_transition(self):
        fields = self.sample_fields(0.2, labels={"task": self.random.choice("st")})
        action = self.random.choice(EPISODE_ACTIONS)
        if action == "recover":
            fields |= self.sample_fields(0.6, older_than=self.random.choice([5, 55]))
        episode_id, transition_id = self.random.choice("eef"), self.choose_new_id()
        return build_transition(action, transition_id, episode_id, self.workspace_id, **fields)

    def generate_get(self):
        selector = self.random.choice(
            [
                {},
                {"operation": self.choose_recent_id()},
                {"operation": self.choose_recent_id(), "input": True},
                {"holder": True},
                {"revision": self.random.randint(1, 6)},
                {"episode": self.random.choice("ef")},
            ]
        )
        return build_get(workspace=self.workspace_id, **selector)

    def generate_duplicate(self):
        """Repeat a delivered command with its keys reversed, and sometimes with changed fields."""
        window_size = self.random.choice([3, 10, 1000])
        command = self.random.choice(self.simulation.delivered_commands[-window_size:])
        fields = {}
        if command["type"] in ("admit", "pause"):
            fields = self.sample_deadline()
            fields |= self.sample_fields(0.15, actor=self.random.choice([None, "b"]))
        elif command["type"] == "settle":
            fields = self.sample_fields(0.2, result=self.random.choice([1, 1.0]), proof="0" * 64)
        return dict(reversed((command | fields).items()))

    WEIGHTED_METHODS = (
        *(generate_admit, generate_release, generate_duplicate) * 4,
        *(generate_move, generate_transition) * 3,
        *(generate_release,) * 2,
        *(generate_open, generate_pause, generate_cancel, generate_get),
    )


class Simulation:
    """One random example on two emptied ledgers. It adds each reply's summary to `reply_counts`."""

    def __init__(self, unbatched_ledger, batched_ledger, reply_counts, seed):
        self.unbatched_ledger = unbatched_ledger
        self.batched_ledger = batched_ledger
        self.reply_counts = reply_counts
        self.random = Random(seed)
        self.model = Model(START_TIME)
        self.id_count = 0
        self.delivered_commands = []
        self.delayed_commands = []
        self.batch_backlog = []
        """The commands that `batched_ledger` has yet to apply, each with its expected reply."""
        for ledger in (unbatched_ledger, batched_ledger):
            use_model_clock(ledger, self.model)
            for table_name, rows in dump_tables(ledger, *DATA_TABLES).items():
                if rows:
                    ledger.execute_unchecked_sql(f"DELETE FROM {table_name}")

    def run_example(self):
        self.deliver_command(build_open())
        self.deliver_command(build_transition("open"))
        steps = [self.send_random_commands, self.send_and_flush, self.send_and_advance_clock]
        for _ in range(12):
            self.random.choice(steps)()
        self.assert_final_state()

    def send_and_compare(self, command):
        """Send `command` to the unbatched ledger and to the model, and return the reply."""
        reply, expected = self.unbatched_ledger.send(command), self.model.apply_command(command)
        assert match_reply(expected, reply), f"\n{command}\ngot {reply}\nexpected {expected}"
        self.reply_counts[summarize_reply(reply)] += 1
        return reply

    def deliver_command(self, command):
        self.delivered_commands.append(command)
        self.batch_backlog.append((command, self.send_and_compare(command)))

    def flush_backlog(self, batch_size=1000):
        for batch in batched(self.batch_backlog, batch_size, strict=False):
            commands, expected_replies = zip(*batch, strict=True)
            assert self.batched_ledger.send_batch(*commands) == list(expected_replies)
        self.batch_backlog.clear()

    def send_random_commands(self, command_count=None):
        random, delayed_commands = self.random, self.delayed_commands
        for _ in range(command_count or random.randint(4, 20)):
            generate_command = random.choice(CommandGenerator.WEIGHTED_METHODS)
            command = generate_command(CommandGenerator(self))
            if random.random() < 0.12:
                delayed_commands.append(command)
            else:
                self.deliver_command(command)
            if delayed_commands and random.random() < 0.12:
                self.deliver_command(delayed_commands.pop(random.randrange(len(delayed_commands))))

    def send_and_flush(self):
        self.send_random_commands(12)
        self.flush_backlog(self.random.choice([2, 3, 7, 1000]))

    def send_and_advance_clock(self):
        self.send_random_commands(6)
        self.flush_backlog()
        self.model.now += self.random.choice([10, 100, 2010])
        if self.random.random() < 0.5:
            self.model.sweep_waiters()
            expected_wake_ups = sorted(sweep_all(self.unbatched_ledger))
            assert sorted(sweep_all(self.batched_ledger)) == expected_wake_ups

    def assert_final_state(self):
        for workspace_id, workspace in self.model.workspaces.items():
            for operation_id in (None, *workspace.operations):
                self.deliver_command(build_get(operation_id, workspace_id))
        self.flush_backlog()
        batched_rows = dump_tables(self.batched_ledger, *DATA_TABLES)
        unbatched_rows = dump_tables(self.unbatched_ledger, *DATA_TABLES)
        assert strip_timestamps(batched_rows) == strip_timestamps(unbatched_rows)
        assert self.batched_ledger.verify() == []
        for table in tables.PROJECTIONS:
            self.batched_ledger.execute_sql(f"DELETE FROM {table.name}")
        assert self.batched_ledger.rebuild() == []
        assert dump_tables(self.batched_ledger, *DATA_TABLES) == batched_rows


def strip_timestamps(rows_by_table):
    """Drop the times of dead letters, because those of one batch are a microsecond apart."""
    columns = tables.dead_letters.c.keys()
    rows = [dict(zip(columns, row, strict=True)) for row in rows_by_table["dead_letters"]]
    summaries = {(row["id"], row["code"], row["count"], row["resolved_at"] is None) for row in rows}
    return rows_by_table | {"dead_letters": summaries}


def use_model_clock(ledger, model):
    """Make every transaction of `ledger` read its time from `model.now`."""
    database = ledger.database

    def start_transaction(*arguments, **options):
        transaction_start = type(database).start_transaction(database, *arguments, **options)
        return transaction_start._replace(clock=lambda: model.now * 1_000_000)

    database.start_transaction = start_transaction


@pytest.mark.timeout(1800 if IS_LONG_CAMPAIGN else 180)
def test_ledger_matches_model_for_any_batching(ledger, tmp_path):
    reply_counts = Counter()
    store_id = ledger.execute_sql("SELECT id FROM store")[0].id
    with closing(LedgerHarness(f"sqlite:///{tmp_path}/unbatched.db")) as unbatched_ledger:
        unbatched_ledger.execute_unchecked_sql("UPDATE store SET id = :id", id=store_id)
        for seed in range(EXAMPLE_COUNT):
            Simulation(unbatched_ledger, ledger, reply_counts, seed).run_example()
    print(EXAMPLE_COUNT, "examples and", reply_counts.total(), "replies")
    assert REQUIRED_REPLY_SUMMARIES - reply_counts.keys() == set()

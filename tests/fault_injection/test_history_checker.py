"""The history checker reports each mutation of a valid history, through the expected check."""

import pytest

from tests.fault_injection.history_checker import CHECKS, Branch, Call, History, find_violations
from tests.support.commands import (
    build_admit,
    build_cancel,
    build_get,
    build_open,
    build_settle,
    convert_to_json,
    make_object_id,
)

pytestmark = pytest.mark.parametrize("dialect", ["sqlite"])


@pytest.fixture
def history(ledger):
    """`a` and `b` commit, `c` fails, `d` is cancelled as it waits, and `e` follows the faults."""
    calls = []

    def send_command(command):
        calls.append(Call(len(calls), len(calls) + 0.5, command, ledger.send(command)))
        return calls[-1].reply

    def settle_operation(operation_id, **options):
        admitted = send_command(build_get(operation_id))
        send_command(build_settle(operation_id, admitted, result=operation_id, **options))

    ledger.send(build_open())
    for command in (*map(build_admit, "abcd"), build_cancel("d")):
        send_command(command)
    settle_operation("a")
    settle_operation("b")
    settle_operation("c", kind="operation_failed_no_effect")
    send_command(build_admit("a"))
    faults_end_time = len(calls)
    send_command(build_admit("e"))
    settle_operation("e")
    commits = [
        (
            make_object_id("commit", "w", operation_id),
            make_object_id("tree", "w", operation_id),
            operation_id,
        )
        for operation_id in "abe"
    ]
    return History(
        calls,
        logs={"w": convert_to_json(ledger.list_log_entries())},
        branches={"w": Branch(commits, file_lines=list("abe"))},
        dead_letter_codes=[],
        faults_end_time=faults_end_time,
    )


class HistoryEditor:
    """Mutations of `history`, whose only workspace is `w`."""

    def __init__(self, history):
        self.history = history
        self.branch = history.branches["w"]
        self._log = history.logs["w"]

    def get_fact(self, fact_type, operation_id):
        return next(
            fact
            for fact in self._log
            if (fact["type"], fact.get("operation")) == (fact_type, operation_id)
        )

    def get_call(self, command_type, operation_id):
        return next(
            call
            for call in self.history.calls
            if (call.command["type"], call.command["operation"]) == (command_type, operation_id)
        )

    def delete_fact(self, fact_type, operation_id):
        self._log.remove(self.get_fact(fact_type, operation_id))

    def swap_facts(self, first_key, second_key):
        log = self._log
        i, j = log.index(self.get_fact(*first_key)), log.index(self.get_fact(*second_key))
        log[i], log[j] = log[j], log[i]

    def duplicate_fact(self, fact_type, operation_id, **changes):
        self._log.append(self.get_fact(fact_type, operation_id) | changes)

    def append_call(self, command, **reply):
        """Append a call that starts after all the others have ended."""
        self.history.calls.append(Call(100, 101, command, {"adopted": True} | reply))

    def duplicate_call(self, command_type, operation_id):
        call = self.get_call(command_type, operation_id)
        self.append_call(call.command, **call.reply)

    def delay_faults_end(self):
        self.history.faults_end_time += 1


MUTATIONS = {
    "check_mutual_exclusion": [
        ("granted while", lambda editor: editor.swap_facts(("settled", "a"), ("admitted", "b"))),
        ("without the reservation", lambda editor: editor.delete_fact("admitted", "b")),
        (
            "without the reservation",
            lambda editor: editor.get_fact("settled", "a").update(dispatch="other"),
        ),
    ],
    "check_fifo_order": [
        ("out of order", lambda editor: editor.swap_facts(("requested", "b"), ("requested", "c"))),
    ],
    "check_operation_stages": [
        ("2 facts of the stage end", lambda editor: editor.duplicate_fact("settled", "a")),
        (
            "2 facts of the stage end",
            lambda editor: editor.duplicate_fact("refused", "d", operation="a"),
        ),
        ("2 facts of the stage grant", lambda editor: editor.duplicate_fact("admitted", "a")),
        ("no terminal fact", lambda editor: editor.delete_fact("settled", "e")),
    ],
    "check_head_continuity": [
        ("have a gap", lambda editor: editor.delete_fact("refused", "d")),
        (
            "is not the head",
            lambda editor: editor.get_fact("settled", "b")["outcome"].update(parent="other"),
        ),
        (
            "unexpected head",
            lambda editor: editor.get_fact("settled", "e")["head"].update(revision=5),
        ),
        (
            "unexpected head",
            lambda editor: editor.get_fact("settled", "c")["head"].update(commit="other"),
        ),
    ],
    "check_replies_match_ledger": [
        ("settled, but not in", lambda editor: editor.delete_fact("settled", "e")),
        ("refused, but not in", lambda editor: editor.delete_fact("refused", "d")),
        ("admitted, but not in", lambda editor: editor.delete_fact("admitted", "e")),
        (
            "waiting, but not in",
            lambda editor: editor.append_call(build_admit("z"), status="waiting"),
        ),
        (
            "changed, but not in",
            lambda editor: editor.append_call(build_admit("d"), status="changed"),
        ),
        (
            "wrong dispatch",
            lambda editor: editor.get_call("admit", "a").reply.update(dispatch="other"),
        ),
        ("wrong base", lambda editor: editor.get_call("get", "b").reply["base"].update(revision=1)),
        ("wrong code", lambda editor: editor.get_call("cancel", "d").reply.update(code="busy")),
        (
            "wrong kind",
            lambda editor: editor.get_call("settle", "c").reply.update(kind="successor"),
        ),
        (
            "wrong kind",
            lambda editor: editor.append_call(build_admit("a"), status="failed", kind="failure"),
        ),
        (
            "wrong commit",
            lambda editor: editor.append_call(build_admit("a"), status="changed", kind="successor"),
        ),
        (
            "wrong committed_successor",
            lambda editor: editor.get_call("settle", "a").reply.update(committed_successor=None),
        ),
    ],
    "check_ledger_matches_commands": [
        ("no client sent", lambda editor: editor.duplicate_fact("refused", "d", operation="z")),
        (
            "outcome differs",
            lambda editor: editor.get_fact("settled", "a")["outcome"].update(tree="other"),
        ),
        ("result differs", lambda editor: editor.get_call("settle", "a").reply.update(result="b")),
    ],
    "check_duplicates_adopt": [
        ("2 deliveries of admit", lambda editor: editor.duplicate_call("admit", "a")),
        ("2 deliveries of settle", lambda editor: editor.duplicate_call("settle", "a")),
    ],
    "check_no_stale_replies": [
        ("stale status admitted", lambda editor: editor.duplicate_call("get", "a")),
        ("stale status waiting", lambda editor: editor.duplicate_call("admit", "b")),
        (
            "stale status unknown",
            lambda editor: editor.append_call(build_get("e"), status="unknown"),
        ),
    ],
    "check_branch_matches_ledger": [
        ("commits are not", lambda editor: editor.branch.commits.pop()),
        ("commits are not", lambda editor: editor.branch.commits.append(("commit", "tree", "c"))),
        ("each accepted edit once", lambda editor: editor.branch.file_lines.append("e")),
        ("each accepted edit once", lambda editor: editor.branch.file_lines.remove("a")),
    ],
    "check_no_rejections": [
        ("a dead letter", lambda editor: editor.history.dead_letter_codes.append("poison")),
        (
            "was rejected",
            lambda editor: editor.append_call(build_get("a"), status="rejected", code="corrupt"),
        ),
    ],
    "check_progress_after_faults": [
        ("no new change", HistoryEditor.delay_faults_end),
    ],
}
"""For each check, pairs of an expected message fragment and the mutation that must cause it."""


def test_checker_accepts_valid_history(history):
    assert find_violations(history) == {}


def test_mutations_cover_every_check(dialect):
    assert list(MUTATIONS) == [check.__name__ for check in CHECKS]


@pytest.mark.parametrize(
    ("check_name", "expected_fragment", "mutate"),
    [(check_name, *case) for check_name, cases in MUTATIONS.items() for case in cases],
)
def test_checker_reports_mutated_history(history, check_name, expected_fragment, mutate):
    mutate(HistoryEditor(history))
    assert expected_fragment in " ".join(find_violations(history).get(check_name, []))

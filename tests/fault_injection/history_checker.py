"""Checks of the clients' replies against the fact log and Git, with none of the product's code.

Each `check_` function yields one message for each violation that it finds in a `History`.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from functools import cached_property
from itertools import accumulate, islice, pairwise
from math import inf

import msgspec

TERMINAL_STATUSES = ("settled", "refused")
_STAGES_BY_FACT_TYPE = frozendict(
    requested="request", admitted="grant", settled="end", refused="end"
)
_MAX_VIOLATIONS_PER_CHECK = 5


class Call(msgspec.Struct, gc=False):
    """A command and its reply. The times are from a clock that all processes share."""

    start_time: float
    end_time: float
    command: dict
    reply: dict

    @property
    def subject(self):
        """The workspace id and the operation id."""
        return self.command["workspace"], self.command["operation"]


class Branch(msgspec.Struct):
    """The branch that a Git owner has published."""

    commits: list[tuple[str, str, str]]
    """The commit id, tree id and operation id of each commit after the baseline, oldest first."""
    file_lines: list[str]
    """Each edit appends its operation id to one file, which exposes a lost or repeated edit."""


class History(msgspec.Struct, dict=True):
    """The observations of one run. `logs` and `branches` are keyed by workspace id."""

    calls: list[Call]
    logs: dict[str, list[dict]]
    branches: dict[str, Branch]
    dead_letter_codes: list[str]
    faults_end_time: float

    @cached_property
    def operation_histories(self):
        """The first fact of each stage of each operation, as `{subject: {stage: fact}}`."""
        histories = defaultdict(dict)
        for workspace_id, fact in self.iter_facts():
            if "operation" in fact:
                stage = _STAGES_BY_FACT_TYPE.get(fact["type"], fact["type"])
                histories[workspace_id, fact["operation"]].setdefault(stage, fact)
        return dict(histories)

    def get_stage_facts(self, subject):
        """Return `{stage: fact}` for `subject`, which is empty if the ledger has no fact of it."""
        return self.operation_histories.get(subject, {})

    def iter_facts(self):
        return ((workspace_id, fact) for workspace_id, log in self.logs.items() for fact in log)


def check_mutual_exclusion(history):
    for workspace_id, log in history.logs.items():
        grant = None
        for fact in log:
            operation_id = fact.get("operation")
            if fact["type"] == "admitted":
                if grant:
                    yield (
                        f"{workspace_id}: {operation_id} was granted while {grant['operation']}"
                        " held the reservation"
                    )
                grant = fact
            elif fact["type"] == "settled":
                if not grant or (operation_id, fact["dispatch"]) != (
                    grant["operation"],
                    grant["id"],
                ):
                    yield f"{workspace_id}: {operation_id} settled without the reservation"
                grant = None


def check_fifo_order(history):
    for workspace_id, log in history.logs.items():
        wait_queue = []
        for fact in log:
            operation_id = fact.get("operation")
            if fact["type"] == "requested":
                wait_queue.append(operation_id)
            elif fact["type"] == "admitted" and wait_queue[:1] != [operation_id]:
                yield f"{workspace_id}: {operation_id} was granted out of order"
            if fact["type"] in ("admitted", "refused") and operation_id in wait_queue:
                wait_queue.remove(operation_id)


def check_operation_stages(history):
    """Check that each operation has at most one fact of each stage, and has a terminal fact."""
    fact_counts = Counter(
        (workspace_id, fact["operation"], _STAGES_BY_FACT_TYPE[fact["type"]])
        for workspace_id, fact in history.iter_facts()
        if fact["type"] in _STAGES_BY_FACT_TYPE
    )
    for (workspace_id, operation_id, stage), fact_count in fact_counts.items():
        if fact_count > 1:
            yield f"{workspace_id}: {operation_id} has {fact_count} facts of the stage {stage}"
    for subject, stage_facts in history.operation_histories.items():
        if "end" not in stage_facts:
            yield f"{subject} has no terminal fact"


def check_head_continuity(history):
    """Check that positions are gapless, and that only a successor of the head advances it."""
    for workspace_id, log in history.logs.items():
        if [fact["position"] for fact in log] != list(range(1, len(log) + 1)):
            yield f"{workspace_id}: the positions have a gap"
        for previous_fact, fact in pairwise(log):
            expected_head = previous_fact["head"]
            if _find_outcome_kind(fact) == "successor":
                outcome = fact["outcome"]
                if outcome["parent"] != expected_head["commit"]:
                    yield f"{workspace_id}: the parent of {fact['operation']} is not the head"
                expected_head = expected_head | {
                    "event": fact["id"],
                    "commit": outcome["commit"],
                    "tree": outcome["tree"],
                    "revision": expected_head["revision"] + 1,
                }
            if fact["head"] != expected_head:
                yield f"{workspace_id}: unexpected head at position {fact['position']}"


def check_replies_match_ledger(history):
    for call in history.calls:
        status = call.reply["status"]
        expected_fields = _find_expected_fields(status, history.get_stage_facts(call.subject))
        if expected_fields is None:
            yield f"{call.subject} was reported as {status}, but not in the ledger"
            continue
        for field, expected in expected_fields.items():
            if (actual := call.reply.get(field)) != expected:
                yield f"{call.subject} has the wrong {field}: {actual!r}, expected {expected!r}"
                break


def check_ledger_matches_commands(history):
    sent_subjects = {call.subject for call in history.calls}
    for subject in history.operation_histories.keys() - sent_subjects:
        yield f"{subject} is in the ledger, but no client sent it"
    settlements = {
        call.subject: call.command for call in history.calls if call.command["type"] == "settle"
    }
    for subject, settlement in settlements.items():
        terminal_fact = history.get_stage_facts(subject).get("end", {})
        if terminal_fact.get("outcome") != settlement["outcome"]:
            yield f"{subject}: the outcome differs from the settlement's"
    for call in history.calls:
        settlement = settlements.get(call.subject)
        if settlement and call.reply.get("result", settlement["result"]) != settlement["result"]:
            yield f"{call.subject}: the result differs from the settlement's"


def check_duplicates_adopt(history):
    """Check that at most one delivery of each admission or settlement has `adopted` false.

    An admission that was cancelled before it arrived is never recorded, so it never adopts.
    """
    unadopted_counts = Counter(
        (call.subject, call.command["type"])
        for call in history.calls
        if call.command["type"] in ("admit", "settle") and not call.reply["adopted"]
    )
    for (subject, command_type), delivery_count in unadopted_counts.items():
        if delivery_count > 1 and "request" in history.get_stage_facts(subject):
            yield f"{subject}: {delivery_count} deliveries of {command_type} were not adopted"


def check_no_stale_replies(history):
    """Check that no reply was already outdated when its call started.

    A status is valid over a range of log positions. That range must not end at or before a position
    that an earlier, completed call had observed.
    """
    ranges_by_workspace = defaultdict(list)
    for call in sorted(history.calls, key=lambda call: call.end_time):
        start, stop = _get_valid_range(call.reply["status"], history.get_stage_facts(call.subject))
        ranges_by_workspace[call.command["workspace"]].append((call, start, stop))
    for ranges in ranges_by_workspace.values():
        end_times = [call.end_time for call, _, _ in ranges]
        observed_positions = [0, *accumulate((start for _, start, _ in ranges), max)]
        for call, _, stop in ranges:
            if stop <= observed_positions[bisect_left(end_times, call.start_time)]:
                yield f"{call.subject} has the stale status {call.reply['status']}"


def check_branch_matches_ledger(history):
    for workspace_id, branch in history.branches.items():
        accepted_commits = [
            (fact["outcome"]["commit"], fact["outcome"]["tree"], fact["operation"])
            for fact in history.logs[workspace_id]
            if _find_outcome_kind(fact) == "successor"
        ]
        if branch.commits != accepted_commits:
            yield f"{workspace_id}: the branch's commits are not the accepted commits"
        if branch.file_lines != [operation_id for _, _, operation_id in accepted_commits]:
            yield f"{workspace_id}: the file does not contain each accepted edit once"


def check_no_rejections(history):
    """Check that nothing was rejected. Clients send only valid commands, so a fault caused it."""
    for code in history.dead_letter_codes:
        yield f"there is a dead letter with the code {code}"
    for call in history.calls:
        if call.reply["status"] == "rejected":
            yield f"{call.subject} was rejected with the code {call.reply['code']}"


def check_progress_after_faults(history):
    earlier_subjects = {
        call.subject for call in history.calls if call.start_time < history.faults_end_time
    }
    advanced_workspace_ids = {
        call.command["workspace"]
        for call in history.calls
        if call.reply.get("kind") == "successor" and call.subject not in earlier_subjects
    }
    for workspace_id in history.logs.keys() - advanced_workspace_ids:
        yield f"{workspace_id} accepted no new change after the faults"


CHECKS = (
    check_mutual_exclusion,
    check_fifo_order,
    check_operation_stages,
    check_head_continuity,
    check_replies_match_ledger,
    check_ledger_matches_commands,
    check_duplicates_adopt,
    check_no_stale_replies,
    check_branch_matches_ledger,
    check_no_rejections,
    check_progress_after_faults,
)


def find_violations(history):
    """Return the first few violations in `history`, by the name of the check that found them."""
    return {
        check.__name__: messages
        for check in CHECKS
        if (messages := list(islice(check(history), _MAX_VIOLATIONS_PER_CHECK)))
    }


def _find_outcome_kind(fact):
    return fact["outcome"]["kind"] if fact["type"] == "settled" else None


def _find_expected_fields(status, stage_facts):
    """Return the fields of a reply with `status`, or None if `stage_facts` rule that status out."""
    grant = stage_facts.get("grant")
    terminal_fact = stage_facts.get("end", {"type": None})
    kind = _find_outcome_kind(terminal_fact)
    match status:
        case "unknown" | "rejected":
            return {}
        case "waiting" if "request" in stage_facts:
            return {}
        case "refused" if terminal_fact["type"] == "refused":
            return {"code": terminal_fact["code"]}
        case "admitted" if grant:
            return {"dispatch": grant["id"], "base": grant["head"]}
        case "settled" if grant and kind:
            return _find_expected_fields("admitted", stage_facts) | {
                "kind": kind,
                "committed_successor": terminal_fact["head"] if kind == "successor" else None,
            }
        case "changed" if kind:
            head = terminal_fact["head"]
            return {"kind": kind, "commit": head["commit"], "revision": head["revision"]}
        case "failed" if kind:
            return {"kind": kind}
    return None


def _get_valid_range(status, stage_facts):
    """Return the half-open range of log positions at which an operation had `status`."""
    request_position, grant_position, end_position = (
        stage_facts[stage]["position"] if stage in stage_facts else inf
        for stage in ("request", "grant", "end")
    )
    start, stop = {
        "unknown": (0, min(request_position, end_position)),
        "waiting": (request_position, min(grant_position, end_position)),
        "admitted": (grant_position, end_position),
    }.get(status, (end_position, inf))
    # Other checks report a rejection, and a status that was never valid.
    return (0, inf) if start == inf or status == "rejected" else (start, stop)

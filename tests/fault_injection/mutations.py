"""Mutation testing of the safeguards: `python -m tests.fault_injection.mutations [NAME ...]`.

Each safeguard is removed in turn, in a temporary copy of the package. Every test that is listed
with it must pass with the safeguard and fail without it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.support.processes import PROJECT_ROOT

PACKAGE_DIRECTORY = PROJECT_ROOT / "worker" / "settleq"


class Mutation(NamedTuple):
    """`substitutions` that remove a safeguard from `file`, and the tests that must then fail."""

    file: str
    substitutions: dict[str, str]
    test_ids: list[str]

    def apply_to(self, source):
        for old, new in self.substitutions.items():
            if source.count(old) != 1:
                raise LookupError(f"{self.file} has {old!r} {source.count(old)} times, expected 1")
            source = source.replace(old, new)
        return source


def format_scenario_id(name):
    return f"unit/core/test_rules.py::test_rules_return_expected_replies[{name}]"


def list_ids_for_both_dialects(test_id, case=None):
    suffix = f"-{case}" if case else ""
    return [f"{test_id}[{dialect}{suffix}]" for dialect in ("sqlite", "postgresql")]


MIGRATION = "ledger/migrations/versions/0001_ledger.py"
CONSUMER_SCRIPT = "broker/scripts/consumer.lua"
DURABILITY_TEST = (
    "integration/owner/test_durability.py::test_candidate_is_durable_before_settlement_is_signed"
)
MUTATION_TESTS = "fault_injection/test_mutations.py::"
LOCK_TEST = f"{MUTATION_TESTS}test_workspace_is_locked_before_any_write"
FSYNC_TEST = f"{MUTATION_TESTS}test_commit_is_synchronous"
UNIQUENESS_TEST = f"{MUTATION_TESTS}test_database_refuses_duplicate_row"
CONSUMER_TESTS = "integration/broker/test_consumer.py::"
CORRUPTION_TESTS = "integration/ledger/test_corruption.py::"
FUZZ_TEST = "fault_injection/test_fuzz.py::test_target_matches_oracle_on_mutated_seeds"

MUTATIONS = {
    "proof": Mutation(
        "protocol/proofs.py",
        {"hmac.compare_digest(key.compute_hmac(payload).encode(), proof)": "True"},
        [format_scenario_id("open"), format_scenario_id("settle_rejection_order")],
    ),
    "pause-token": Mutation(
        "core/rules/pauses.py",
        {
            "compare_digest(compute_digest(token.encode()),"
            " operation.pause_request.token_digest)": "True"
        },
        [
            "unit/core/test_pauses_and_moves.py::"
            "test_pause_shares_wait_queue_and_unpause_releases_only_its_pause"
        ],
    ),
    "signed-claims": Mutation(
        "core/operation_state.py",
        {" or settlement.dispatch != grant.dispatch": ""},
        [format_scenario_id("signed_fields_must_match_grant")],
    ),
    "body-comparison": Mutation(
        "core/rules/validation.py",
        {"recorded_digest != request.digest": "False"},
        [format_scenario_id("body_comparison")],
    ),
    "stale-base": Mutation(
        "core/rules/scheduling.py",
        {"base != state.head": "False"},
        [format_scenario_id("base_is_decided_immediately")],
    ),
    "postgresql-lock": Mutation(
        "ledger/backends/postgres.py",
        {".with_for_update(key_share=True)": ""},
        [f"{LOCK_TEST}[postgresql]"],
    ),
    "sqlite-lock": Mutation(
        "ledger/backends/sqlite.py",
        {'"BEGIN IMMEDIATE" if write else "BEGIN"': '"BEGIN"'},
        [f"{LOCK_TEST}[sqlite]"],
    ),
    "sqlite-durability": Mutation(
        "ledger/backends/sqlite.py",
        {"synchronous = FULL": "synchronous = OFF"},
        [f"{FSYNC_TEST}[sqlite]"],
    ),
    "postgresql-durability": Mutation(
        "ledger/backends/postgres.py",
        {"'off', 'on')": "'off', 'off')"},
        [f"{FSYNC_TEST}[postgresql]"],
    ),
    "object-fsync": Mutation(
        "git/objects.py", {"fsync_paths(object_files.values())": "pass"}, [DURABILITY_TEST]
    ),
    "directory-fsync": Mutation(
        "owner/workspace_owner.py", {"pending_fsync.wait()": "pass"}, [DURABILITY_TEST]
    ),
    "pin-fsync": Mutation(
        "git/refs.py", {"fsync_paths([self._path.parent])": "pass"}, [DURABILITY_TEST]
    ),
    "unique-stage": Mutation(
        MIGRATION,
        {"unique=True": "unique=False"},
        list_ids_for_both_dialects(UNIQUENESS_TEST, "stage"),
    ),
    "unique-position": Mutation(
        MIGRATION,
        {
            'key=["workspace", "position"]': 'key=["workspace", "position", "id"]',
            # The foreign key requires that primary key.
            "        *constraints,\n": '        *(() if name == "bindings" else constraints),\n',
        },
        list_ids_for_both_dialects(UNIQUENESS_TEST, "position"),
    ),
    "unique-holder": Mutation(
        MIGRATION,
        {'"operation": TEXT}, key=["workspace"]': '"operation": TEXT}, key=["operation"]'},
        list_ids_for_both_dialects(UNIQUENESS_TEST, "holder"),
    ),
    "append-only": Mutation(
        MIGRATION,
        {'"facts": ["UPDATE", "DELETE"]': '"facts": []'},
        list_ids_for_both_dialects(f"{MUTATION_TESTS}test_facts_are_immutable"),
    ),
    "projection-check": Mutation(
        "ledger/reader.py",
        {"find_projection_mismatch(workspace_id, fact, position, *projections)": "None"},
        [
            f"{CORRUPTION_TESTS}test_corrupt_projection_blocks_workspace_until_rebuilt"
            "[sqlite-no-reservation]"
        ],
    ),
    "fact-digest": Mutation(
        "core/facts.py",
        {"FactId(compute_digest(body)) == fact_id": "True"},
        [
            f"{CORRUPTION_TESTS}test_corrupt_facts_are_reported_and_never_rebuilt_from"
            "[sqlite-wrong-id]"
        ],
    ),
    "lease-requeue": Mutation(
        CONSUMER_SCRIPT,
        {"requeue_jobs(worker_name, true)": "delete_lease(worker_name)"},
        [f"{CONSUMER_TESTS}test_expired_lease_isolates_jobs_and_counts_only_isolated_crashes"],
    ),
    "lost-claim": Mutation(
        CONSUMER_SCRIPT,
        {"requeue_jobs(current_worker, false)": ""},
        [f"{CONSUMER_TESTS}test_claim_returns_same_jobs_when_response_was_lost"],
    ),
    "lease-holder": Mutation(
        CONSUMER_SCRIPT,
        {"local is_lease_holder = owns_lease": "local is_lease_holder = true or owns_lease"},
        [f"{CONSUMER_TESTS}test_send_replies_succeeds_only_for_lease_holder"],
    ),
    "duplicate-keys": Mutation(
        "protocol/strict_json.py", {"!= size.quote_count": "< 0"}, [f"{FUZZ_TEST}[decoder]"]
    ),
    "git-directory": Mutation(
        "protocol/paths.py",
        {'casefolded in (".git", "git~1")': 'component in (".git", "git~1")'},
        [f"{FUZZ_TEST}[paths]"],
    ),
    "terminal-escapes": Mutation(
        "cli/output.py",
        {"print(escape_control_characters(text))": "print(text)"},
        [
            "end_to_end/test_output_escaping.py::"
            "test_logs_and_listings_escape_control_characters[sqlite]"
        ],
    ),
}


def copy_project(directory):
    """Copy the package beside `tests`, so that a process that can import one gets the other."""
    ignore = shutil.ignore_patterns("__pycache__")
    for source in (PACKAGE_DIRECTORY, PROJECT_ROOT / "tests", PROJECT_ROOT / "schemas"):
        shutil.copytree(source, directory / source.name, ignore=ignore)
    shutil.copy(PROJECT_ROOT / "pyproject.toml", directory)


def run_tests(directory, test_ids):
    """Return each test's outcome, and pytest's output. A broken fixture is not a "failure"."""
    report = directory / "report.xml"
    report.unlink(missing_ok=True)
    process = subprocess.run(
        # Bytecode could outlive the mutated source that it was compiled from.
        [sys.executable, "-B", "-m", "pytest", "-q", "--tb=short", f"--junit-xml={report}"]
        + [f"tests/{test_id}" for test_id in test_ids],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(directory), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    return [case[0].tag if len(case) else "pass" for case in cases], process.stdout + process.stderr


def is_mutation_caught(directory, mutation):
    path = directory / "settleq" / mutation.file
    source = path.read_text()
    path.write_text(mutation.apply_to(source))
    outcomes, output = run_tests(directory, mutation.test_ids)
    path.write_text(source)
    if outcomes != ["failure"] * len(mutation.test_ids):
        print(output)
        return False
    return True


def main(names):
    if unknown_names := set(names) - set(MUTATIONS):
        return f"There is no mutation {min(unknown_names)}. Use one of: {', '.join(MUTATIONS)}."
    mutations = {name: MUTATIONS[name] for name in names or MUTATIONS}
    test_ids = sorted({*mutation.test_ids for mutation in mutations.values()})
    caught_count = 0
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        copy_project(directory)
        outcomes, output = run_tests(directory, test_ids)
        if outcomes != ["pass"] * len(test_ids):
            return f"{output}\nThe tests do not all pass without any mutation."
        for name, mutation in mutations.items():
            is_caught = is_mutation_caught(directory, mutation)
            caught_count += is_caught
            print(f"{name}: {'caught' if is_caught else 'NOT CAUGHT'}", flush=True)
    print(f"{caught_count} of {len(mutations)} were caught, by {len(test_ids)} tests.")
    return 0 if caught_count == len(mutations) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Each statement of each command type fails once. Nothing is partly applied, and a retry works."""

import sqlite3
from contextlib import contextmanager
from functools import partial
from itertools import count
from operator import attrgetter

import pytest
from sqlalchemy import event

from settleq.ledger import tables
from settleq.protocol.errors import UnavailableError
from tests.support.commands import (
    build_admit,
    build_admit_stored,
    build_cancel,
    build_get,
    build_move,
    build_open,
    build_pause,
    build_store,
    build_transition,
    build_unpause,
    build_write,
    make_deadline,
    make_object_id,
)
from tests.support.ledger import (
    HOUR_SECONDS,
    build_queued_admissions,
    build_settlement,
    dump_tables,
    erase_subjects,
    send_and_summarize,
    shift_clock,
    sweep_all,
)

RAISE_DISK_FULL = "BEGIN RAISE EXCEPTION 'No space left on device' USING ERRCODE = 'disk_full'; END"
SELECT_ALL_TABLES = [(f"SELECT * FROM {table_name}", {}) for table_name in tables.metadata.tables]


class StatementFault:
    """One failure at the failpoint `target`, which is an index or a name such as "after COMMIT".

    There is a failpoint before and after each statement.
    """

    def __init__(self, target):
        self.target = target
        self.triggered_failpoint = None
        self._indexes = count()

    @contextmanager
    def install(self, database):
        """Add the failpoints to every path from `database` to its driver."""
        dialect = database.engine.dialect
        execute_all, write_changes = database.execute_all, database.write_changes
        get_driver = attrgetter("connection.driver_connection")

        def execute_one(connection, statement):
            return next(execute_all(connection, [statement]))

        def execute_separately(connection, statements):
            for statement in statements:
                label = "COMMIT" if statement[0] == "COMMIT" else "execute"
                yield self._wrap_method(execute_one, get_driver, label)(connection, statement)

        def write_separately(connection, changes):
            """Write each change alone: SQLite has a statement for each, and PostgreSQL only one."""
            for change, rows in changes.items():
                self._wrap_method(write_changes, get_driver, "write")(connection, {change: rows})

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(database, "execute_all", execute_separately)
            if dialect.name == "sqlite":
                patch.setattr(database, "write_changes", write_separately)
            for name in ("do_execute", "do_executemany", "do_execute_no_params"):
                method = self._wrap_method(getattr(dialect, name), attrgetter("connection"), name)
                patch.setattr(dialect, name, method)
            commit = self._wrap_method(dialect.do_commit, attrgetter("driver_connection"), "COMMIT")
            patch.setattr(dialect, "do_commit", commit)
            yield self

    def _wrap_method(self, method, get_driver, label):
        def call_between_failpoints(*arguments):
            driver = get_driver(arguments[0])
            self._check_failpoint(driver, f"before {label}")
            result = method(*arguments)
            self._check_failpoint(driver, f"after {label}")
            return result

        return call_between_failpoints

    def _check_failpoint(self, driver, name):
        if self.target not in (next(self._indexes), name) or self.triggered_failpoint:
            return
        self.triggered_failpoint = name
        if isinstance(driver, sqlite3.Connection):
            raise sqlite3.OperationalError("disk I/O error")
        # Real server errors of both kinds: one closes the connection, and one leaves it open.
        if name == "after COMMIT" or self.target % 5 == 0:
            driver.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        try:
            driver.execute(f"DO $$ {RAISE_DISK_FULL} $$")
        finally:
            if name == "before COMMIT":  # A COMMIT that PostgreSQL refuses ends its transaction.
                driver.rollback()


def load_all_rows(ledger):
    """Return the rows of every table, in one round trip because this runs after each failure."""
    database = ledger.database
    with database.begin_transaction(write=False) as connection:
        start = database.start_transaction(connection, write=False, reads=SELECT_ALL_TABLES)
    return [set(rows) for rows in start.result_sets]


def fail_each_statement(ledger, action, transaction_count=1):
    """Fail `action` at each failpoint up to its last COMMIT, and assert that it changes no row."""
    initial_rows = load_all_rows(ledger)
    for index in count():
        with (
            StatementFault(index).install(ledger.database) as fault,
            pytest.raises(UnavailableError),
        ):
            action()
        assert load_all_rows(ledger) == initial_rows, fault.triggered_failpoint
        if fault.triggered_failpoint == "before COMMIT":
            transaction_count -= 1
            if transaction_count == 0:
                return


def iter_scenario(ledger, workspace_id):
    """Yield batches that cover every command type, each with its expected reply summaries."""
    admit = partial(build_admit, workspace=workspace_id)
    cancel = partial(build_cancel, workspace=workspace_id)
    get = partial(build_get, workspace=workspace_id)
    move = partial(build_move, workspace=workspace_id)
    settle = partial(build_settlement, ledger, workspace=workspace_id)
    store = build_store("s", workspace_id)

    def get_head():
        return ledger.send(get())["head"]

    yield [build_open(workspace_id)], ["opened"]
    yield [build_transition("open", workspace=workspace_id)], ["episode"]
    yield [store], ["stored"]
    yield [admit("a", base=get_head(), episode="e")], ["admitted"]
    yield [build_admit_stored("b", ledger.send(store)["stored"], workspace_id)], ["waiting"]
    yield [build_pause("p", workspace_id)], ["waiting"]
    yield [admit("c"), admit("d", episode="e")], ["waiting"] * 2
    yield [admit("late", base=get_head())], ["refused busy"]
    yield [cancel("c")], ["refused cancelled"]
    yield [cancel("unknown")], ["refused cancelled"]
    yield [cancel("a")], ["admitted"]
    yield [build_transition("close", workspace=workspace_id)], ["episode"]
    yield [settle("a", result={"n": 1})], ["settled"]
    yield [get("a", input=True), get(revision=1)], ["settled", "past"]
    yield [settle("b", kind="operation_failed_no_effect")], ["settled"]
    yield (
        [move("rewind", "r", get_head(), make_object_id("t"), revision=1, token="key-p")],
        ["moved"],
    )
    yield [build_unpause("p", workspace_id)], ["unpaused"]
    yield [move("undo", "u", get_head(), make_object_id("tree", workspace_id, "a"))], ["moved"]
    yield (
        [move("rebase", "m", get_head(), make_object_id("new")), admit("f")],
        ["moved", "admitted"],
    )
    yield [settle("f", kind="no_workspace_change", secret="forged")], ["rejected bad_proof"]
    yield [settle("f", kind="no_workspace_change")], ["settled"]
    yield [f"not JSON {workspace_id}".encode()], ["rejected malformed"]


def list_fact_stages(ledger, workspace_id):
    query = "SELECT subject, stage FROM facts WHERE workspace = :workspace_id ORDER BY position"
    return ledger.execute_sql(query, workspace_id=workspace_id)


def summarize_dead_letters(ledger):
    return [(dead_letter.code, dead_letter.count) for dead_letter in ledger.list_dead_letters()]


@pytest.fixture
def expected_stages(ledger):
    """The subject and the stage of each fact that the scenario records without faults."""
    for commands, expected in iter_scenario(ledger, "baseline"):
        assert send_and_summarize(ledger, *commands) == expected
    return list_fact_stages(ledger, "baseline")


@contextmanager
def simulate_full_disk(ledger, trigger_timing):
    """Fail writes that need space. On PostgreSQL, `trigger_timing` is IMMEDIATE or DEFERRED."""
    engine = ledger.database.engine
    if engine.dialect.name == "sqlite":

        def limit_page_count(driver, _):
            driver.execute("PRAGMA max_page_count = 1")  # SQLite raises this to the file's size.

        event.listen(engine, "connect", limit_page_count)
        ledger.database.close()
        yield
        event.remove(engine, "connect", limit_page_count)
        ledger.database.close()
        return
    ledger.execute_sql(
        f"CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS $$ {RAISE_DISK_FULL} $$"
    )
    for table_name in ("artifacts", "dead_letters"):
        ledger.execute_sql(
            f"CREATE CONSTRAINT TRIGGER no_space AFTER INSERT ON {table_name}"
            f" INITIALLY {trigger_timing} FOR EACH ROW EXECUTE FUNCTION no_space()"
        )
    yield
    ledger.execute_sql("DROP FUNCTION no_space CASCADE")


def test_batch_changes_nothing_and_can_be_retried_when_statement_fails(ledger, expected_stages):
    for commands, expected in iter_scenario(ledger, "w"):
        fail_each_statement(ledger, partial(ledger.send_batch, *commands))
        assert send_and_summarize(ledger, *commands) == expected
    assert list_fact_stages(ledger, "w") == expected_stages
    assert summarize_dead_letters(ledger) == [("malformed", 1)] * 2
    assert ledger.verify() == []


def test_retry_is_adopted_when_successful_commit_reports_error(ledger, expected_stages):
    for commands, expected in iter_scenario(ledger, "w"):
        initial_facts = dump_tables(ledger, "facts")
        with (
            StatementFault("after COMMIT").install(ledger.database),
            pytest.raises(UnavailableError),
        ):
            ledger.send_batch(*commands)
        committed_facts = dump_tables(ledger, "facts")
        suffix = " adopted" if committed_facts != initial_facts else ""
        assert send_and_summarize(ledger, *commands) == [summary + suffix for summary in expected]
        assert dump_tables(ledger, "facts") == committed_facts
    assert list_fact_stages(ledger, "w") == expected_stages
    assert summarize_dead_letters(ledger) == [("malformed", 1), ("malformed", 2)]
    assert ledger.verify() == []


def test_next_sweep_expires_waiters_when_statement_fails(ledger):
    ledger.send_batch(*build_queued_admissions("abc", deadline=make_deadline(HOUR_SECONDS)))
    shift_clock(ledger, 2 * HOUR_SECONDS)
    fail_each_statement(ledger, ledger.instance.sweep_waiters, transaction_count=2)
    wake_ups = sweep_all(ledger)
    assert {operation_id for _, operation_id, status in wake_ups if status == "refused"} == {*"bc"}


def test_erasure_erases_nothing_when_statement_fails(ledger):
    ledger.send_batch(*build_queued_admissions("a"))
    ledger.send_batch(build_settlement(ledger, "a"), build_admit("a", actor="other"))
    fail_each_statement(ledger, partial(erase_subjects, ledger, "a"))
    erase_subjects(ledger, "a")
    assert ledger.send(build_get("a"))["erased"] == ["result"]
    assert ledger.list_dead_letters() == []
    assert ledger.verify() == []


@pytest.mark.parametrize(
    ("dialect", "trigger_timing"),
    [("sqlite", None), ("postgresql", "IMMEDIATE"), ("postgresql", "DEFERRED")],
)
def test_batch_raises_unavailable_error_when_disk_is_full(ledger, trigger_timing):
    large_text = "x" * 500_000
    ledger.send_batch(*build_queued_admissions("ab"))
    commands = [
        build_settlement(ledger, "a", result=large_text),
        build_write("c", large_text),
        build_store("s", content=large_text),
        large_text.encode(),
    ]
    initial_rows = load_all_rows(ledger)
    with simulate_full_disk(ledger, trigger_timing):
        for batch in (*([command] for command in commands), [build_cancel("b"), *commands]):
            with pytest.raises(UnavailableError, match=r"disk is full|No space left"):
                ledger.send_batch(*batch)
            assert load_all_rows(ledger) == initial_rows
        read_replies = send_and_summarize(ledger, build_get("a"), build_open())
        assert read_replies == ["admitted", "opened adopted"]
    expected = ["settled", "waiting", "stored", "rejected malformed"]
    assert send_and_summarize(ledger, *commands) == expected
    assert ledger.verify() == []

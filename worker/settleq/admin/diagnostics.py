"""The checks of a deployment's schema, servers and keys, and of this machine's Git."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Literal

from msgspec import Struct

from settleq.admin.database import open_database
from settleq.broker.connection import connect_redis, translate_redis_errors
from settleq.broker.health import iter_redis_diagnostics
from settleq.git.command import validate_git_version
from settleq.ledger import key_rotation, schema
from settleq.ledger.backends.base import Database
from settleq.ledger.backends.factory import connect_database
from settleq.ledger.views.fact_log import list_owner_ids
from settleq.protocol.diagnostics import Diagnostic
from settleq.protocol.errors import SettleqError, SetupError
from settleq.settings import Settings

type Area = Literal["schema", "database", "redis", "owner keys", "artifact keys", "git"]


class CheckResult(Struct, frozen=True):
    """One diagnostic, and the area of the deployment that it concerns."""

    area: Area
    level: Literal["ok", "warning", "problem"]
    message: str
    """The finding and its remedy. It may be empty if `level` is `ok`."""


def iter_check_results(settings: Settings) -> Iterator[CheckResult]:
    """Check the deployment of `settings`, and yield at least one result for each area.

    An error is yielded as a `problem`, not raised. If it also blocks later checks, it is reported
    only under the first area.
    """
    first_area_by_error: dict[str, Area] = {}
    for area, check in _CHECKS.items():
        diagnostics: list[Diagnostic] = []
        try:
            diagnostics.extend(check(settings))
        except SettleqError as error:
            first_area = first_area_by_error.setdefault(str(error), area)
            message = (
                str(error) if first_area == area else f"Not checked. Repair the {first_area} first."
            )
            diagnostics.append(Diagnostic("problem", message))
        for diagnostic in diagnostics or [Diagnostic("ok", "")]:
            yield CheckResult(area, diagnostic.level, diagnostic.message)


def _open_database_without_keys(settings: Settings) -> closing[Database]:
    """Skip the artifact keys, so that an error in them is reported only under their own area."""
    return closing(connect_database(settings.database_url))


def _check_schema(settings: Settings) -> Iterator[Diagnostic]:
    with _open_database_without_keys(settings) as database:
        for difference in schema.list_differences(database):
            yield Diagnostic(
                "problem",
                f"The {difference.removeprefix('the ')}. Repair the schema, or restore a backup.",
            )


def _check_database(settings: Settings) -> Iterator[Diagnostic]:
    with (
        _open_database_without_keys(settings) as database,
        database.begin_read() as (connection, _),
    ):
        yield from database.iter_diagnostics(connection)


def _check_redis(settings: Settings) -> Iterator[Diagnostic]:
    with translate_redis_errors(), connect_redis(settings.redis_url) as redis:
        yield from iter_redis_diagnostics(redis, settings.queue)


def _check_owner_keys(settings: Settings) -> Iterator[Diagnostic]:
    owners_with_keys = set(settings.load_owner_keys().owner_ids)
    with _open_database_without_keys(settings) as database:
        for owner_id in sorted(list_owner_ids(database) - owners_with_keys):
            yield Diagnostic(
                "problem",
                f"Owner {owner_id} has workspaces and no key, so their operations cannot settle."
                " Add its key to SETTLEQ_OWNER_KEYS.",
            )


def _check_artifact_keys(settings: Settings) -> Iterator[Diagnostic]:
    with open_database(settings) as database:
        missing_key_ids = key_rotation.list_missing_keys(database)
    for key_id in missing_key_ids:
        yield Diagnostic(
            "problem",
            f"The key {key_id} is not set, so the bodies that it encrypted are unreadable. Add it"
            " to SETTLEQ_ARTIFACT_KEYS. If it is lost, erase those bodies, then run"
            " `settleq reseal`.",
        )
    if not missing_key_ids and not database.cipher.current_key_id:
        yield Diagnostic("ok", "No key is set, so bodies are stored unencrypted.")


def _check_git(_settings: Settings) -> Iterator[Diagnostic]:
    try:
        validate_git_version()
    except SetupError as error:
        yield Diagnostic("problem", f"{error} Owners and checkouts need it.")


_CHECKS: frozendict[Area, Callable[[Settings], Iterator[Diagnostic]]] = frozendict(
    {
        "schema": _check_schema,
        "database": _check_database,
        "redis": _check_redis,
        "owner keys": _check_owner_keys,
        "artifact keys": _check_artifact_keys,
        "git": _check_git,
    }
)

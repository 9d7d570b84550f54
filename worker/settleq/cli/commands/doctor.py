"""`settleq doctor`."""

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import DATABASE_SETTINGS, REDIS_SETTINGS, JsonOption, with_settings
from settleq.cli.output import print_json, print_line
from settleq.settings import Settings
lazy from settleq.admin.diagnostics import iter_check_results

app = CommandGroup(section="Running")


@app.command("doctor")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
def check_deployment(settings: Settings, as_json: JsonOption = False) -> None:
    """Check the schema, the database, Redis and the keys.

    Exits 1 if it finds a problem.
    """
    has_problem = False
    for result in iter_check_results(settings):
        has_problem |= result.level == "problem"
        if as_json:
            print_json(result)
        else:
            print_line(f"{result.level:<8} {result.area:<14} {result.message}".rstrip())
    raise typer.Exit(1 if has_problem else 0)

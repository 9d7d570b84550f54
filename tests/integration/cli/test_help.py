"""The public surface of the command line: its help, and what it imports at start-up."""

import json
import re
import subprocess
import sys

import pytest
import typer

from settleq.cli.main import app

REDIS = "--redis-url --queue --home"
DATABASE = "--database-url --home"
BOTH = f"{REDIS} --database-url"
CHANGE = f"--message -m --actor --episode --operation --timeout --json {REDIS}"
MOVE = f"--repo --timeout --json {REDIS}"
SELECTION = "[ID]... --code --workspace --older-than --newer-than"
SIGNATURES = {
    "up": "[REPO]... --queue --home",
    "owner": f"REPO --workspace --check {REDIS}",
    "worker": f"--batch --burst --processes --metrics-port --metrics-host {BOTH}",
    "demo": "",
    "mcp": f"WORKSPACE --actor --episode --task {REDIS}",
    "status": f"[WORKSPACE] --watch --json {BOTH}",
    "doctor": f"--json {BOTH}",
    "read": f"WORKSPACE PATH --at --timeout --json {REDIS}",
    "list": f"WORKSPACE [PATH] --recursive -r --at --timeout --json {REDIS}",
    "glob": f"WORKSPACE PATTERN [PATH] --at --timeout --json {REDIS}",
    "grep": "WORKSPACE PATTERN [PATH] --ignore-case -i --glob --context -C --files-only -l --at"
    f" --timeout --json {REDIS}",
    "write": f"WORKSPACE PATH [FILE] --expect {CHANGE}",
    "edit": f"WORKSPACE PATH OLD NEW --all --replace-all --expect {CHANGE}",
    "multi-edit": f"WORKSPACE [FILE] {CHANGE}",
    "patch": f"WORKSPACE [FILE] {CHANGE}",
    "delete": f"WORKSPACE PATH --expect {CHANGE}",
    "rename": f"WORKSPACE PATH TO --expect {CHANGE}",
    "checkout": f"WORKSPACE DIR --at --follow --timeout --json {REDIS}",
    "submit": "DIR [PATH]... --message -m --actor --episode --operation --dry-run --if-head"
    f" --timeout --json {REDIS}",
    "episode": "ACTION WORKSPACE [EPISODE] --provider --session --task --worker --older-than --id"
    f" --timeout --json {BOTH}",
    "episodes": f"WORKSPACE --provider --session --stale-after --recover --timeout --json {BOTH}",
    "machine": "[NAME] --json",
    "pause": f"WORKSPACE --token --timeout {REDIS}",
    "unpause": f"WORKSPACE [TOKEN] --force --operation --timeout {REDIS}",
    "rewind": f"WORKSPACE REVISION --force --keep-merged --token --operation {MOVE}",
    "undo": f"WORKSPACE --token --operation {MOVE}",
    "rebase": f"WORKSPACE COMMIT --force --token --operation {MOVE}",
    "sync": f"WORKSPACE REF --squashed --not-squashed --markers --token --operation {MOVE}",
    "recover": f"WORKSPACE OPERATION --reason --commit --repo --tree --actor --timeout {REDIS}",
    "send": f"FILE --timeout {REDIS}",
    "migrate": DATABASE,
    "log": f"WORKSPACE --path --operation --episode --follow -f --json {DATABASE}",
    "verify": f"--json {DATABASE}",
    "rebuild": f"--json {DATABASE}",
    "inspect": f"WORKSPACE OPERATION --body --json {DATABASE}",
    "erase": f"[WORKSPACE] [OPERATION] --older-than --redis-only --yes -y {BOTH}",
    "reseal": DATABASE,
    "dlq list": f"{SELECTION} --json {DATABASE}",
    "dlq show": f"{SELECTION} --json {DATABASE}",
    "dlq export": f"{SELECTION} {DATABASE}",
    "dlq purge": f"{SELECTION} --all --yes -y {BOTH}",
    "dlq replay": f"{SELECTION} --all --dry-run --yes -y --json {BOTH}",
}
"""The arguments of each command, in order, and its options."""

LIST_LOADED_PACKAGES = """
import contextlib, io, json, sys
from settleq.cli.main import main

packages = {}
for command_line in sys.argv[1:]:
    sys.argv = ["settleq", *command_line.split()]
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main()
    packages[command_line] = sorted({name.partition(".")[0] for name in sys.modules})
print(json.dumps(packages))
"""


@pytest.fixture(scope="module")
def commands():
    """Each command that has no subcommands, by its full name."""
    top_level = dict(typer.main.get_command(app).commands)
    subcommands = top_level.pop("dlq").commands
    return top_level | {f"dlq {name}": command for name, command in subcommands.items()}


def test_root_help_lists_every_command_by_section(run_in_process, commands):
    assert commands.keys() == SIGNATURES.keys()
    text = run_in_process("--help").out
    assert run_in_process("", 2).out == text
    headings = re.findall(r"^(\w[\w ]*):$", text, re.MULTILINE)
    assert headings == ["Options", "Running", "Files", "Episodes", "Taking over", "Ledger"]
    listed_names = re.findall(r"^  ([a-z][a-z-]+)  ", text, re.MULTILINE)
    assert set(listed_names) == {name.split()[0] for name in SIGNATURES}
    assert re.search(r"^  --version +Print the version", text, re.MULTILINE)


@pytest.mark.parametrize("name", SIGNATURES)
def test_command_help_documents_every_argument_and_option(commands, name):
    command = commands[name]
    context = command.make_context(name, [], resilient_parsing=True)
    text = command.get_help(context)
    expected_options = {word for word in SIGNATURES[name].split() if word.startswith("-")}
    expected_arguments = [word for word in SIGNATURES[name].split() if not word.startswith("-")]

    assert text.splitlines()[0].split("[OPTIONS]")[1].split() == expected_arguments
    assert not re.search(r"[<>{}]", text)
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    assert {*option.opts for option in options} == expected_options
    for parameter in command.params:
        assert parameter.help, parameter.name
    for option in options:
        assert option.is_flag != bool(option.metavar), option.name
        metavar = "" if option.is_flag else f" {option.metavar}"
        term = ", ".join(sorted(option.opts, key=len)) + metavar
        assert re.search(rf"^  {re.escape(term)}(  |$)", text, re.MULTILINE), term


def test_help_shows_defaults_ranges_and_required_options(run_in_process):
    worker_help, recover_help = (
        " ".join(run_in_process(f"{name} --help").out.split()) for name in ("worker", "recover")
    )
    assert "--processes N The number of worker processes. [default: 1; 1 to 256]" in worker_help
    assert "--burst Exit once the queue is empty. --" in worker_help
    assert "--redis-url URL The Redis server. Overrides SETTLEQ_REDIS_URL." in worker_help
    assert "--timeout SECONDS How long to wait for a reply. [default: 30]" in recover_help
    assert "It is recorded. [required]" in recover_help


def test_commands_import_only_the_libraries_that_they_need():
    """The home directory has no Redis, so each command but the help fails when it connects."""
    command_lines = ["--help", "read w a", "edit w a b c", "episode open w e", "unpause w --force"]
    result = subprocess.run(
        [sys.executable, "-c", LIST_LOADED_PACKAGES, *command_lines],
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr.count("Redis is unavailable") == len(command_lines) - 1
    packages = json.loads(result.stdout)
    assert "redis" not in packages["--help"]
    for command_line in command_lines:
        assert not {"sqlalchemy", "pygit2", "mcp", "rich"} & set(packages[command_line])

import io
import json

import pytest

from settleq.cli.command_file import read_commands
from settleq.protocol.errors import ArgumentError
from tests.support.commands import build_admit, build_get, build_open

COMMANDS = [build_open(), build_admit("é-free", message="naïve \u2028 text"), build_get()]
JSON_LINES = [json.dumps(command, ensure_ascii=False) for command in COMMANDS]
INDENTED_COMMANDS = [json.dumps(command, indent=2) for command in COMMANDS]


def parse_commands(data):
    file = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="surrogateescape")
    return list(read_commands(file))


@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        pytest.param("\n".join(JSON_LINES), [1, 2, 3], id="lf"),
        pytest.param("\ufeff" + "\r\n".join(JSON_LINES) + "\r\n", [1, 2, 3], id="bom-crlf"),
        pytest.param("\r".join(JSON_LINES), [1, 2, 3], id="cr"),
        pytest.param("\n \n" + "\n\t\n".join(JSON_LINES) + "\n\n", [3, 5, 7], id="blank-lines"),
        pytest.param("".join(f"\ufeff{line}\n" for line in JSON_LINES), [1, 2, 3], id="many-boms"),
        pytest.param(json.dumps(COMMANDS), [1, 1, 1], id="one-line-array"),
        pytest.param("\ufeff[\r\n" + ",\r\n".join(JSON_LINES) + "\r\n]\r\n", [2, 3, 4], id="array"),
        pytest.param("\n".join(INDENTED_COMMANDS), [1, 11, 23], id="indented"),
    ],
)
def test_read_commands_returns_same_commands_for_every_layout(text, line_numbers):
    commands = parse_commands(text.encode())
    assert [json.loads(command.text) for command in commands] == COMMANDS
    assert [command.line_number for command in commands] == line_numbers


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "[ ]"], ids=["empty", "blank", "empty-array"])
def test_read_commands_returns_nothing_when_file_is_empty(text):
    assert parse_commands(text.encode()) == []


def test_read_commands_preserves_invalid_text():
    text = '{"v": 1, "v": 1.0, "n": NaN}'
    assert [command.text for command in parse_commands(f"[{text}]".encode())] == [text]


def test_read_commands_keeps_later_lines_when_first_is_malformed():
    lines = ['{"v": 1,', JSON_LINES[0]]
    assert [command.text for command in parse_commands("\n".join(lines).encode())] == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (JSON_LINES[0].encode("utf-16"), "line 1 is not UTF-8"),
        (f"{JSON_LINES[0]}\n{JSON_LINES[1][:60]}é".encode("latin-1"), "line 2 is not UTF-8"),
        (b'{\n  "v": 1\n  "type": "get"\n}', "line 3, column 3 is not JSON"),
        (b"[\n{},\n{}\n{}]", "line 4, column 1 is not JSON"),
        (f"```json\n{INDENTED_COMMANDS[0]}\n```".encode(), "line 1, column 1 is not JSON"),
        (b"[" * 1_000_000, "line 1 nests too deeply"),
    ],
    ids=["utf-16", "latin-1", "object-comma", "array-comma", "code-fence", "deep-nesting"],
)
def test_read_commands_reports_line_and_cause_when_file_is_invalid(data, message):
    with pytest.raises(ArgumentError, match=message):
        parse_commands(data)

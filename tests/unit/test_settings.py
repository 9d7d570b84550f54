"""The precedence of settings, and the loading of owner keys."""

import pytest

from settleq import SetupError
from settleq.protocol.errors import ArgumentError
from settleq.settings import Settings
from tests.support.commands import SECRET


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    path = tmp_path / "keys"
    path.touch(0o600)
    monkeypatch.setenv("SETTLEQ_OWNER_KEYS_FILE", str(path))
    return path


def test_settings_prefer_argument_then_environment_then_default(monkeypatch):
    assert Settings().queue == "settleq"
    monkeypatch.setenv("SETTLEQ_QUEUE", "from-environment")
    assert (Settings().queue, Settings(queue="from-argument").queue) == (
        "from-environment",
        "from-argument",
    )


def test_load_owner_keys_accepts_bom_and_crlf(key_file):
    key_file.write_bytes(f"\ufeffa:{SECRET}\r\n\r\nb:{SECRET}\r\n".encode())
    assert Settings().load_owner_keys().owner_ids == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        (f"a:{SECRET}".encode(), 0o640, "chmod 600"),
        (f"a:{SECRET}".encode("utf-16"), 0o600, "not UTF-8"),
        (SECRET.encode(), 0o600, "Entry 1"),
        (b"", 0o600, "no owner keys"),
    ],
)
def test_load_owner_keys_reports_invalid_file_without_secret(key_file, content, mode, message):
    key_file.write_bytes(content)
    key_file.chmod(mode)
    with pytest.raises(SetupError, match=message) as exc_info:
        Settings().load_owner_keys()
    assert SECRET not in str(exc_info.value)
    assert not isinstance(exc_info.value, ArgumentError)


def test_load_owner_keys_reports_invalid_variable_as_deployment_error(monkeypatch):
    monkeypatch.setenv("SETTLEQ_OWNER_KEYS", f"a:{SECRET},{SECRET}")
    with pytest.raises(SetupError, match="Entry 2 of SETTLEQ_OWNER_KEYS") as exc_info:
        Settings().load_owner_keys()
    assert SECRET not in str(exc_info.value)
    assert not isinstance(exc_info.value, ArgumentError)

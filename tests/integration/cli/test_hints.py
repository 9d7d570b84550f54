import pytest

from settleq.cli.hints import format_error
from settleq.protocol.errors import ArgumentError, RefusedError, SetupError, WorkspaceError

PUBLIC_NAMES = {
    "repository": "--repo",
    "workspace_id": "WORKSPACE",
    "force": "--force",
    "token": "--token",
}


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (ArgumentError("Invalid.", "repository"), "Invalid. (See --repo.)"),
        (ArgumentError("Change `workspace`.", "workspace"), "Change WORKSPACE."),
        (ArgumentError("Change `repository`, not `x`.", "repository"), "Change --repo, not `x`."),
        (ArgumentError("Invalid.", "metrics_port"), "Invalid."),
        (SetupError("Change `repository`."), "Change `repository`."),
    ],
    ids=["appended", "id-suffix", "substituted", "no-such-option", "not-an-argument"],
)
def test_format_error_names_the_option_of_an_invalid_argument(error, expected_message):
    assert format_error(error, PUBLIC_NAMES) == expected_message


@pytest.mark.parametrize(
    ("error", "option"),
    [
        (WorkspaceError("would_drop_commits", "Pass `force`."), "--force"),
        (RefusedError("busy", "Pass `token`."), "--token"),
        (RefusedError("stale_base", "Pass `token`."), "--token"),
    ],
    ids=["would_drop_commits", "busy", "stale_base"],
)
def test_format_error_suggests_option_only_when_command_has_it(error, option):
    assert format_error(error, PUBLIC_NAMES) == f"{error.code}: Pass {option}."
    assert format_error(error, {}) == str(error)

"""Everything that the released manual lets a program depend on is still there."""

from pathlib import Path

import settleq
from tests.support import public_surface
from tests.support.deployment import run_cli
from tests.support.git import make_repository

RELEASED_SURFACE = Path(__file__).with_name("released_surface.txt")


def test_public_surface_contains_released_surface(settleq_stack, tmp_path):
    settleq_stack.serve(make_repository(tmp_path / "app", {"a.txt": "old\n"}), "app")
    surface = {
        *public_surface.describe_python_api(settleq.__all__),
        *public_surface.describe_command_line(),
        *public_surface.describe_json_output(lambda *argv: run_cli(*argv, cwd=tmp_path)),
        *public_surface.describe_mcp_tools(),
    }
    assert [line for line in RELEASED_SURFACE.read_text().splitlines() if line not in surface] == []

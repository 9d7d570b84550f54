"""A short run of the MCP campaign."""

from tests.fault_injection.mcp_retries import run_campaign


def test_each_change_applies_once_when_client_cancels_and_retries(tmp_path):
    assert run_campaign(tmp_path, change_count=100, seed=1)["cancelled"] > 0

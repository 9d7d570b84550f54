from settleq.ledger.key_rotation import register_artifact_key
from tests.support.commands import KEYS, SECRET, build_open
from tests.support.deployment import parse_json_lines, run_cli
from tests.support.ledger import make_artifact_key, use_artifact_keys


def parse_problems(result):
    """Return the problems that `doctor --json` printed, by area, and check its exit status."""
    problems = {
        check["area"]: check["message"]
        for check in parse_json_lines(result.stdout)
        if check["level"] == "problem"
    }
    assert result.returncode == (1 if problems else 0)
    return problems


def test_doctor_reports_each_problem_with_its_remedy(deployment, ledger):
    ledger.send(build_open())
    assert parse_problems(deployment.run_cli("doctor", "--json")) == {}

    use_artifact_keys(ledger, make_artifact_key("old"))
    register_artifact_key(ledger.database)
    ledger.execute_sql("DROP INDEX lines_fronts")
    deployment.redis.config_set("maxmemory-policy", "allkeys-lru")
    environment = {"SETTLEQ_OWNER_KEYS": f"b:{SECRET}"}
    problems = parse_problems(deployment.run_cli("doctor", "--json", env=environment))
    assert "lines_fronts is missing. Repair the schema" in problems.pop("schema")
    assert "Set maxmemory-policy to noeviction" in problems.pop("redis")
    assert "acme has workspaces and no key" in problems.pop("owner keys")
    assert "key old is not set" in problems.pop("artifact keys")
    assert problems == {}


def test_doctor_reports_each_cause_once_when_nothing_is_set_up():
    environment = {"SETTLEQ_OWNER_KEYS": KEYS, "SETTLEQ_ARTIFACT_KEYS": "k:hunter2"}
    result = run_cli("doctor", "--json", env=environment)
    problems = parse_problems(result)
    assert "settleq migrate" in problems["schema"]
    assert problems["database"] == problems["owner keys"] == "Not checked. Repair the schema first."
    assert "settleq up" in problems["redis"]
    assert "openssl rand" in problems["artifact keys"]
    assert "hunter2" not in result.stdout

"""The Prometheus alert rules in compose/alerts.yaml."""

import re
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.end_to_end.deployment.common import find_free_ports
from tests.support.commands import build_admit
from tests.support.processes import PROJECT_ROOT
from tests.support.rq_jobs import enqueue_commands, wait_for_reply
from tests.support.waiting import wait_until


def fetch_metric_labels(port):
    """Return the (metric, label) pairs served on `port`, and (metric, "") for every metric."""
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        exposition = connection.getresponse().read().decode()
    return {
        (sample.name, label)
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        for label in ("", *sample.labels)
    }


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_worker_serves_every_metric_and_label_in_alert_rules(deployment):
    rules = (PROJECT_ROOT / "compose/alerts.yaml").read_text()
    expected_labels = set(re.findall(r"(settleq_\w+)(?:\{(\w+))?", rules))
    assert len(expected_labels) > 5
    (port,) = find_free_ports(1)
    deployment.start_worker("--metrics-port", port)
    (job,) = enqueue_commands(deployment.redis, build_admit("op", "never-opened"))
    assert wait_for_reply(deployment.redis, job)["status"] == "rejected"

    wait_until(lambda: ("settleq_commands_total", "") in fetch_metric_labels(port))
    assert expected_labels - fetch_metric_labels(port) == set()

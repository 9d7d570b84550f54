from settleq.broker.consumer import LEASE_TTL_SECONDS


def test_default_lease_ttl_allows_takeover_within_15_seconds():
    assert LEASE_TTL_SECONDS <= 10

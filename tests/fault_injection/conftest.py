import pytest


def pytest_itemcollected(item):
    """Mark `item` as slow. pytest calls this hook only for the tests in this directory."""
    item.add_marker(pytest.mark.slow)

"""Validation of Redis URLs."""

import pytest

from settleq import SetupError
from settleq.broker.transport import BlockingTransport


def test_invalid_url_error_names_setting_and_omits_value():
    with pytest.raises(SetupError, match="SETTLEQ_REDIS_URL") as error_info:
        BlockingTransport("hunter2")
    assert "hunter2" not in str(error_info.value)

"""The conversion of Python objects to results."""

from collections import OrderedDict
from enum import Enum, IntEnum
from functools import reduce

import pytest

from settleq.protocol.errors import RejectedError
from settleq.protocol.results import copy_result

Colour = Enum("Colour", {"RED": "red"}, type=str)
Level = IntEnum("Level", {"HIGH": 3})
CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)


def build_nested_lists(depth, innermost, width=1):
    return reduce(lambda value, _: [value] * width, range(depth), innermost)


def test_copy_result_returns_independent_plain_values():
    source = OrderedDict({Colour.RED: [(Level.HIGH, Colour.RED), True, 1.0, None, 2**70]})
    copy = copy_result(source)
    source[Colour.RED].clear()
    assert repr(copy) == repr({"red": [[3, "red"], True, 1.0, None, 2**70]})


def test_copy_result_converts_frozendict_to_dict():
    source = frozendict(outer=[frozendict(inner=1)])
    assert repr(copy_result(source)) == repr({"outer": [{"inner": 1}]})


def test_copy_result_rejects_frozendict_with_non_string_key():
    with pytest.raises(RejectedError, match="a key of type 'int'"):
        copy_result(frozendict({1: 1}))


@pytest.mark.parametrize(
    "result",
    [build_nested_lists(64, 1), build_nested_lists(64, {}), [0] * 65_535, ["a" * (2**20 - 4)]],
)
def test_copy_result_accepts_result_at_limit(result):
    assert copy_result(result) == result


@pytest.mark.parametrize(
    ("code", "result"),
    [
        *[
            ("malformed", [value])
            for value in (float("nan"), -1e999, b"a", {1}, {1: 1}, {None: 1}, int)
        ],
        *[
            ("result_limit", value)
            for value in (
                build_nested_lists(65, 1),
                build_nested_lists(65, []),
                [0] * 65_536,
                CYCLIC_LIST,
            )
        ],
        *[
            ("result_limit", value)
            for value in (["a" * 2**19] * 3, {"k" * 2**21: 1}, build_nested_lists(60, 1, 2))
        ],
    ],
)
def test_copy_result_rejects_non_json_or_oversized_result(code, result):
    with pytest.raises(RejectedError, match=f"^{code}: `result`"):
        copy_result(result)

"""The table of command traits, and its use for rejected deliveries."""

from typing import get_args

import pytest

from settleq.protocol.commands import COMMAND_TRAITS, Command
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import build_poison_error, reject_delivery
from tests.support.commands import build_cancel, build_get, encode_json


def test_command_traits_cover_exactly_the_command_types():
    tags = {struct_type.__struct_config__.tag for struct_type in get_args(Command)}
    assert set(COMMAND_TRAITS) == tags


@pytest.mark.parametrize(
    ("command_type", "is_read"),
    [("get", True), ("cancel", False), ("unknown", False), (["get"], False), (None, False)],
)
def test_malformed_delivery_is_read_only_when_its_type_is_a_read(command_type, is_read):
    command = build_get(unknown_field=1) | {"type": command_type}
    assert decode_command(encode_json(command)).is_read is is_read


@pytest.mark.parametrize(("command", "is_read"), [(build_get(), True), (build_cancel("o"), False)])
def test_reject_delivery_takes_is_read_from_command_traits(command, is_read):
    delivery = decode_command(encode_json(command))
    assert reject_delivery(delivery, build_poison_error("It crashed.")).is_read is is_read

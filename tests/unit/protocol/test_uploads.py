"""The decoding of `upload`, whose large chunks bypass the JSON parser."""

import random

import pytest

from settleq.protocol.commands import MAX_COMMAND_BYTES
from settleq.protocol.decoding import decode_command
from settleq.protocol.uploads import MAX_CHUNK_BYTES
from tests.support.commands import build_upload, build_write, encode_json

SMALL_CHUNK = b"\xff" * 100
LARGE_CHUNK = SMALL_CHUNK + random.Random(1).randbytes(MAX_CHUNK_BYTES - len(SMALL_CHUNK))

with_each_chunk = pytest.mark.parametrize("chunk", [SMALL_CHUNK, LARGE_CHUNK], ids=len)


@with_each_chunk
def test_decode_command_accepts_upload_in_any_json_layout(chunk):
    command = build_upload("o", chunk)
    text = encode_json(command)
    layouts = text, text.replace(b"/", b"\\/"), encode_json(dict(reversed(command.items())))
    deliveries = list(map(decode_command, layouts))
    assert {delivery.command.data for delivery in deliveries} == {chunk}
    assert len({delivery.digest for delivery in deliveries}) == 1


@with_each_chunk
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"data": "/', b'"data": "A'),
        (b'"data": "/', b'"data": "_'),
        (b'"data": "', b'"data": "\\n'),
        (b'"data": "', b'"data": "\n'),
        (b'"data": "', b'"data": "", "data": "'),
        (b'="}', b'"}'),
        (b'"}', b'", "data": ""}'),
        (b'"}', b'", "extra": 1}'),
        (b'"}', b'"} {}'),
        (b'"}', b""),
        (b'"v": 1', b'"v": 2'),
    ],
)
def test_decode_command_rejects_malformed_upload_and_omits_its_data(chunk, old, new):
    rejection = decode_command(encode_json(build_upload("o", chunk)).replace(old, new))
    assert (rejection.code, rejection.workspace, rejection.replayable) == ("malformed", "w", False)
    assert len(rejection.text) < 200
    assert b"////" not in rejection.text + rejection.message.encode()


@pytest.mark.parametrize(
    ("size", "code"),
    [(0, "malformed"), (MAX_CHUNK_BYTES + 1, "malformed"), (MAX_COMMAND_BYTES, "too_large")],
)
def test_decode_command_rejects_upload_when_size_is_out_of_range(size, code):
    rejection = decode_command(encode_json(build_upload("o", bytes(size))))
    assert (rejection.code, rejection.workspace) == (code, "w")
    assert "data" in rejection.message
    assert len(rejection.text) < 200


def test_decode_command_keeps_text_of_other_command_that_has_data():
    text = encode_json({"type": "admit", "data": "A" * MAX_CHUNK_BYTES} | build_write("o", "text"))
    assert decode_command(text).text == text

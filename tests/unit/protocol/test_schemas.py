"""The schemas, examples and test vectors in schemas/, compared with the code."""

import hashlib
import hmac
import json
from functools import cache
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from jsonschema import Draft202012Validator

from schemas import generate
from settleq.protocol.commands import ADMIT_TYPES, COMMAND_TYPES
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.proofs import Keyring
from settleq.protocol.replies import Reply

SCHEMAS_DIRECTORY = Path(generate.__file__).parent


def load_json(name):
    return json.loads((SCHEMAS_DIRECTORY / name).read_bytes())


@cache
def load_validator(schema_name):
    return Draft202012Validator(load_json(f"{schema_name}.schema.json"))


def is_valid(schema_name, document):
    return load_validator(schema_name).is_valid(document)


def decode_dict(command):
    return decode_command(json.dumps(command).encode())


def load_examples(kind):
    return {
        path.stem: load_json(path) for path in sorted(SCHEMAS_DIRECTORY.glob(f"examples/{kind}/*"))
    }


VECTORS = load_json("vectors.json")
COMMAND_EXAMPLES = load_examples("commands")
REPLY_EXAMPLES = load_examples("replies")


def test_schema_files_match_generator_output():
    actual_files = {
        path.relative_to(SCHEMAS_DIRECTORY).as_posix(): path.read_text()
        for path in SCHEMAS_DIRECTORY.rglob("*.json")
    }
    del actual_files["vectors.json"]
    assert actual_files == generate.generate_files(), "Run `python schemas/generate.py`."


def test_examples_cover_every_command_tool_and_status():
    assert {command["type"] for command in COMMAND_EXAMPLES.values()} == set(COMMAND_TYPES)
    assert {command["tool"] for command in COMMAND_EXAMPLES.values() if "tool" in command} == set(
        ADMIT_TYPES
    )
    assert set(REPLY_EXAMPLES) == {
        struct_type.__struct_config__.tag for struct_type in get_args(Reply)
    }


@pytest.mark.parametrize("name", COMMAND_EXAMPLES)
def test_command_schema_agrees_with_decoder(name):
    command = COMMAND_EXAMPLES[name]
    assert is_valid("command", command)
    assert isinstance(decode_dict(command), ValidatedCommand)
    variants = [{key: value for key, value in command.items() if key != field} for field in command]
    variants += [
        command | {field: value} for field in [*command, "x"] for value in (None, 2, "a\n")
    ]
    # The schema cannot express that `actor` is one line, or that `unpause` needs a token or proof.
    variants = [
        variant for variant in variants if variant.get("type") != "unpause" or variant.get("token")
    ]
    for variant in (variant for variant in variants if variant.get("actor") != "a\n"):
        assert is_valid("command", variant) == isinstance(decode_dict(variant), ValidatedCommand), (
            variant
        )


@pytest.mark.parametrize("status", REPLY_EXAMPLES)
def test_reply_example_matches_schema_and_round_trips(status):
    reply = REPLY_EXAMPLES[status]
    assert is_valid("reply", reply)
    assert is_valid("reply", reply | {"added_later": 1})
    assert not is_valid("reply", reply | {"adopted": 1})
    assert json.loads(msgspec.json.encode(msgspec.convert(reply, Reply))) == reply


def test_wake_up_example_matches_schema():
    assert is_valid("wake-up", load_json("examples/wake-up.json"))
    assert not is_valid("wake-up", {"operation": "o"})


def test_profile_id_is_digest_of_profile_document():
    profile = load_json("profile.json")
    text = json.dumps(profile["document"], sort_keys=True, separators=(",", ":"))
    assert profile["digest"] == f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


@pytest.mark.parametrize("name", ["open", "settle"])
def test_command_example_has_valid_proof(name):
    keyring = Keyring.parse(f"acme:{generate.EXAMPLE_SECRET}")
    assert keyring.find_signing_key("acme", decode_dict(COMMAND_EXAMPLES[name]).command)


@pytest.mark.parametrize("vector", VECTORS["proofs"], ids=lambda vector: vector["name"])
def test_keyring_signs_as_proof_vector_specifies(vector):
    secret, payload = vector["secret"], "\n".join(vector["lines"])
    proof = hmac.digest(secret.encode(), payload.encode(), "sha256").hex()
    assert vector["command"]["proof"] == proof
    unsigned = decode_dict(vector["command"] | {"proof": "none"}).command
    assert Keyring.parse(f"acme:{secret}").sign("acme", unsigned).proof == proof


@pytest.mark.parametrize("vector", VECTORS["bodies"], ids=lambda vector: vector["name"])
def test_decode_computes_digest_of_body_vector(vector):
    assert hashlib.sha256(vector["body"].encode()).hexdigest() == vector["digest"]
    digests = {decode_command(text.encode()).digest for text in vector["commands"]}
    assert digests == {vector["digest"]}


def test_proof_vectors_cover_every_signed_command():
    signed_types = {
        name
        for name, struct_type in COMMAND_TYPES.items()
        if "proof" in struct_type.__struct_fields__
    }
    assert {vector["command"]["type"] for vector in VECTORS["proofs"]} == signed_types

"""Signing, verification and the parsing of owner keys."""

import pytest

from settleq.protocol.decoding import decode_command
from settleq.protocol.errors import ArgumentError, SetupError
from settleq.protocol.proofs import Keyring
from tests.support.commands import KEYS, SECRET, build_open, build_settle, encode_json

OLD_SECRET = "old:" * 8
OTHER_SECRET = "x" * 32
OBJECT_ID = "f" * 40
KEYRING = Keyring.parse(f" {KEYS}, other:{OTHER_SECRET}\r\nacme:{OLD_SECRET},\n")
ADMITTED = {
    "dispatch": "d",
    "base": {"commit": "a" * 40},
    "paths": ["a", "b"],
    "profile": "sha256:" + "0" * 64,
}
OPEN = build_open()
SETTLE = build_settle("o", ADMITTED)
FAILED_SETTLE = build_settle("o", ADMITTED, kind="operation_failed_no_effect")


def decode_dict(command):
    return decode_command(encode_json(command)).command


def find_signing_key(command, owner_id="acme"):
    return KEYRING.find_signing_key(owner_id, decode_dict(command))


def override_outcome(**fields):
    return {"outcome": SETTLE["outcome"] | fields}


@pytest.mark.parametrize(
    ("command", "overrides"),
    [
        *[
            (OPEN, {field: OBJECT_ID})
            for field in ("workspace", "owner", "repository", "commit", "tree")
        ],
        *[
            (command, {field: "x"})
            for command in (SETTLE, FAILED_SETTLE)
            for field in ("workspace", "operation", "dispatch")
        ],
        *[
            (SETTLE, override_outcome(**{field: OBJECT_ID}))
            for field in ("parent", "commit", "tree")
        ],
        *[(SETTLE, override_outcome(paths=paths)) for paths in (["a"], ["b", "a"], ["ab"])],
        (SETTLE, override_outcome(profile="sha256:" + "1" * 64)),
        (FAILED_SETTLE, {"outcome": {"kind": "no_workspace_change"}}),
        *[
            (OPEN, {"proof": proof})
            for proof in ("", "é" * 64, OPEN["proof"].upper(), OPEN["proof"][:-1])
        ],
    ],
)
def test_proof_is_invalid_when_signed_field_changes(command, overrides):
    assert find_signing_key(command)
    assert find_signing_key(command | overrides) is None


def test_proof_is_valid_when_result_changes():
    assert find_signing_key(SETTLE | {"result": "another"})


def test_keyring_verifies_with_any_key_and_signs_with_first():
    old_open = build_open(secret=OLD_SECRET)
    assert find_signing_key(old_open).fingerprint != find_signing_key(OPEN).fingerprint
    assert KEYRING.sign("acme", decode_dict(old_open)).proof == OPEN["proof"]


def test_keyring_scopes_keys_to_their_owner():
    assert KEYRING.owner_ids == ["acme", "other"]
    assert (
        find_signing_key(build_open(secret=OTHER_SECRET)) is find_signing_key(OPEN, "Acme") is None
    )
    with pytest.raises(SetupError, match="no key for owner nobody"):
        KEYRING.sign("nobody", decode_dict(OPEN))


@pytest.mark.parametrize(
    "entry",
    [
        OTHER_SECRET,
        f":{OTHER_SECRET}",
        f"a b:{OTHER_SECRET}",
        f"a:{OTHER_SECRET[1:]}",
        "a:",
        f"a:{OTHER_SECRET}\udcff",
    ],
)
def test_keyring_parse_reports_invalid_entry_by_number_only(entry):
    with pytest.raises(ArgumentError, match="Entry 2 of `keys`") as exc_info:
        Keyring.parse(f"{KEYS},{entry}")
    assert exc_info.value.parameter == "keys"
    assert "xxx" not in repr(exc_info.value)


def test_key_repr_omits_secret():
    assert SECRET[:16] not in repr([vars(KEYRING), vars(find_signing_key(OPEN))])

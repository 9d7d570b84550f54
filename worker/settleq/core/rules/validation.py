"""The checks that several rules share."""

from settleq.protocol.deliveries import ValidatedCommand
from settleq.protocol.errors import RejectedError
from settleq.protocol.proofs import Keyring, SignedCommand
from settleq.protocol.values import Digest, OwnerId


def validate_same_body(
    recorded_digest: Digest,
    request: ValidatedCommand,
    *,
    parameter: str,
    value: str,
    recorded_action: str,
    remedy: str = "use a new id",
) -> None:
    """Raise `RejectedError` with `conflict` unless the digest of `request` is `recorded_digest`.

    The message says that the identity `value` of `parameter` was already `recorded_action`, such as
    "settled", and suggests `remedy`.
    """
    if recorded_digest != request.digest:
        raise RejectedError(
            "conflict",
            f"`{parameter}` {value} was already {recorded_action} by a command with a different"
            f" body. Repeat that command exactly, or {remedy}.",
        )


def verify_proof(keyring: Keyring, owner_id: OwnerId, command: SignedCommand) -> str:
    """Verify `command.proof`, and return the fingerprint of the key that signed it.

    Raises `RejectedError` with `bad_proof` unless that is a key of `owner_id` in `keyring`.
    """
    key = keyring.find_signing_key(owner_id, command)
    if key is None:
        raise RejectedError(
            "bad_proof",
            f"`proof` is not a valid signature of this command by owner {owner_id}. Check the"
            " signed lines, and that the workers have the same secret in SETTLEQ_OWNER_KEYS.",
        )
    return key.fingerprint


def build_corrupt_error(corruption: str) -> RejectedError:
    """Return the `corrupt` rejection whose message includes the description `corruption`."""
    return RejectedError(
        "corrupt",
        f"The workspace is corrupt: {corruption}. Run `settleq verify` and `settleq rebuild`, then"
        " send this command again.",
    )

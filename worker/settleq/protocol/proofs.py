"""Proofs and owner keys. A proof is an owner's HMAC-SHA256 signature of a command's effect."""

import hmac
import re
from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from settleq.internal.key_list import iter_key_entries
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.commands import (
    MOVE_KINDS,
    OUTCOME_KINDS,
    Move,
    Open,
    Rebase,
    Rewind,
    Settle,
    Successor,
    Unpause,
)
from settleq.protocol.errors import ArgumentError, SetupError
from settleq.protocol.values import OwnerId, is_valid_name

MIN_SECRET_LENGTH = 32

# Python decodes environment bytes that are not UTF-8 to surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")

SignedCommand = Open | Settle | Unpause | Move


def build_signed_payload(command: SignedCommand) -> bytes:
    """Build the bytes that the proof of `command` signs: its signed fields, one on each line.

    The encoding is unambiguous because no signed field can contain a line break.
    """
    if isinstance(command, Open):
        lines = ["open", command.workspace, command.owner, command.repository]
        lines += [command.commit, command.tree]
    elif isinstance(command, Unpause):
        lines = ["unpause", command.workspace, command.operation, command.dispatch or ""]
    elif isinstance(command, Move):
        lines = [MOVE_KINDS[type(command)], command.workspace, command.operation]
        lines += [command.head.event, command.commit, command.tree]
        if isinstance(command, Rewind):
            lines.append(str(command.revision))
        elif isinstance(command, Rebase) and command.forced:
            lines.append("forced")
    else:
        outcome = command.outcome
        lines = [OUTCOME_KINDS[type(outcome)], command.workspace, command.operation]
        lines.append(command.dispatch)
        if isinstance(outcome, Successor):
            lines += [outcome.parent, outcome.commit, outcome.tree, outcome.profile, *outcome.paths]
        if recovery := command.recovery:
            lines = ["recovery", recovery.actor, compute_digest(recovery.reason.encode()), *lines]
    return "\n".join(["settleq.v1", *lines]).encode()


class OwnerKey:
    """One secret of one owner. This is a plain class so that no `repr` exposes the secret."""

    def __init__(self, owner_id: OwnerId, secret: str) -> None:
        self.owner_id = owner_id
        self._keyed_hmac = hmac.new(secret.encode(), digestmod="sha256")
        self.fingerprint = self.compute_hmac(b"settleq.v1\nfingerprint")[:16]
        """A public identifier of the secret, which facts record."""

    def compute_hmac(self, payload: bytes) -> str:
        """Return the HMAC-SHA256 of `payload` in lowercase hex."""
        mac = self._keyed_hmac.copy()
        mac.update(payload)
        return mac.hexdigest()


class Keyring:
    """The keys of all owners. An owner's first key signs, and any of its keys verifies."""

    def __init__(self, keys: Iterable[OwnerKey] = ()) -> None:
        self._keys_by_owner: dict[OwnerId, list[OwnerKey]] = {}
        for key in keys:
            self._keys_by_owner.setdefault(key.owner_id, []).append(key)

    @classmethod
    def parse(cls, keys: str, source: str = "`keys`") -> Self:
        """Parse `keys`, a list of `owner:secret` entries separated by commas or line breaks.

        Raises `ArgumentError` for an invalid entry. Any part of an entry may be a secret, so the
        message identifies it only by its number and by `source`, the origin of `keys`.
        """
        owner_keys = []
        for entry_number, owner_id, secret in iter_key_entries(keys):
            if not is_valid_name(owner_id) or len(secret) < MIN_SECRET_LENGTH:
                raise ArgumentError(
                    f"Entry {entry_number} of {source} is not owner:secret with a secret of at"
                    f" least {MIN_SECRET_LENGTH} characters. Generate a secret with"
                    " `openssl rand -hex 32`.",
                    parameter="keys",
                )
            if _SURROGATE.search(secret):
                raise ArgumentError(
                    f"Entry {entry_number} of {source} is not UTF-8. Encode its secret as hex.",
                    parameter="keys",
                )
            owner_keys.append(OwnerKey(OwnerId(owner_id), secret))
        return cls(owner_keys)

    @property
    def owner_ids(self) -> list[OwnerId]:
        """The ids of the owners that have a key, in order of first appearance."""
        return list(self._keys_by_owner)

    def sign[C: SignedCommand](self, owner_id: OwnerId, command: C) -> C:
        """Return a copy of `command` with a proof made by the first key of `owner_id`.

        Raises `SetupError` if that owner has no key.
        """
        if owner_id not in self._keys_by_owner:
            raise SetupError(f"There is no key for owner {owner_id}. Add it to SETTLEQ_OWNER_KEYS.")
        signing_key = self._keys_by_owner[owner_id][0]
        return replace(command, proof=signing_key.compute_hmac(build_signed_payload(command)))

    def find_signing_key(self, owner_id: OwnerId, command: SignedCommand) -> OwnerKey | None:
        """Return the key of `owner_id` that produced `command.proof`, or None if none did."""
        payload = build_signed_payload(command)
        proof = (command.proof or "").encode()
        for key in self._keys_by_owner.get(owner_id, ()):
            if hmac.compare_digest(key.compute_hmac(payload).encode(), proof):
                return key
        return None

"""Encryption of bodies at rest. The database stores the ids of the keys, never their secrets."""

import hmac
import os
import re

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from settleq.internal.key_list import iter_key_entries
from settleq.protocol.errors import SetupError
from settleq.protocol.values import is_valid_name

_NONCE_BYTES = 12
_SECRET_PATTERN = "[0-9a-fA-F]{64}"


class MissingKeyError(SetupError):
    """A body is encrypted with the key `key_id`, which this process does not have.

    The message is a clause, which callers embed in a sentence about the body.
    """

    def __init__(self, key_id: str) -> None:
        super().__init__(
            f"it is encrypted with the key {key_id}. Add that key to SETTLEQ_ARTIFACT_KEYS"
        )


class ArtifactCipher:
    """AES-256-GCM with the keys in `key_list`, a list of `id:secret` entries.

    The first key encrypts, and every key decrypts. Without a key, bodies are stored as plaintext.
    The constructor raises `SetupError` if an entry is malformed or repeats an id.
    """

    def __init__(self, key_list: str = "") -> None:
        self._ciphers: dict[str, AESGCM] = {}
        self.fingerprints: dict[str, str] = {}
        """The fingerprint of each key by its id. It identifies a secret without revealing it."""
        for entry_number, key_id, secret in iter_key_entries(key_list):
            if (
                not is_valid_name(key_id)
                or key_id in self._ciphers
                or not re.fullmatch(_SECRET_PATTERN, secret)
            ):
                # `key_id` is not quoted: in an entry without a colon, it is the secret.
                raise SetupError(
                    f"Entry {entry_number} of SETTLEQ_ARTIFACT_KEYS or its file must be id:secret,"
                    " with a unique id and a secret of 64 hex digits. Generate a secret with"
                    " `openssl rand -hex 32`."
                )
            key = bytes.fromhex(secret)
            self._ciphers[key_id] = AESGCM(key)
            self.fingerprints[key_id] = _compute_fingerprint(key)
        self.current_key_id = next(iter(self._ciphers), None)
        """The id of the key that encrypts, or None if there is no key."""

    def encrypt(self, plaintext: bytes, *associated_data: str) -> bytes:
        """Encrypt `plaintext` with the current key, or return it unchanged if there is none.

        `associated_data` is the row's primary key. It is authenticated, so the ciphertext does not
        decrypt in another row.
        """
        if self.current_key_id is None:
            return plaintext
        nonce = os.urandom(_NONCE_BYTES)
        cipher = self._ciphers[self.current_key_id]
        return nonce + cipher.encrypt(nonce, plaintext, "\n".join(associated_data).encode())

    def decrypt(self, key_id: str | None, body: object, *associated_data: str) -> bytes | None:
        """Decrypt the column value `body`, which is plaintext already if `key_id` is None.

        Returns None if `body` is not bytes, or fails authentication with `associated_data`. Raises
        `MissingKeyError` if `key_id` is not configured.
        """
        if not isinstance(body, bytes):
            return None
        if key_id is None:
            return body
        cipher = self._ciphers.get(key_id)
        if cipher is None:
            raise MissingKeyError(key_id)
        nonce, ciphertext = body[:_NONCE_BYTES], body[_NONCE_BYTES:]
        try:
            return cipher.decrypt(nonce, ciphertext, "\n".join(associated_data).encode())
        except InvalidTag, ValueError:
            return None


def _compute_fingerprint(key: bytes) -> str:
    return hmac.digest(key, b"settleq fingerprint", "sha256").hex()[:16]

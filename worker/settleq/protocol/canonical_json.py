"""Canonical JSON and content hashes: equal values have equal encodings, and so equal digests."""

from hashlib import sha1, sha256

import msgspec

from settleq.protocol.values import Digest

encode_canonical = msgspec.json.Encoder(order="sorted").encode
"""Encode as compact UTF-8 JSON with keys in code point order, as `schemas/vectors.json` pins."""


def compute_digest(data: bytes) -> Digest:
    """Return the SHA-256 of `data` in lowercase hex."""
    return Digest(sha256(data).hexdigest())


def compute_blob_id(content: bytes) -> str:
    """Return the Git object id of a blob that contains `content`."""
    return sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()

"""The text of a file. A byte order mark declares its encoding, and no encoding is ever guessed."""

import codecs
import re
from typing import NamedTuple

UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODINGS_BY_BOM = frozendict(
    {
        codecs.BOM_UTF32_LE: "utf-32-le",
        codecs.BOM_UTF32_BE: "utf-32-be",
        codecs.BOM_UTF16_LE: "utf-16-le",
        codecs.BOM_UTF16_BE: "utf-16-be",
        codecs.BOM_UTF8: "utf-8",
        b"": "utf-8",
    }
)


class FileContent(NamedTuple):
    """A decoded file. `encode(text)` gives back its exact bytes."""

    text: str
    """The text after `bom`. In UTF-8, each undecodable byte is a lone surrogate (PEP 383)."""
    bom: bytes
    encoding: str

    def encode(self, text: str) -> bytes:
        """Encode `text` with this file's byte order mark and encoding."""
        return self.bom + text.encode(self.encoding, "surrogateescape")


def decode_file(data: bytes) -> FileContent | None:
    """Decode `data`, or return None if it is binary: it has a NUL, or contradicts its BOM."""
    bom = next(filter(data.startswith, _ENCODINGS_BY_BOM))
    encoding = _ENCODINGS_BY_BOM[bom]
    try:
        text = data[len(bom) :].decode(
            encoding, "surrogateescape" if encoding == "utf-8" else "strict"
        )
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else FileContent(text, bom, encoding)


def escape_undecodable(text: str) -> str:
    r"""Replace each undecodable byte in the `text` of a `FileContent` with an escape, as `\xe9`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")

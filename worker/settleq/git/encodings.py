"""What content means at a path with the attribute `working-tree-encoding`.

The blob of such a path is UTF-8, and a read returns it. So UTF-8 text is the file's text, whichever
tool writes it, and is never decoded again. Any other content is the file as a checkout has it.

Before version 2.46, Git needs over 30 bytes of memory for each byte that it decodes. So it is never
given a large file in its encoding.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from settleq.protocol.errors import WorkspaceError
from settleq.protocol.text import quote_truncated
from settleq.tools.entries import TreeEntry

MAX_ENCODED_BYTES = 2 * 1024 * 1024
_UNICODE_ENCODING = re.compile(r"utf-?(16|32)(le|be)?", re.IGNORECASE)


def is_utf8_text(entry: TreeEntry) -> bool:
    """Return whether the content of `entry` is UTF-8 with no NUL."""
    try:
        return not any("\0" in text for text in _iter_text(entry, "utf-8"))
    except UnicodeError:
        return False


def decode_large_content(path: str, entry: TreeEntry, encoding: str) -> Iterator[bytes]:
    """Yield, as UTF-8, the content `entry` of `path`. Raises `WorkspaceError` if it cannot."""
    if not (match := _UNICODE_ENCODING.fullmatch(encoding)):  # Python's tables differ from Git's.
        raise WorkspaceError(
            "too_large",
            f"File {quote_truncated(path)} is {entry.size} bytes, over the limit of"
            f" {MAX_ENCODED_BYTES} for its `working-tree-encoding`. Write its text as UTF-8, or"
            " change it in a checkout.",
        )
    try:
        yield from map(str.encode, _iter_text(entry, f"utf-{match[1]}{match[2] or ''}"))
    except UnicodeError:
        raise build_encoding_error(path, encoding) from None


def validate_attributes_encoding(path: str, encoding: str) -> None:
    """Raise `WorkspaceError` if Git cannot parse a checkout of the attributes file `path`.

    Git would then ignore its rules, and report it as modified in every clone.
    """
    if _UNICODE_ENCODING.match(encoding):
        raise WorkspaceError(
            "not_text",
            f"Path {quote_truncated(path)} has the Git attribute `working-tree-encoding`"
            f" {quote_truncated(encoding)}, in which Git cannot read attributes. End it with the"
            " line `.gitattributes !working-tree-encoding`.",
        )


def build_character_sample(pieces: Iterable[bytes]) -> bytes:
    """Return a short UTF-8 text that starts like that of `pieces`, and has all its characters."""
    texts = codecs.iterdecode(pieces, "utf-8")
    first_text = next(texts, "")
    characters = set(chain(first_text, chain.from_iterable(texts)))
    return "\n".join([first_text[:1], *sorted(characters)]).encode()


def build_encoding_error(path: str, encoding: str) -> WorkspaceError:
    """Build the error for content of `path` that does not convert between UTF-8 and `encoding`."""
    return WorkspaceError(
        "not_text",
        f"Path {quote_truncated(path)} has the Git attribute `working-tree-encoding`"
        f" {quote_truncated(encoding)}, in which its content is not valid. Write text with only"
        " the characters of that encoding, or change the attribute.",
    )


def _iter_text(entry: TreeEntry, encoding: str) -> Iterator[str]:
    return codecs.iterdecode(entry.iter_content(), encoding)

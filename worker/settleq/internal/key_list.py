"""The `name:secret` list format that owner keys and artifact keys share."""

import re
from collections.abc import Iterator


def iter_key_entries(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield the 1-based number, the name and the secret of each entry in `text`.

    Commas or line breaks separate entries. Blank entries and surrounding whitespace are ignored.
    """
    entries = filter(None, map(str.strip, re.split("[,\r\n]", text)))
    for entry_number, entry in enumerate(entries, 1):
        name, _, secret = entry.partition(":")
        yield entry_number, name, secret

r"""The JSON form of a tracked path that JSON cannot carry, such as one that is not UTF-8.

It is Git's quoted form, `"caf\351.txt"`, with at least one escape. The path policy forbids quotes
and backslashes, so no valid path has this form. In Python, an undecodable byte is a lone surrogate.
"""

import re

from settleq.protocol.file_text import UNDECODABLE_BYTE

_QUOTED_PATH = re.compile(r'"(?=.*\\)((?:[^"\\]|\\[abfnrtv"\\]|\\[0-3][0-7]{2})++)"', re.DOTALL)
_SPECIAL_CHARACTER = re.compile('[\x00-\x1f\x7f-\x9f"\\\\\udc80-\udcff]')
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f]")


def encode_path(path: str) -> str:
    """Return the JSON form of the literal `path`. It is `path` itself wherever that is possible."""
    is_ambiguous = UNDECODABLE_BYTE.search(path) or _QUOTED_PATH.fullmatch(path)
    return quote_path(path) if is_ambiguous else path


def decode_path(path: str) -> str:
    """Return the literal path whose JSON form is `path`."""
    if path.startswith('"') and (match := _QUOTED_PATH.fullmatch(path)):
        escaped = match[1].encode(errors="surrogatepass")
        return escaped.decode("unicode_escape").encode("latin-1").decode(errors="surrogateescape")
    return path


def encode_path_argument(path: str) -> str:
    """Return the JSON form of a caller's `path`, which may be in that form already."""
    return quote_path(path) if UNDECODABLE_BYTE.search(path) else path


def canonicalize_path(path: str) -> str:
    """Return the spelling of the JSON form `path` that a grant has. It has no line break."""
    literal = decode_path(path)
    return quote_path(literal) if _CONTROL_CHARACTER.search(literal) else encode_path(literal)


def quote_path(path: str) -> str:
    """Quote the literal `path` as Git does, if it has a character that needs an escape."""
    escaped = _SPECIAL_CHARACTER.sub(_escape_character, path)
    return path if escaped == path else f'"{escaped}"'


def _escape_character(match: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="surrogateescape"))

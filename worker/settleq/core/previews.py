"""Previews: short, one-line, redacted summaries of content, safe to show in listings and logs.

Facts and `stored` references hold the digest of a preview, so the output must not change.
"""

import re

from settleq.protocol.commands import Admit, Store
from settleq.protocol.tools import Apply, Delete, Edit, MultiEdit, Patch, Rename, Write, WriteText

_MAX_TEXT_LENGTH = 160
_REDACTION_MARKER = "[redacted]"

# Text is truncated before it is redacted, so each alternative also matches a truncated secret,
# which ends in "…". The text may be JSON, in which a word can start after an escape such as \n.
# Each alternative has one capturing group: the prefix before the secret, which is not redacted.
_WORD_START = r"(?: \b | (?<=\\[nrt]) )"
_ASSIGNMENT = r"""(?:\\?["'])?\]? (?:\ *:\ *\w+\ *(?==))?+ \s*(?:=>|[:=]=?)\s*+"""
_CODE_EXPRESSION = (
    r"""(?: [a-z_.]+[(\[)] | (?:lambda|str|int|bytes|none|true|false)\b ) [^"'\n]*+ (?:\n|\Z)"""
)
_SECRET_VALUE = r"""(?: [bfru]?(?:"{3}|'{3}|\(\s*\n|[|>]-?\s*\n) .* | [^\n]+ )"""
_SECRET_PATTERN = re.compile(
    rf"""
      (-----BEGIN[A-Z ]*PRIVATE\ KEY[A-Z ]*-----) .*
    | (://[^\s/:@]*:) (?! \d+(?:[/"',)]|\s|\Z) ) (?: [^\s/]+… | \S+(?=@) | [^\s/]+\Z )
    | ({_WORD_START} (?: bearer\ + | basic\ +(?!(?-i:[A-Za-z][a-z]+)(?![\w+/=])) ))
      (?: [\w.~+/=-]{{8,}} | [\w.~+/=-]+(?=…) )
    | ((?:passw(?:or)?d|passphrase|secret|credential|authorization|(?:pass|pwd)(?-i:(?![a-z])))
        [\w.-]* {_ASSIGNMENT}) {_SECRET_VALUE}
    # These words are common in code, so `key=len)` and `tokens = lex(text)` must not match.
    | ((?!(?<=\ in\ )\w+s:) (?:token|key|auth)s? (?-i:(?![a-z])) [\w.-]* (?>{_ASSIGNMENT}))
      (?!{_CODE_EXPRESSION}) {_SECRET_VALUE}
    | (--[\w-]*(?:password|secret|token|key)\ +) [^\n]+
    | ({_WORD_START} (?:gh[pousr]_|github_pat_|glpat-|[sr]k-|[sr]k_(?:live|test)_|xox[a-z]-
        |hf_|npm_|pypi-)) [\w-]+
    | ({_WORD_START} (?-i:AKIA|ASIA|AIza|eyJ)) [\w.-]+
    # Random strings mix letters and digits, unlike the words of a long identifier or path.
    | () (?<![\w+/-]) (?=[\w+/-]*? (?:\d[a-z]+\d|\d{{8}})) (?: [\w+/-]{{32,}}=* | [\w+/-]+(?=…) )
    | () (?=[a-z]*\d) [a-z\d]{{32,}}
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL | re.ASCII,
)
# Most text has no secret, and these two patterns establish that several times faster.
_KEYWORD_PREFILTER = re.compile(
    r"-----|://|bearer|basic|pass|pwd|secret|token|key|credential|auth|gh[pousr]_|github_pat_"
    r"|glpat-|[sr]k[-_]|xox|hf_|npm_|pypi-|akia|asia|aiza|eyj"
)
_LONG_WORD_PREFILTER = re.compile(
    r"(?<![\w+/-])(?:[\w+/-]{32}|[a-zA-Z_+/-]*+\d[\w+/-]*+…)", re.ASCII
)


def redact_text(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Truncate `text` to `max_length` characters, redact secrets, and escape unprintable text."""
    ellipsis = "…" if len(text) > max_length else ""
    preview = text[:max_length] + ellipsis
    if _KEYWORD_PREFILTER.search(preview.lower()) or _LONG_WORD_PREFILTER.search(preview):
        preview = _SECRET_PATTERN.sub(_redact_match, preview)
    if not preview.isprintable():
        preview = repr(preview)[1:-1]
    return preview.removesuffix(ellipsis) + ellipsis


def build_preview(command: Admit | Store) -> str:
    """Return the redacted summary of the tool, actor, message and change in `command`."""
    match command.args:
        case Write(content=content) | WriteText(content=content):
            change = redact_text(content)
        case Edit(_, old_text, new_text) | Rename(old_text, new_text):
            half_length = _MAX_TEXT_LENGTH // 2
            change = f"{redact_text(old_text, half_length)} → {redact_text(new_text, half_length)}"
        case Patch(files):
            change = f"{len(files)} file(s)"
        case MultiEdit(edits):
            change = f"{len(edits)} edit(s)"
        case Delete(path):
            change = redact_text(path)
        case Apply(entries, upload):
            change = (
                f"{upload.size} uploaded byte(s)" if upload else f"{len(entries or ())} file(s)"
            )
    actor_suffix = f" by {redact_text(command.actor)}" if command.actor else ""
    message_suffix = f" ({redact_text(command.message)})" if command.message else ""
    return f"{command.tool}{actor_suffix}{message_suffix}: {change}"


def _redact_match(match: re.Match[str]) -> str:
    return match[match.lastindex or 0] + _REDACTION_MARKER

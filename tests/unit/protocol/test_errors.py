"""The error codes in the code, compared with those in the documentation."""

import re
from pathlib import Path
from typing import get_args

from settleq.protocol.errors import NoEffectCode, RefusalCode, RejectionCode

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"
# The table in git.md covers edits and reads. These are the codes of moves, and the client's
# fallback for a failure whose result has no code.
UNLISTED_NO_EFFECT_CODES = {
    "ambiguous_squash",
    "failed",
    "merge_conflict",
    "would_drop_commits",
    "would_revert_merged",
}


def read_page(page_name):
    return (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")


def parse_codes(text):
    return set(re.findall(r"`(\w+)`", text))


def parse_code_table(page):
    """Return the codes in the first column of the table in `page` whose heading is `code`."""
    rows = re.search(r"^\| `code` \|.*\n((?:\|.*\n)+)", page, re.MULTILINE)[1]
    return {*parse_codes(row.split("|")[1]) for row in rows.splitlines()}


def test_no_effect_codes_match_documentation():
    documented_codes = parse_code_table(read_page("git.md"))
    assert documented_codes | UNLISTED_NO_EFFECT_CODES == set(get_args(NoEffectCode))


def test_rejection_codes_match_documentation():
    page = read_page("protocol.md")
    assert "`poison`" in page  # It is described below the table.
    assert parse_code_table(page) | {"poison"} == set(get_args(RejectionCode))


def test_refusal_codes_match_documentation():
    row = re.search(r"^\| `refused` \|[^|]*\|(.*)", read_page("protocol.md"), re.MULTILINE)[1]
    assert parse_codes(row) == set(get_args(RefusalCode))

import json

import pytest

from settleq.core.previews import build_preview, redact_text
from settleq.protocol.decoding import decode_command
from tests.support.commands import build_admit, encode_json

# No template contains any of these characters, so a partial leak is detectable.
SECRET = "Q7Z9Q8Z7"
SECRET_TEMPLATES = [
    *[
        f"use {prefix}%s now"
        for prefix in ("ghp_", "github_pat_", "glpat-", "sk-", "sk_live_", "xoxb-")
    ],
    *[
        f"use {prefix}%s now"
        for prefix in ("hf_", "npm_", "pypi-", "AKIA", "AIza", "eyJa.b.", "Bearer ")
    ],
    "-----BEGIN RSA PRIVATE KEY-----\n%s\n-----END RSA PRIVATE KEY-----",
    *["password=%s", "DB_PASS=%s", "pwd: %s", 'apiKey = "a %s"', "secret := `%s`", "KEY=%s"],
    *['{"token": "%s"}', "env['API_KEY'] = '%s'", "password: str = '%s'", ":auth => '%s'"],
    *['token = getenv("T", "%s")', 'key: str = "%s"', 'password = """\n%s\n"""', "secret: |\n %s"],
    *['token = (\n "%s"\n)', "Authorization: Basic %s", "login --password %s", "/x?key=%s&a=b"],
    *["postgres://me:%s@db/x", "redis://:%s@db", "https://me:a@%s@db", "first\nghp_%s"],
]


@pytest.mark.parametrize("template", SECRET_TEMPLATES)
def test_redact_text_redacts_secret_at_every_truncation_length(template):
    # A dead letter's preview is the command's JSON, including its escape sequences.
    for text in template % SECRET, json.dumps(template % SECRET):
        assert "[redacted]" in redact_text(text)
        for max_length in range(len(text) + 1):
            assert not set(redact_text(text, max_length)) & set(SECRET), max_length


@pytest.mark.parametrize("secret", ["0a1b" * 16, "Qw7rT9/x" * 5, "1234567890" * 4])
def test_redact_text_redacts_random_string_even_when_truncated(secret):
    assert redact_text(f"use {secret} now") == "use [redacted] now"
    previews = {redact_text(f"use {secret}", max_length) for max_length in range(12, 40)}
    assert previews == {"use [redacted]…"}


@pytest.mark.parametrize(
    ("template", "secret"),
    [("amqp://me:%s@host/x", "a/b"), ("DB_PASS=%s", "ab(cd"), ("use %s now", "aB" * 16 + "1")],
)
def test_redact_text_redacts_secret_that_resembles_path_code_or_identifier(template, secret):
    assert redact_text(template % secret) == template % "[redacted]"


@pytest.mark.parametrize(
    "code",
    [
        *["def add(a, b): return a + b", "sorted(names, key=len)", "for key in keys: pass"],
        *["rows.sort(key=lambda row: row.id)", "tokens = lex(text)", "def f(token: str) -> int:"],
        *['author = "Ada"', "passed = 3", "keyboard: qwerty", "Add basic functionality"],
        *["http://localhost:8080", "https://example.org:8443/a@b", "task-runner é 😀"],
        *["def test_that_sha256_digests_never_change():", "src/app/v2/components/navigation/menu"],
    ],
)
def test_redact_text_keeps_ordinary_code(code):
    assert redact_text(code) == code


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n\x1b[2J\0\u202e\ud800", r"a\n\x1b[2J\x00\u202e\ud800"),
        ("a " * 80, "a " * 80),
        ("a " * 81, "a " * 80 + "…"),
        ("password=a\nname=b", r"password=[redacted]\nname=b"),
    ],
    ids=["control_characters", "at_limit", "over_limit", "line_after_secret"],
)
def test_redact_text_returns_one_bounded_line(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"args": {"path": "a", "content": "pwd=a"}}, "Write: pwd=[redacted]"),
        ({"actor": "ghp_a", "message": "sk-a"}, "Write by ghp_[redacted] (sk-[redacted]): from o"),
        (
            {"tool": "Edit", "args": {"path": "a", "old_string": "sk-a", "new_string": "sk-b"}},
            "Edit: sk-[redacted] → sk-[redacted]",
        ),
        ({"tool": "Patch", "args": {"files": [{"path": "a", "content": "x"}]}}, "Patch: 1 file(s)"),
    ],
)
def test_build_preview_redacts_every_field(fields, expected):
    request = decode_command(encode_json(build_admit("o", **fields)))
    assert build_preview(request.command) == expected

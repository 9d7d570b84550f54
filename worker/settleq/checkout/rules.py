"""Giving a checkout the served repository's rules for `git add`."""

import re
from pathlib import Path

from settleq.checkout.repository import STATE_DIRECTORY, CheckoutRepository
from settleq.checkout.state import replace_file
from settleq.git.staging_rules import join_rules, read_user_rules
from settleq.protocol.reads import CONVERSION_CONFIG_KEYS, StagingRules

_BLOCK_START = b"# From the served repository. settleq rewrites this block, so add yours below.\n"
_BLOCK_END = b"# End of the served repository's rules.\n"
_BLOCK = re.compile(
    rb"%s.*?%s(\r?\n)?" % (re.escape(_BLOCK_START.rstrip()), re.escape(_BLOCK_END.rstrip())),
    re.DOTALL,
)
"""It also matches after an editor has saved the file with CRLF, or without its final newline."""
_MANIFEST_PATTERNS = b".settleq-checkout\n.settleq-checkout.????????\n"
"""The manifest of version 0.1.0, and its temporary files."""
_DEFAULT_ATTRIBUTES_PATH = f"{STATE_DIRECTORY}/attributes"
_PLAIN_VALUE = re.compile(r"[\w ,.-]*", re.ASCII)


def install_rules(repository: CheckoutRepository, rules: StagingRules) -> None:
    """Make `rules` apply to every Git command in `repository`, and keep the user's own."""
    info_directory = repository.git_directory / "info"
    info_directory.mkdir(exist_ok=True)
    _write_block(info_directory / "exclude", rules.exclude + _MANIFEST_PATTERNS)
    _write_block(info_directory / "attributes", rules.attributes)
    # The owner's response is input too, so it cannot choose a key that runs a command.
    config = {
        key: value
        for key, value in rules.config.items()
        if key in CONVERSION_CONFIG_KEYS and _PLAIN_VALUE.fullmatch(value)
    }
    if rules.default_attributes:
        user_rules = read_user_rules(repository.git, "attributes", _DEFAULT_ATTRIBUTES_PATH)
        content = join_rules(user_rules, rules.default_attributes)
        _write_if_changed(repository.root / _DEFAULT_ATTRIBUTES_PATH, content)
        config["core.attributesFile"] = _DEFAULT_ATTRIBUTES_PATH
    lines = [f"\t{key.removeprefix('core.')} = {value}\n" for key, value in config.items()]
    _write_if_changed(repository.state_directory / "config", f"[core]\n{''.join(lines)}".encode())


def _write_block(path: Path, rules: bytes) -> None:
    user_rules = _BLOCK.sub(b"", path.read_bytes()) if path.exists() else b""
    _write_if_changed(path, join_rules(_BLOCK_START, rules, _BLOCK_END, user_rules))


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        replace_file(path, content)

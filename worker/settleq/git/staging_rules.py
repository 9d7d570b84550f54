"""Reading the rules outside a repository's trees that decide what `git add` stores."""

import codecs
import os
import re
from pathlib import Path
from typing import Literal

from settleq.git.command import GitCommand
from settleq.git.config import GitConfig, find_system_attributes_file, get_xdg_path
from settleq.protocol.reads import CONVERSION_CONFIG_KEYS, StagingRules
lazy from settleq.git.repository import Repository  # Only an annotation uses it.

_FILTER_KEY = re.compile(r"filter\.(.+)\.(clean|process|required)", re.DOTALL)
_COMMENT_LINE = re.compile(rb"^#.*\n", re.MULTILINE)
_CONFIG_KEYS = frozendict(ignore="core.excludesFile", attributes="core.attributesFile")


def read_staging_rules(repository: Repository) -> StagingRules:
    """Return the current rules of `repository`, without their comments."""
    git, config = repository.command, repository.load_config()
    info_directory = repository.common_directory / "info"

    def join_without_comments(*contents: bytes) -> bytes:
        return _COMMENT_LINE.sub(b"", join_rules(*contents))

    return StagingRules(
        exclude=join_without_comments(
            read_user_rules(git, "ignore"), _read_rules(info_directory / "exclude")
        ),
        attributes=join_without_comments(_read_rules(info_directory / "attributes")),
        default_attributes=join_without_comments(
            _read_rules(find_system_attributes_file()), _read_rules(config.global_attributes_file)
        ),
        config={key: config.values[key] for key in CONVERSION_CONFIG_KEYS if key in config.values},
        filters=tuple(sorted(list_filters(config, include_required=True))),
    )


def read_user_rules(
    git: GitCommand, name: Literal["ignore", "attributes"], ignored_path: str | None = None
) -> bytes:
    """Return the user's file of `name` rules, as if no setting had the value `ignored_path`."""
    arguments = ("config", "--type=path", "-z", "--get-all", _CONFIG_KEYS[name])
    values = os.fsdecode(git.run(*arguments, ok_statuses=(0, 1)).stdout).split("\0")[:-1]
    *_, path = get_xdg_path(name), *(value for value in values if value != ignored_path)
    return _read_rules(git.directory / path)


def list_filters(config: GitConfig, *, include_required: bool) -> set[str]:
    """Return the filters that have a command to clean or, if `include_required`, must have one."""
    return {
        match[1]
        for key, value in config.values.items()
        if (match := _FILTER_KEY.fullmatch(key))
        and (include_required and config.is_enabled(key) if match[2] == "required" else value)
    }


def join_rules(*contents: bytes) -> bytes:
    """Concatenate files of rules, each of which may have a BOM, or lack its final newline."""
    lines = (content.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n") for content in contents)
    return b"".join(line + b"\n" for line in lines if line)


def _read_rules(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError:
        return b""  # Git skips such a file too.

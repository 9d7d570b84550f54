"""Reference implementations, written from docs/protocol.md, that share no code with the product."""

import json
import math
import re
import unicodedata
import zlib
from contextlib import suppress

NOT_JSON = sentinel("NOT_JSON")
MAX_COMMAND_BYTES = 8 * 2**20
IGNORABLE_CODE_POINTS = dict.fromkeys(
    [*range(0x200C, 0x2010), *range(0x202A, 0x202F), *range(0x206A, 0x2070), 0xFEFF]
)
WINDOWS_DEVICE_PATTERN = re.compile(
    r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]|lpt0) *(\.|\Z)", re.IGNORECASE | re.ASCII
)


def parse_strict_json(text):
    """Return the value of `text`, or `NOT_JSON` if it is not strict JSON."""

    def require(condition):
        if not condition:
            raise ValueError

    def build_object(pairs):
        fields = dict(pairs)
        constructor = fields.get("constructor")
        require(len(fields) == len(pairs) and "__proto__" not in fields)
        require(not (isinstance(constructor, dict) and "prototype" in constructor))
        return fields

    def parse_number(number_type, literal):
        require(math.isfinite(float(literal)))
        return number_type(literal)

    try:
        value = json.loads(
            text.decode(),
            object_pairs_hook=build_object,
            parse_int=lambda literal: parse_number(int, literal),
            parse_float=lambda literal: parse_number(float, literal),
            parse_constant=lambda _: require(False),
        )
        format_sorted_json(value).encode()  # Raises on a lone surrogate.
    except ValueError, RecursionError:
        return NOT_JSON
    return value


def format_sorted_json(value):
    """Format `value` for comparison. Unlike `==`, this distinguishes 1, 1.0 and true."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def measure_value(value):
    """Return the depth of `value` and its value count."""
    level, depth, value_count = [value], -1, 0
    while level:
        depth, value_count = depth + 1, value_count + len(level)
        containers = (item for item in level if isinstance(item, dict | list))
        level = [*(item.values() if isinstance(item, dict) else item) for item in containers]
    return depth, value_count


def remove_null_fields(value):
    if isinstance(value, dict):
        return {key: remove_null_fields(item) for key, item in value.items() if item is not None}
    return [remove_null_fields(item) for item in value] if isinstance(value, list) else value


def is_valid_path(path):
    components = path.split("/")
    return (
        len(path.encode()) <= 4096
        and len(components) <= 65
        and all(map(is_valid_component, components))
    )


def is_admissible_path(path):
    """Return whether a proof can sign `path`, which may be tracked in spite of the path policy."""
    return (
        len(path.encode()) <= 4096
        and not any(unicodedata.category(character) == "Cc" for character in path)
        and {"", ".", "..", ".git"}.isdisjoint(path.split("/"))
    )


def is_valid_component(component):
    composed = unicodedata.normalize("NFC", component.translate(IGNORABLE_CODE_POINTS))
    casefolded = unicodedata.normalize("NFC", composed.casefold())
    return (
        1 <= len(component.encode()) <= 255
        and not component.endswith((".", " "))
        and not any(
            unicodedata.category(character) == "Cc" or character in '\\<>:"|?*'
            for character in component
        )
        and not WINDOWS_DEVICE_PATTERN.match(component)
        and casefolded not in (".git", "git~1")
        and not component.translate(IGNORABLE_CODE_POINTS)
        .lower()
        .startswith((".git\ufffe", ".git\uffff"))
        and (casefolded != ".gitattributes" or component == casefolded)
    )


def extract_command(job_data):
    """Return the command in `job_data`, or None if it is not a valid job."""
    with suppress(zlib.error):
        job_data = zlib.decompress(job_data)
    match parse_strict_json(job_data):
        case ["settleq.apply", None, [str(command)], dict(keywords)] if not keywords:
            return command.encode()
    return None


def is_oversized_when_decompressed(job_data):
    """Return whether `job_data` inflates past the command limit, even if its end is invalid."""
    return len(zlib.decompressobj().decompress(job_data, MAX_COMMAND_BYTES + 1)) > MAX_COMMAND_BYTES

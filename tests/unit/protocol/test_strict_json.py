"""The byte-level JSON checks, compared with a model that builds the complete tree."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from settleq.protocol.errors import RejectedError
from settleq.protocol.strict_json import find_exceeding_field, measure_json, parse_json


class ObjectPairs(list):
    """A JSON object as a list of (key, value) pairs, so that it can have duplicate keys."""


strings = st.sampled_from(["", "a", "é", '"', "\\", '\\"', "[]", "[", "}", ",", '","', "\\\\"])
trees = st.recursive(
    st.sampled_from([None, 1, -2.5]) | strings,
    lambda children: (
        st.lists(children, max_size=4)
        | st.lists(st.tuples(strings, children), max_size=4).map(ObjectPairs)
    ),
    max_leaves=12,
)
whitespace_strings = st.sampled_from(["", " ", "\r\n\t"])


def encode_tree(tree, whitespace):
    """Encode `tree` with `whitespace` between tokens. A single space also escapes all strings."""
    if isinstance(tree, ObjectPairs):
        members = ",".join(
            f"{encode_tree(key, whitespace)}:{encode_tree(value, whitespace)}"
            for key, value in tree
        )
        return f"{{{whitespace}{members}}}"
    if isinstance(tree, list):
        return f"[{whitespace}{','.join(encode_tree(item, whitespace) for item in tree)}]"
    if isinstance(tree, str) and whitespace == " ":
        return '"' + "".join(f"\\u{ord(character):04x}" for character in tree) + '"'
    return json.dumps(tree, ensure_ascii=False) + whitespace


def iter_nodes(tree, depth=0):
    """Yield each node of `tree` with its depth."""
    yield tree, depth
    if isinstance(tree, list):
        for child in tree:
            yield from iter_nodes(child[1] if isinstance(tree, ObjectPairs) else child, depth + 1)


@settings(max_examples=250)
@given(trees, whitespace_strings)
def test_measure_json_enforces_exact_limits(tree, whitespace):
    depths = [depth for _, depth in iter_nodes(tree)]
    depth, value_count, text = max(depths), len(depths), encode_tree(tree, whitespace).encode()
    cases = [(depth, value_count, False), (depth, 999, False), (99, value_count - 1, True)]
    if depth:
        cases.append((depth - 1, 999, True))
    for max_depth, max_values, is_over_limit in cases:
        assert (measure_json(text, max_depth, max_values) is None) == is_over_limit
        if max_values > 1:
            field = find_exceeding_field(b'{"f":%b,"g":1}' % text, max_depth, max_values)
            assert field == ("f" if is_over_limit else None)


@settings(max_examples=250)
@given(trees, whitespace_strings)
def test_parse_json_rejects_only_duplicate_keys(tree, whitespace):
    text = encode_tree(tree, whitespace).encode()
    if any(
        isinstance(node, ObjectPairs) and len(dict(node)) < len(node)
        for node, _ in iter_nodes(tree)
    ):
        with pytest.raises(RejectedError, match="repeats the key"):
            parse_json(text, measure_json(text, 64, 1000))
    else:
        assert parse_json(text, measure_json(text, 64, 1000)) == json.loads(text)

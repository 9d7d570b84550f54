import pytest

from settleq.core.subjects import (
    OPENING_SUBJECT,
    build_stored_subject,
    build_transition_subject,
    is_operation_subject,
)


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ("agent-1:edit.2", True),
        (OPENING_SUBJECT, False),
        (build_stored_subject("a"), False),
        (build_transition_subject("e", "a"), False),
    ],
)
def test_is_operation_subject_accepts_only_operation_ids(subject, expected):
    assert is_operation_subject(subject) is expected

"""The cause and the remedy of each dead letter that a replay leaves unresolved."""

from settleq.core.rules.replay import ReplayVerdict

_CAUSES: frozendict[str, str] = frozendict(
    generated_id="The client generated its id, so its caller may have retried under another.",
    open_ended=(
        "It has neither `base` nor `deadline`, so its producer may have retried under another id."
    ),
    expired="Its `deadline` has passed.",
    ambiguous="Another dead letter has a different command for the same operation.",
    pause="The pause would hold the workspace, and its producer no longer waits to end it.",
    early_unpause="It was sent before its pause held the workspace, which may now be in use.",
    move="It would move the head, to a commit that Git may no longer have.",
    transition="The episode may have had later transitions, or a retry of this one.",
    active_operation="The operation is waiting or admitted, and may be a later retry.",
    poison="It crashed workers or raised an unexpected error, and may do so again.",
    incomplete="It holds no complete command.",
    stale_base="The head that it expects is not the current head.",
    busy="The workspace is reserved, or has waiting operations.",
    line_full="The workspace's wait queue is full.",
    episode_closed="Its episode is closed.",
    evidence_unavailable="Its stored input is missing.",
    no_offer="There is no rewind to undo.",
    bad_transition="The episode's state does not allow its `action`.",
    still_alive="The episode's last activity is more recent than `older_than`.",
    ended="The operation has ended, or is a granted pause, so it cannot be cancelled.",
)
_TRANSIENT_REASONS = ("busy", "line_full", "no_offer", "bad_transition", "still_alive")


def format_verdict(verdict: ReplayVerdict, dead_letter_id: str) -> str:
    """Describe the `skipped` or `failing` `verdict` of `dead_letter_id`, and its remedy."""
    replay_command = f"`settleq dlq replay {dead_letter_id}`"
    purge_remedy = f"To remove it, run `settleq dlq purge {dead_letter_id}`."
    if verdict.is_final and verdict.reason != "ended":
        return (
            f"It was not applied, and never can be under its id, which is refused as"
            f" `{verdict.reason}`. {purge_remedy}"
        )
    cause = _CAUSES[str(verdict.reason)]
    if verdict.reason == "incomplete":
        return f"{cause} To apply it, send it again from its producer. {purge_remedy}"
    if verdict.status == "skipped":
        return f"{cause} To apply it, run {replay_command}."
    remedy = purge_remedy
    if verdict.reason in _TRANSIENT_REASONS:
        remedy = f"To try again later, run {replay_command}."
    return f"{cause} Nothing was recorded. {remedy}"

"""A reference model of the protocol, written from its documentation with no product code.

`Model.apply_command` returns the fields that a reply must have. It covers only commands that
decode. Where the documentation leaves a choice, a comment states the one that the ledger makes.
"""

import json
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256

from tests.support.commands import compute_proof

MOVE_KINDS = ("rewind", "undo", "rebase")
CLOSING_ACTIONS = ("close", "recover")
SIGNED_OPEN_FIELDS = ("owner", "repository", "commit", "tree")
EPISODE_TRANSITIONS = frozendict(
    {
        ("resume", "detached"): "open",
        ("resume", "open"): "open",
        ("checkpoint", "open"): "open",
        ("detach", "open"): "detached",
        ("close", "open"): "closed",
        ("recover", "detached"): "closed",
    }
)


class OpaqueValue:
    """A value that the ledger chooses. It binds to the first value that it is matched against."""

    value = None

    def __repr__(self):
        return f"OpaqueValue({self.value})"


def match_reply(expected, actual):
    """Return whether `actual` has every field of `expected`, and bind its opaque values."""
    if isinstance(expected, OpaqueValue):
        expected.value = expected.value or actual
        return actual is not None and expected.value == actual
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            match_reply(value, actual.get(key)) for key, value in expected.items()
        )
    return type(expected) is type(actual) and expected == actual


def encode_body(command):
    """Encode the fields of `command` that distinguish a retry from a conflict."""
    body = {
        key: value
        for key, value in command.items()
        if value is not None and key not in ("proof", "deadline")
    }
    return json.dumps(body, sort_keys=True)


class RejectedError(Exception):
    """A rejection, whose only argument is its code."""


def reject_unless(condition, code):
    if not condition:
        raise RejectedError(code)


def verify_proof(command, *signed_lines):
    reject_unless(command["proof"] == compute_proof(*signed_lines), "bad_proof")


def build_refusal(code):
    return {"status": "refused", "code": code}


@dataclass
class Operation:
    command: dict | None
    """`None` if a `cancel` arrived first."""
    reply: dict
    release_body: str | None = None
    """The encoded body of the `settle` or `unpause` that released the reservation."""
    is_cancelled: bool = False


@dataclass
class Episode:
    last_activity_time: float
    head: dict
    state: str = "open"
    checkpoint_count: int = 0
    labels: dict = field(default_factory=dict)


class Model:
    """All workspaces, and the current time `now` in seconds since the epoch."""

    def __init__(self, now):
        self.now = now
        self.workspaces = {}

    def apply_command(self, command):
        workspace_id = command["workspace"]
        try:
            if workspace_id not in self.workspaces:
                reject_unless(command["type"] == "open", "unknown_workspace")
                verify_proof(command, "open", workspace_id, *map(command.get, SIGNED_OPEN_FIELDS))
                self.workspaces[workspace_id] = Workspace(self, command)
                return self.workspaces[workspace_id].apply_open(command) | {"adopted": False}
            family = "move" if command["type"] in MOVE_KINDS else command["type"]
            handler = getattr(self.workspaces[workspace_id], f"apply_{family}")
            return {"adopted": False} | handler(command)
        except RejectedError as error:
            return {"status": "rejected", "code": str(error), "adopted": False}

    def sweep_waiters(self):
        for workspace in self.workspaces.values():
            workspace.refuse_waiters(workspace.is_expired, "expired")


class Workspace:
    """One workspace. Each `apply_*` method returns the expected reply to one command type."""

    def __init__(self, model, open_command):
        self.model = model
        self.open_command = open_command
        self.id = open_command["workspace"]
        self.heads = []
        self.wait_queue = []
        self.holder_id = None
        self.undo_revision = None
        self.operations = {}
        self.episodes = {}
        self.transitions = {}
        """The encoded body and the outcome of each transition, by episode id and transition id."""
        self.append_head(open_command, epoch=1)

    def append_head(self, target, epoch=None):
        """Add and return a head with the `commit` and `tree` of `target`."""
        head = {
            "epoch": epoch or self.heads[-1]["epoch"],
            "revision": len(self.heads) + 1,
            "event": OpaqueValue(),
            "commit": target["commit"],
            "tree": target["tree"],
        }
        self.heads.append(head)
        return head

    def is_current_head(self, head):
        return head == self.heads[-1] | {"event": self.heads[-1]["event"].value}

    def is_expired(self, command):
        deadline = command.get("deadline")
        return deadline and datetime.fromisoformat(deadline).timestamp() < self.model.now

    def is_pause_token(self, token, operation_id):
        token_digest = self.operations[operation_id].command.get("lock")
        return token is not None and sha256(token.encode()).hexdigest() == token_digest

    def refuse_waiters(self, predicate, code):
        """Refuse with `code` each waiter whose command satisfies `predicate`."""
        for operation_id in list(self.wait_queue):
            if predicate(self.operations[operation_id].command):
                self.wait_queue.remove(operation_id)
                self.operations[operation_id].reply = build_refusal(code)

    def grant_next_operation(self):
        while self.wait_queue and not self.holder_id:
            operation_id = self.wait_queue.pop(0)
            operation = self.operations[operation_id]
            if self.is_expired(operation.command):
                operation.reply = build_refusal("expired")
                continue
            self.holder_id = operation_id
            operation.reply = {
                "status": "paused",
                "dispatch": OpaqueValue(),
                "base": self.heads[-1],
            }
            if operation.command["type"] == "admit":
                self.undo_revision = None
                operation.reply |= {
                    "status": "admitted",
                    "paths": [operation.command["args"]["path"]],
                    "profile": OpaqueValue(),
                    "admitted_at": OpaqueValue(),
                    "cancel_requested": False,
                }

    def release_reservation(self, command, reply):
        operation = self.operations[self.holder_id]
        operation.reply, operation.release_body = reply, encode_body(command)
        self.holder_id = None
        self.grant_next_operation()
        return reply

    def adopt_retry(self, command):
        """Return the reply to `command` if it is a retry, or else `None`."""
        operation = self.operations.get(command["operation"])
        if operation and operation.command:
            reject_unless(encode_body(operation.command) == encode_body(command), "conflict")
            return self.read_operation(command["operation"]) | {"adopted": True}
        return None

    def read_operation(self, operation_id):
        # A waiter expires when a command names it, when it reaches the front, or in the sweep.
        self.refuse_waiters(
            lambda waiter: waiter["operation"] == operation_id and self.is_expired(waiter),
            "expired",
        )
        operation = self.operations.get(operation_id)
        return operation.reply if operation else {"status": "unknown"}

    def record_operation(self, command, reply):
        self.operations[command["operation"]] = Operation(command, reply)
        return reply

    def apply_open(self, command):
        reject_unless(encode_body(command) == encode_body(self.open_command), "conflict")
        return {"status": "opened", "head": self.heads[0], "adopted": True}

    def apply_admit(self, command):
        if reply := self.adopt_retry(command):
            return reply
        reject_unless("profile" not in command, "unknown_profile")
        if episode_id := command.get("episode"):
            reject_unless(episode_id in self.episodes, "unknown_episode")
        if command["operation"] in self.operations:
            return build_refusal("cancelled")
        if self.is_expired(command):  # This takes precedence over every other refusal.
            return self.record_operation(command, build_refusal("expired"))
        if episode_id and self.episodes[episode_id].state == "closed":
            return self.record_operation(command, build_refusal("episode_closed"))
        if "base" in command and not self.is_current_head(command["base"]):
            return self.record_operation(command, build_refusal("stale_base"))
        if "base" in command and (self.holder_id or self.wait_queue):
            return self.record_operation(command, build_refusal("busy"))
        self.record_operation(command, {"status": "waiting"})
        self.wait_queue.append(command["operation"])
        self.grant_next_operation()
        return self.operations[command["operation"]].reply

    apply_pause = apply_admit

    def apply_cancel(self, command):
        operation_id = command["operation"]
        previous_status = self.read_operation(operation_id)["status"]
        operation = self.operations.setdefault(
            operation_id, Operation(None, build_refusal("cancelled"))
        )
        if operation_id in self.wait_queue:
            self.refuse_waiters(lambda waiter: waiter["operation"] == operation_id, "cancelled")
        elif previous_status == "admitted":
            operation.reply["cancel_requested"] = True
        # A `cancel` that has no effect is not recorded, so its retry is not adopted.
        adopted = operation.is_cancelled
        operation.is_cancelled |= previous_status in ("unknown", "waiting", "admitted")
        return operation.reply | {"adopted": adopted}

    def apply_settle(self, command):
        operation_id, outcome = command["operation"], command["outcome"]
        operation = self.operations.get(operation_id)
        if operation and operation.reply["status"] == "settled":
            reject_unless(operation.release_body == encode_body(command), "conflict")
            return operation.reply | {"adopted": True}
        reject_unless(operation and operation.reply["status"] == "admitted", "not_admitted")
        admitted, is_successor = operation.reply, outcome["kind"] == "successor"
        signed_lines = [outcome["kind"], self.id, operation_id, command["dispatch"]]
        if is_successor:
            signed_lines += map(outcome.get, ("parent", "commit", "tree", "profile"))
            signed_lines += outcome["paths"]
        verify_proof(command, *signed_lines)
        reject_unless(command["dispatch"] == admitted["dispatch"].value, "mismatch")
        if is_successor:
            base = admitted["base"]
            reject_unless(outcome["parent"] == base["commit"], "mismatch")
            reject_unless(outcome["paths"] == admitted["paths"], "mismatch")
            reject_unless(outcome["profile"] == admitted["profile"].value, "mismatch")
            reject_unless(all(outcome[key] != base[key] for key in ("commit", "tree")), "mismatch")
        result_size = len(json.dumps(command["result"], separators=",:"))
        max_result_bytes = operation.command.get("max_result_bytes", 1 << 20)
        reject_unless(result_size <= max_result_bytes, "result_limit")
        successor = None
        if is_successor:
            successor = self.append_head(outcome)
            if episode_id := operation.command.get("episode"):
                self.episodes[episode_id].last_activity_time = self.model.now
        reply = {key: admitted[key] for key in ("dispatch", "base", "paths", "profile")}
        reply |= {"status": "settled", "kind": outcome["kind"], "result": command["result"]}
        return self.release_reservation(command, reply | {"committed_successor": successor})

    def apply_unpause(self, command):
        operation_id = command["operation"]
        operation = self.operations.get(operation_id)
        if operation and operation.reply["status"] == "unpaused":
            # A token and a proof are both only credentials, so no two bodies conflict.
            return operation.reply | {"adopted": True}
        reject_unless(operation and operation.reply["status"] == "paused", "not_admitted")
        if "token" in command:
            reject_unless(self.is_pause_token(command["token"], operation_id), "bad_proof")
        else:
            verify_proof(command, "unpause", self.id, operation_id, command["dispatch"])
            reject_unless(command["dispatch"] == operation.reply["dispatch"].value, "mismatch")
        return self.release_reservation(command, {"status": "unpaused"})

    def apply_move(self, command):
        if reply := self.adopt_retry(command):
            return reply
        if command["operation"] in self.operations:
            return build_refusal("cancelled")
        kind, head = command["type"], self.heads[-1]
        signed_lines = [command["head"]["event"], command["commit"], command["tree"]]
        if kind == "rewind":
            signed_lines.append(str(command["revision"]))
        verify_proof(command, kind, self.id, command["operation"], *signed_lines)
        if not self.is_current_head(command["head"]):
            return self.record_operation(command, build_refusal("stale_base"))
        if self.holder_id and not self.is_pause_token(command.get("token"), self.holder_id):
            return self.record_operation(command, build_refusal("busy"))
        if kind == "undo" and not self.undo_revision:
            return self.record_operation(command, build_refusal("no_offer"))
        if kind != "rebase":
            revision = command.get("revision", self.undo_revision)
            reject_unless(revision < head["revision"], "mismatch")
            reject_unless(command["tree"] == self.heads[revision - 1]["tree"], "mismatch")
        self.undo_revision = head["revision"] if kind == "rewind" else None
        epoch = head["epoch"] + 1 if kind == "rebase" else head["epoch"]
        new_head = self.append_head(command, epoch)
        return self.record_operation(command, {"status": "moved", "kind": kind, "head": new_head})

    def build_episode_reply(self, episode_id, status="episode"):
        episode = self.episodes[episode_id]
        fields = {
            "id": episode_id,
            "head": episode.head,
            "state": episode.state,
            "checkpoints": episode.checkpoint_count,
            "labels": episode.labels,
        }
        return {"status": status, "episode": fields}

    def apply_episode(self, command):
        episode_id, action = command["episode"], command["action"]
        transition_key = episode_id, command["id"]
        adopted = transition_key in self.transitions
        if adopted:
            recorded_body, outcome = self.transitions[transition_key]
            reject_unless(recorded_body == encode_body(command), "conflict")
        else:
            outcome = self.transition_episode(command)
            if outcome != "already_closed":
                self.transitions[transition_key] = encode_body(command), outcome
        if outcome not in ("episode", "already_closed"):
            return build_refusal(outcome) | {"adopted": adopted}
        if self.episodes[episode_id].state == "closed" and action not in CLOSING_ACTIONS:
            outcome = "already_closed"
        return self.build_episode_reply(episode_id, outcome) | {"adopted": adopted}

    def transition_episode(self, command):
        """Apply the new transition `command`, and return its reply status or refusal code."""
        episode_id, action, now = command["episode"], command["action"], self.model.now
        if episode_id not in self.episodes:
            reject_unless(action == "open", "unknown_episode")
            labels = command.get("labels", {})
            self.episodes[episode_id] = Episode(now, self.heads[-1], labels=labels)
            return "episode"
        episode = self.episodes[episode_id]
        if episode.state == "closed":
            return "already_closed"
        if (action, episode.state) not in EPISODE_TRANSITIONS:
            return "bad_transition"
        idle_seconds = now - episode.last_activity_time
        if action == "recover" and idle_seconds <= command.get("older_than", 1800):
            return "still_alive"
        episode.state = EPISODE_TRANSITIONS[action, episode.state]
        episode.labels = command.get("labels", episode.labels)
        if action in ("resume", "checkpoint"):
            episode.last_activity_time = now
        if action == "checkpoint":
            episode.checkpoint_count += 1
            episode.head = self.heads[-1]
        if episode.state == "closed":
            self.refuse_waiters(
                lambda waiter: waiter.get("episode") == episode_id, "episode_closed"
            )
        return "episode"

    def apply_get(self, command):
        if operation_id := command.get("operation") or (command.get("holder") and self.holder_id):
            return self.read_operation(operation_id)
        if revision := command.get("revision"):
            if revision > len(self.heads):
                return {"status": "unknown"}
            return {"status": "past", "head": self.heads[revision - 1]}
        if episode_id := command.get("episode"):
            if episode_id not in self.episodes:
                return {"status": "unknown"}
            return self.build_episode_reply(episode_id)
        return {
            "status": "current",
            "head": self.heads[-1],
            "reserved_by": self.holder_id,
            "waiting": len(self.wait_queue),
            "undo": self.undo_revision,
        }

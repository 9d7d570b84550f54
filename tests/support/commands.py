"""Builders of commands as plain dicts, written from docs/protocol.md without the product's code.

In each builder, `fields` adds fields to the command or overrides its defaults.
"""

import hashlib
import hmac
import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import msgspec

OWNER = "acme"
SECRET = "0123456789abcdef0123456789abcdef"
KEYS = f"{OWNER}:{SECRET}"


def make_object_id(*seed):
    """Derive a well-formed Git object id from `seed`."""
    return hashlib.sha1(repr(seed).encode()).hexdigest()


def make_deadline(offset_seconds):
    """Return the RFC 3339 time that is `offset_seconds` from now."""
    return (datetime.now(UTC) + timedelta(seconds=offset_seconds)).isoformat()


def compute_proof(*lines, secret=SECRET):
    payload = "\n".join(["settleq.v1", *lines])
    return hmac.new(secret.encode(), payload.encode(), "sha256").hexdigest()


def encode_json(command):
    """Encode `command` as JSON, unless it is already bytes."""
    return command if isinstance(command, bytes) else json.dumps(command).encode()


def convert_to_json(value):
    """Convert `value`, such as a reply struct, to the plain values that a JSON reader sees."""
    return msgspec.json.decode(msgspec.json.encode(value))


def build_command(command_type, workspace, **fields):
    return {"v": 1, "type": command_type, "workspace": workspace, **fields}


def build_open(workspace="w", *, secret=SECRET, **fields):
    signed_fields = {
        "owner": OWNER,
        "repository": "repo",
        "commit": make_object_id("c"),
        "tree": make_object_id("t"),
    } | fields
    proof = compute_proof("open", workspace, *signed_fields.values(), secret=secret)
    return build_command("open", workspace, **signed_fields, proof=proof)


def build_admit(operation, workspace="w", **fields):
    """Build an `admit` whose default input is a `Write` of a.txt."""
    default_input = {"tool": "Write", "args": {"path": "a.txt", "content": f"from {operation}"}}
    return build_command("admit", workspace, operation=operation, **default_input | fields)


def build_write(operation, content, path="a.txt", **fields):
    return build_admit(operation, args={"path": path, "content": content}, **fields)


def build_store(input_id, workspace="w", content="stored text"):
    args = {"path": "a.txt", "content": content}
    return build_command("store", workspace, id=input_id, tool="Write", args=args)


def build_admit_stored(operation, reference, workspace="w"):
    return build_command("admit", workspace, operation=operation, stored=reference)


def build_download(operation, chunk, workspace="w"):
    digest = hashlib.sha256(chunk).hexdigest()
    return build_command("download", workspace, operation=operation, digest=digest)


def build_upload(operation, chunk, workspace="w", **fields):
    upload_fields = {"type": "upload", "data": b64encode(chunk).decode()}
    return build_download(operation, chunk, workspace) | upload_fields | fields


def build_upload_admit(operation, *chunks, paths=(), **fields):
    """Build an `admit` of an `Apply` whose upload consists of `chunks`."""
    digests = [hashlib.sha256(chunk).hexdigest() for chunk in chunks]
    args = {"upload": {"size": sum(map(len, chunks)), "chunks": digests}, "paths": list(paths)}
    return build_admit(operation, tool="Apply", args=args, **fields)


def build_uploaded_admission(operation, *chunks, **fields):
    """Build the commands that upload `chunks`, followed by the `admit` that names them."""
    uploads = (build_upload(operation, chunk) for chunk in chunks)
    return [*uploads, build_upload_admit(operation, *chunks, **fields)]


def build_settle(
    operation, admitted, workspace="w", *, kind="successor", result=None, secret=SECRET, **overrides
):
    """Build a signed settlement of the `admitted` reply.

    `overrides` replaces `dispatch` or fields of the outcome before the command is signed.
    """
    dispatch = overrides.pop("dispatch", admitted["dispatch"])
    outcome, outcome_lines = {"kind": kind}, []
    if kind == "successor":
        outcome |= {
            "parent": admitted["base"]["commit"],
            "commit": make_object_id("commit", workspace, operation),
            "tree": make_object_id("tree", workspace, operation),
            "paths": admitted["paths"],
            "profile": admitted["profile"],
        } | overrides
        outcome_lines = [
            *(outcome[field] for field in ("parent", "commit", "tree", "profile")),
            *outcome["paths"],
        ]
    proof = compute_proof(kind, workspace, operation, dispatch, *outcome_lines, secret=secret)
    fields = {"dispatch": dispatch, "outcome": outcome, "result": result, "proof": proof}
    return build_command("settle", workspace, operation=operation, **fields)


def build_cancel(operation, workspace="w"):
    return build_command("cancel", workspace, operation=operation)


def build_get(operation=None, workspace="w", **fields):
    selector = {"operation": operation} if operation else {}
    return build_command("get", workspace, **selector, **fields)


def build_transition(action, id=None, episode="e", workspace="w", **fields):
    """Build an `episode` command whose `id` defaults to `action`."""
    return build_command(
        "episode", workspace, episode=episode, id=id or action, action=action, **fields
    )


def build_pause(operation, workspace="w", **fields):
    """Build a `pause` whose token is `key-{operation}`."""
    lock = hashlib.sha256(f"key-{operation}".encode()).hexdigest()
    return build_command("pause", workspace, operation=operation, lock=lock, **fields)


def build_unpause(operation, workspace="w", *, dispatch=None, secret=SECRET, **fields):
    """Build an `unpause` with the pause's token, or with a proof if `dispatch` is set."""
    if dispatch:
        proof = compute_proof("unpause", workspace, operation, dispatch, secret=secret)
        credentials = {"dispatch": dispatch, "proof": proof}
    else:
        credentials = {"token": f"key-{operation}"}
    return build_command("unpause", workspace, operation=operation, **credentials | fields)


def build_move(kind, operation, head, tree, workspace="w", *, secret=SECRET, **fields):
    """Build a signed `rewind`, `undo` or `rebase`, according to `kind`."""
    commit = make_object_id("commit", workspace, operation)
    fields = {"head": head, "commit": commit, "tree": tree} | fields
    lines = [workspace, operation, head["event"], fields["commit"], tree]
    if kind == "rewind":
        lines.append(str(fields["revision"]))
    elif "forced" in fields:
        lines.append("forced")
    proof = compute_proof(kind, *lines, secret=secret)
    return build_command(kind, workspace, operation=operation, proof=proof, **fields)

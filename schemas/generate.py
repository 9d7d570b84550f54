"""Generate the schemas, the profiles and the examples from the code: `python schemas/generate.py`.

`vectors.json` is not generated. Ledgers store body digests permanently, so if a vector fails, the
code is wrong. Add vectors by hand, and never change one.
"""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

import msgspec

from settleq.protocol import commands, episodes, replies, tools
from settleq.protocol.canonical_json import compute_digest
from settleq.protocol.profile import PROFILE_IDS_BY_TOOL, PROFILES
from settleq.protocol.proofs import Keyring
from settleq.protocol.uploads import Upload
from settleq.protocol.values import Head

PROFILE_ID = PROFILE_IDS_BY_TOOL["Write"][0]
EXAMPLE_SECRET = "an-example-secret-never-to-be-used"
"""The secret of the owner `acme`, which signs the examples."""


def build_schema(title: str, struct_types: list[Any]) -> dict[str, Any]:
    """Build the JSON Schema, named `title`, of the union of `struct_types`."""
    alternatives, definitions = msgspec.json.schema_components(struct_types)
    for definition in definitions.values():
        # `v` has a default for Python callers, but the decoder requires it.
        if "v" in definition["properties"]:
            definition["required"] = ["v", *definition["required"]]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": title,
        "oneOf": alternatives,
        "$defs": definitions,
    }


def build_schemas() -> dict[str, Any]:
    """Build each schema, keyed by its file name without `.json`."""
    tool_commands = commands.Admit, commands.Store
    struct_types = [
        struct_type
        for struct_type in commands.COMMAND_TYPES.values()
        if struct_type not in tool_commands
    ]
    struct_types += [
        *commands.ADMIT_TYPES.values(),
        commands.AdmitStored,
        *commands.STORE_TYPES.values(),
    ]
    return {
        "command.schema": build_schema("A settleq command", struct_types),
        "reply.schema": build_schema("A settleq reply", list(get_args(replies.Reply))),
        "wake-up.schema": build_schema("A settleq wake-up", [replies.WakeUp]),
    }


def build_examples() -> dict[str, Any]:
    """Build an example of each command and reply, keyed by its relative path without `.json`."""
    sign = Keyring.parse(f"acme:{EXAMPLE_SECRET}").sign
    base = Head(1, 1, compute_digest(b"opened"), "c1" * 20, "a1" * 20)
    head = Head(1, 2, compute_digest(b"settled"), "c2" * 20, "a2" * 20)
    operation_fields = {"workspace": "website", "operation": "agent-7:42"}
    dispatch, result = compute_digest(b"admitted"), {"replacements": 1}
    grant_fields = {
        "dispatch": dispatch,
        "base": base,
        "paths": ("README.md",),
        "profile": PROFILE_ID,
    }
    admitted = replies.Admitted(
        adopted=False,
        **grant_fields,
        admitted_at=datetime(2030, 1, 31, 11, 59, tzinfo=UTC),
        cancel_requested=False,
    )
    owner_fields = {"owner": "acme", "repository": "website"}
    open_command = commands.Open(
        workspace="website", **owner_fields, commit=base.commit, tree=base.tree, proof=""
    )
    outcome = admitted.successor(head.commit, head.tree)
    settlement = commands.Settle(
        **operation_fields, dispatch=dispatch, outcome=outcome, result=result, proof=""
    )
    files = tools.File("run.sh", "#!/bin/sh\n", True, "absent"), tools.File("run.bat", None)
    stored = commands.Reference("upload-1", compute_digest(b"input"), compute_digest(b"preview"))
    token, labels = "a-secret-token", episodes.Labels(episodes.ProviderSession("acme-ai", "s-81"))
    time = admitted.admitted_at
    episode = episodes.Episode("run-12", "closed", labels, time, time, 0, base, time, "close")
    move_fields = {
        **operation_fields,
        "head": head,
        "commit": "c3" * 20,
        "tree": base.tree,
        "proof": "",
    }
    chunk = b"\x89PNG\r\n"
    chunk_fields = {**operation_fields, "digest": compute_digest(chunk)}
    command_examples = {
        "episode": commands.Transition(
            workspace="website", episode="run-12", id="open", action="open", labels=labels
        ),
        "pause": commands.Pause(**operation_fields, lock=compute_digest(token.encode())),
        "unpause": commands.Unpause(**operation_fields, token=token),
        "rewind": sign("acme", commands.Rewind(**move_fields, revision=1, token=token)),
        "undo": sign("acme", commands.Undo(**move_fields)),
        "rebase": sign("acme", commands.Rebase(**move_fields)),
        "store": commands.Store(
            workspace="website", id=stored.id, tool="Patch", args=tools.Patch(files)
        ),
        "upload": commands.UploadChunk(**chunk_fields, data=chunk),
        "download": commands.DownloadChunk(**chunk_fields),
        "admit-stored": commands.AdmitStored(**operation_fields, stored=stored),
        "open": sign("acme", open_command),
        "admit-write": commands.Admit(
            **operation_fields,
            tool="Write",
            args=tools.Write("README.md", "# Website\n", expect="any"),
            deadline="2030-01-31T12:00:00Z",
        ),
        "admit-edit": commands.Admit(
            **operation_fields,
            tool="Edit",
            args=tools.Edit("README.md", "teh", "the"),
            actor="agent-7",
            message="Fix a typo",
        ),
        "admit-patch": commands.Admit(
            **operation_fields, tool="Patch", args=tools.Patch(files), base=base, profile=PROFILE_ID
        ),
        "admit-multi-edit": commands.Admit(
            **operation_fields,
            tool="MultiEdit",
            args=tools.MultiEdit(
                (tools.Edit("a.py", "def f(", "def g("), tools.Edit("b.py", "f(", "g(", True))
            ),
        ),
        "admit-rename": commands.Admit(
            **operation_fields, tool="Rename", args=tools.Rename("src", "lib")
        ),
        "admit-delete": commands.Admit(
            **operation_fields, tool="Delete", args=tools.Delete("build", expect="a3" * 20)
        ),
        "admit-write-text": commands.Admit(
            **operation_fields, tool="WriteText", args=tools.WriteText("run.bat", "@echo\n", "any")
        ),
        "admit-apply": commands.Admit(
            **operation_fields,
            tool="Apply",
            args=tools.Apply(
                (
                    tools.ApplyEntry("logo.png", "absent", base64=b"\x89PNG"),
                    tools.ApplyEntry("latest", mode="120000", text="releases/2"),
                    tools.ApplyEntry("vendor/lib", "any", mode="160000", id="c4" * 20),
                    tools.ApplyEntry("bin/run", mode="100755", source="run.sh"),
                    tools.ApplyEntry("run.sh", f"100644:{'b1' * 20}", delete=True),
                )
            ),
        ),
        "admit-apply-upload": commands.Admit(
            **operation_fields,
            tool="Apply",
            args=tools.Apply(upload=Upload(5, (compute_digest(b"chunk"),)), paths=("assets",)),
        ),
        "settle": sign("acme", settlement),
        "cancel": commands.Cancel(**operation_fields),
        "get": commands.Get(**operation_fields, input=True),
    }
    reply_examples = [
        replies.Opened(adopted=False, head=base),
        replies.Current(
            adopted=False, head=base, **owner_fields, reserved_by="agent-7:42", waiting=3
        ),
        replies.Past(adopted=False, head=base),
        replies.Stored(adopted=False, stored=stored),
        replies.Uploaded(adopted=False),
        replies.Chunk(adopted=False, data=chunk),
        replies.Paused(adopted=False, dispatch=dispatch, base=base),
        replies.Unpaused(adopted=False),
        replies.Moved(adopted=False, kind="rewind", head=head),
        replies.EpisodeNow(adopted=False, episode=episode),
        replies.EpisodeEdits(
            adopted=False,
            edits=(replies.AcceptedEdit("agent-7:41", ("README.md",)),),
            cursor=17,
            more=False,
            pending=("agent-7:42",),
        ),
        replies.AlreadyClosed(adopted=False, episode=episode),
        replies.Unknown(adopted=False),
        replies.Waiting(adopted=False),
        admitted,
        replies.Settled(
            adopted=True, **grant_fields, kind="successor", result=result, committed_successor=head
        ),
        replies.Refused(
            adopted=False,
            code="stale_base",
            message="`base` is not the current head. Read it, and try again under a new id.",
        ),
        replies.Rejected(
            adopted=False,
            code="unknown_workspace",
            message="The workspace is not open. Open it first.",
            dead_letter=compute_digest(b"rejected")[:16],
        ),
    ]
    return {
        **{f"examples/commands/{name}": command for name, command in command_examples.items()},
        **{f"examples/replies/{reply.__struct_config__.tag}": reply for reply in reply_examples},
        "examples/wake-up": replies.WakeUp("agent-7:42", "admitted"),
    }


def generate_files() -> dict[str, str]:
    """Return the text of each generated file, keyed by its path relative to this directory."""
    documents = (
        build_schemas()
        | build_examples()
        | {
            "profile" if number == 1 else f"profile-{number}": {"digest": key, "document": profile}
            for number, (key, profile) in enumerate(PROFILES.items(), 1)
        }
    )
    return {
        f"{name}.json": json.dumps(msgspec.to_builtins(document), indent=2) + "\n"
        for name, document in documents.items()
    }


if __name__ == "__main__":
    for relative_path, text in generate_files().items():
        path = Path(__file__).parent / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")

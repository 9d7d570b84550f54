"""Building candidate commits in this process, from admissions that the real decoder accepts."""

import json
from datetime import UTC, datetime

import msgspec

from settleq.client.uploads import compute_upload
from settleq.git.conversion import ContentConverter
from settleq.git.repository import Repository
from settleq.git.temporary_files import TemporaryFileWriter
from settleq.owner.commit_builder import build_commit, write_commit
from settleq.owner.operation import Unchanged, Work
from settleq.protocol.decoding import decode_command
from settleq.protocol.deliveries import InvalidDelivery
from settleq.protocol.errors import NoEffectError, RejectedError
from settleq.protocol.replies import Admitted
from settleq.protocol.tools import get_tool_paths
from settleq.protocol.values import Head
from tests.support.commands import build_admit

ADMITTED_AT = datetime(2030, 1, 31, 12, tzinfo=UTC)


class CommitBuilderHarness:
    """The commit builder on the repository at `path`, with no ledger and no Redis."""

    def __init__(self, path, **converter_options):
        self.path = path
        self._repository = Repository(path)
        self.temporary_directory = self._repository.get_state_directory("w") / "scratch"
        self._file_writer = TemporaryFileWriter(
            self.temporary_directory, self._repository.permissions
        )
        self.converter = ContentConverter(
            self._repository, self.temporary_directory.with_name("conversion"), **converter_options
        )

    def build_work(self, files, base_revision="HEAD", upload=None, **admission_fields):
        """Admit a Patch of `files` on `base_revision`. Raises `RejectedError` if it is invalid.

        `files` maps a path to its content, or to a dict of the Patch's fields for that file. With
        the bytes `upload`, it admits an Apply of them and of any `paths` instead.
        """
        patch_files = [
            {"path": path, "expect": "any"}
            | (value if isinstance(value, dict) else {"content": value})
            for path, value in files.items()
        ]
        patch = {"tool": "Patch", "args": {"files": patch_files}}
        if upload is not None:
            description = msgspec.to_builtins(compute_upload([upload]))
            args = {"upload": description, "paths": admission_fields.pop("paths", [])}
            patch = {"tool": "Apply", "args": args}
        delivery = decode_command(
            json.dumps(build_admit("op", **patch | admission_fields)).encode()
        )
        if isinstance(delivery, InvalidDelivery):
            raise RejectedError(delivery.code, delivery.message)
        base_commit = self._repository.git.revparse_single(base_revision)
        admitted = Admitted(
            adopted=False,
            dispatch="d" * 64,
            base=Head(1, 1, "event", str(base_commit.id), str(base_commit.tree_id)),
            paths=get_tool_paths(delivery.command.args),
            profile="profile",
            admitted_at=ADMITTED_AT,
            cancel_requested=False,
        )
        return Work(delivery.command, admitted, lambda _: [upload])

    def build_candidate(self, files, **options):
        """Build and write the commit of `files`, and return its `Candidate`, or `Unchanged`."""
        work = self.build_work(files, **options)
        in_memory_commit = build_commit(self._repository, self.converter, self._file_writer, work)
        if isinstance(in_memory_commit, Unchanged):
            return in_memory_commit
        write_commit(self._repository, self._file_writer, in_memory_commit, work.admitted).wait()
        return in_memory_commit.candidate

    def read_object(self, revision):
        """Return the content of the object that `revision` resolves to."""
        return self._repository.git.revparse_single(revision).read_raw()

    def find_error_code(self, files, **options):
        """Return the code with which `build_candidate` fails, or None if it succeeds."""
        try:
            self.build_candidate(files, **options)
        except (NoEffectError, RejectedError) as error:
            return error.code
        return None

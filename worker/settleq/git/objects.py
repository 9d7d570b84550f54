"""Buffering of new Git objects, and their crash-safe installation in a repository.

Each object is written to a temporary file, flushed, and only then renamed into the object
directory. A crash therefore never leaves an empty object file, which Git would treat as complete.
The objects of a large change go in one pack.
"""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha1
from pathlib import Path
from typing import Protocol

import pygit2
from pygit2.enums import ObjectType

from settleq.git.fsync import PendingFsync, fsync_paths
from settleq.git.packfiles import NewObject, install_pack
from settleq.git.permissions import SharedPermissions
from settleq.git.temporary_files import READ_ONLY_MODE, TemporaryFileWriter
from settleq.tools.entries import TreeEntry

# Object paths are built for every edit, and strings are much faster than `Path` objects.
# ruff: noqa: PTH102, PTH104

_MAX_LOOSE_OBJECT_COUNT = 100
"""Git's `transfer.unpackLimit`. Each loose object needs its own `fsync`."""
_MAX_LOOSE_BYTES = 16 * 1024 * 1024
_PACK_WINDOW_BYTES = 8 * 1024 * 1024
_MAX_MAPPED_BYTES = 64 * 1024 * 1024


class ObjectStore(Protocol):
    """A content-addressed store of Git objects."""

    def read(self, object_id: str, /) -> bytes:
        """Return the content of `object_id`. Raises `KeyError` or `pygit2.GitError` if missing."""

    def write(self, object_type: ObjectType, content: bytes, /) -> str:
        """Store `content` as an object of `object_type`, and return its id."""


class ObjectBuffer:
    """An `ObjectStore` that reads from the repository `git`, and holds new objects in memory.

    libgit2 would search every pack for an object before writing it, at several times the cost.
    """

    def __init__(self, git: pygit2.Repository) -> None:
        self._object_database = git.odb
        self._contents: dict[str, bytes] = {}
        self._new_objects: dict[str, NewObject] = {}

    def read(self, object_id: str) -> bytes:
        """Return the content of `object_id`. Raises `KeyError` or `pygit2.GitError` if missing."""
        if object_id not in self._contents:
            self._contents[object_id] = self._object_database.read(object_id)[1]
        return self._contents[object_id]

    def write(self, object_type: ObjectType, content: bytes) -> str:
        """Buffer `content` as an object of `object_type`, and return its id."""
        new_object = NewObject(object_type, len(content), lambda: (content,))
        object_id = sha1(_encode_header(new_object) + content).hexdigest()
        self._contents[object_id] = content
        self._new_objects[object_id] = new_object
        return object_id

    def add_blob(self, entry: TreeEntry) -> None:
        """Add the content of `entry`, which is read only when it is installed."""
        self._new_objects[entry.object_id] = NewObject(
            ObjectType.BLOB, entry.size, entry.iter_content
        )

    def install_objects(
        self, file_writer: TemporaryFileWriter, common_directory: Path
    ) -> PendingFsync:
        """Write the new objects with `file_writer`, and move them into `common_directory`.

        They are durable once the returned `fsync` completes. Raises `OSError` if a write fails.
        """
        new_objects = self._new_objects.values()
        if (
            len(new_objects) > _MAX_LOOSE_OBJECT_COUNT
            or sum(new_object.size for new_object in new_objects) > _MAX_LOOSE_BYTES
        ):
            return install_pack(new_objects, file_writer, common_directory)
        object_files = {
            object_id: file_writer.write(_compress_object(new_object), READ_ONLY_MODE)
            for object_id, new_object in self._new_objects.items()
        }
        return install_objects(object_files, common_directory, file_writer.permissions)


def limit_mapped_memory() -> None:
    """Bound how much of the packs libgit2 maps into this process. Its default is 8 GiB."""
    pygit2.settings.mwindow_size = _PACK_WINDOW_BYTES
    pygit2.settings.mwindow_mapped_limit = _MAX_MAPPED_BYTES


def install_objects(
    object_files: Mapping[str, str], common_directory: Path, permissions: SharedPermissions
) -> PendingFsync:
    """Flush `object_files`, a path for each object id, and rename them into `common_directory`.

    The objects are durable once the returned `fsync` of their directories completes. An existing
    object is replaced, because it may never have been flushed. Raises `OSError` if a step fails.
    """
    objects_directory = f"{common_directory}/objects"
    fsync_paths(object_files.values())
    modified_directories = set()
    for object_id, source in object_files.items():
        fanout_directory = f"{objects_directory}/{object_id[:2]}"
        destination = f"{fanout_directory}/{object_id[2:]}"
        modified_directories.add(fanout_directory)
        try:
            os.rename(source, destination)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(fanout_directory)
                permissions.apply(fanout_directory)
            modified_directories.add(objects_directory)
            os.rename(source, destination)
    return PendingFsync(modified_directories)


def _encode_header(new_object: NewObject) -> bytes:
    return f"{new_object.type.name.lower()} {new_object.size}\0".encode()


def _compress_object(new_object: NewObject) -> bytes:
    # Level 1 is Git's default for loose objects. At zlib's default `memLevel`, clearing the hash
    # tables takes longer than compressing a small object.
    compressor = zlib.compressobj(level=1, memLevel=5)
    encoded_object = b"".join([_encode_header(new_object), *new_object.iter_content()])
    return compressor.compress(encoded_object) + compressor.flush()

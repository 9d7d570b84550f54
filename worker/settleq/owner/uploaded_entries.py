"""Receiving the entries of an upload, with their content on disk and not in memory."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha1

from pygit2.enums import FileMode

from settleq.git.temporary_files import TemporaryFileWriter
from settleq.internal.spool import Spool
from settleq.owner.work import Work
from settleq.tools.entries import TreeEntry
from settleq.tools.entry_writer import LoadedEntry


def iter_loaded_entries(work: Work, file_writer: TemporaryFileWriter) -> Iterator[LoadedEntry]:
    """Download the upload of `work` into an unnamed file of `file_writer`, and yield its entries.

    It raises like `Work.iter_uploaded_entries`, and `OSError` if the disk fails.
    """
    with file_writer.create_directory() as directory:
        spool = Spool(directory)
    for entry, pieces in work.iter_uploaded_entries():
        blob = None if entry.size is None else _store_blob(spool, entry.size, pieces)
        yield LoadedEntry(entry, blob)


def _store_blob(spool: Spool, size: int, pieces: Iterable[bytes]) -> TreeEntry:
    checksum = sha1(b"blob %d\0" % size)
    read_pieces = spool.append(_observe_pieces(pieces, checksum.update))
    return TreeEntry.from_pieces(checksum.hexdigest(), FileMode.BLOB, size, read_pieces)


def _observe_pieces(pieces: Iterable[bytes], observe: Callable[[bytes], None]) -> Iterator[bytes]:
    for piece in pieces:
        observe(piece)
        yield piece

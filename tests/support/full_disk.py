"""Filling a small file system."""

from contextlib import contextmanager, suppress


@contextmanager
def fill_file_system(mount_point):
    """Use every free block and inode of `mount_point`."""
    with suppress(OSError):
        (mount_point / "filler").write_bytes(bytes(2**20))
    with suppress(OSError):
        for index in range(500):
            (mount_point / f"filler{index}").touch()
    yield
    for path in mount_point.glob("filler*"):
        path.unlink()

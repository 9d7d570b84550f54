import shutil
import subprocess

import pytest

from tests.support.git import assert_fsck_passes, make_repository


@pytest.fixture
def small_file_system(owner_harness, tmp_path):
    """The mount point of a 1 MiB file system, to which the repository of `owner_harness` moves."""
    mount_point = tmp_path / "mount"
    mount_point.mkdir()
    mount_argv = ["mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=500", "tmpfs", mount_point]
    if not shutil.which("mount") or subprocess.run(mount_argv, check=False).returncode:
        pytest.skip("this user cannot mount a file system")
    try:
        owner_harness.path = make_repository(mount_point / "app", {"log": "end"})
        yield mount_point
        assert_fsck_passes(owner_harness.path)
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)

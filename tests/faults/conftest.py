import subprocess

import pytest


@pytest.fixture
def mount(tmp_path):
    """Mounts a real file system in memory, where the process may."""
    folder = tmp_path / "mounted"
    folder.mkdir()

    def make(kind, options="defaults"):
        if subprocess.run(["mount", "-t", kind, "-o", options, kind, folder], capture_output=True).returncode:
            pytest.skip("needs the right to mount a file system")
        return folder

    yield make
    subprocess.run(["umount", "-l", folder], capture_output=True)

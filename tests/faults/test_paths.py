"""No path starts a new run by mistake, or leads a save to the wrong place."""

import errno
import os
from pathlib import Path

import pytest

from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.errors import StorageError, UsageError
from tests.rigs.plain import cli
from tests.rigs.stamped import iterations, load, save

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.mark.parametrize(
    "damage", [Path, os.path.normpath, os.path.abspath, lambda url: f" {url}", lambda url: f"simplecache::{url}"]
)
def test_a_damaged_url_is_no_local_folder(damage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="Pass a URL as a str"):
        Checkpointer(damage("memory://bucket/run"))
    assert not os.listdir()


def test_a_folder_that_such_a_url_once_made_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("12:30/run", 1)
    os.rename("12:30", "s3:")
    assert load("./s3:/run") == load(tmp_path / "s3:/run") == 1


def test_two_dots_after_a_link_go_where_the_system_goes(tmp_path):
    (tmp_path / "disk/code").mkdir(parents=True)
    (tmp_path / "code").symlink_to("disk/code")
    save(tmp_path / "code/../run", 1)
    assert load(tmp_path / "disk/run") == load(tmp_path / "code/../missing/../run") == 1
    (tmp_path / "disk/run").rename(tmp_path / "run")
    with pytest.raises(UsageError, match="Name the one that you mean"):
        load(tmp_path / "code/../run")


@pytest.mark.parametrize(
    ("link", "root"),
    [
        ("run", "run"),
        ("disk", "disk/run"),
        ("disk", "disk/../run"),
        (f"run/{TRACKER}", "run"),
        ("run/iter_0000005", "run"),
    ],
)
def test_a_dead_link_starts_no_new_run(link, root, tmp_path):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "unmounted/x")
    with pytest.raises(CheckpointError, match="a link to something that is gone"):
        load(tmp_path / root)
    assert "a link to something that is gone" in cli("list", tmp_path / root)[2]
    assert not (tmp_path / "unmounted").exists()


def test_stray_entries_that_cannot_be_read_harm_nothing(tmp_path):
    save(tmp_path, 1)
    for name in ("loop", "iter_0000000", "iter_0000099", f".iter_0000007.{'a' * 32}.saving"):
        (tmp_path / name).symlink_to(name)
    (tmp_path / "iter_0000098").symlink_to("gone")
    assert load(tmp_path) == 1
    save(tmp_path, 2, 3, keep=KeepLast(1), resume=True)
    assert load(tmp_path) == 3 and iterations(tmp_path) == [0, 3, 98, 99]
    assert [cli(*command, tmp_path)[0] for command in (["list"], ["verify"], ["prune", "--keep-last", 1])] == [0] * 3
    (tmp_path / TRACKER).unlink()  # now one of them may be the newest checkpoint
    with pytest.raises(CheckpointError, match="iter_0000099"):
        load(tmp_path)


def test_a_checkpoint_that_a_link_points_at_is_not_pruned(tmp_path):
    save(tmp_path, 1, 2, 3)
    (tmp_path / "best").symlink_to("iter_0000001")
    (tmp_path / "weights.pt").symlink_to(tmp_path / "iter_0000002/model_0.pt")
    save(tmp_path, 4, keep=KeepLast(1))
    assert iterations(tmp_path) == [1, 2, 4]
    (tmp_path / "weights.pt").unlink()
    assert cli("prune", tmp_path, "--keep-last", 1, "--json")[1]["kept"] == [1, 4]


@pytest.mark.parametrize(
    ("destination", "to"),
    [
        ("iter_0000001", "dcp"),
        ("iter_0000001", "layerzero"),
        ("iter_0000001/model_0.pt", "full"),
        ("best/model_0.pt", "full"),
        ("best", "dcp"),
        (".", "layerzero"),
    ],
)
@pytest.mark.parametrize("source", [".", "iter_0000002", "../newest"])
def test_convert_never_writes_into_the_sources_checkpoints(source, destination, to, tmp_path):
    root = tmp_path / "run"
    save(root, 1, 2)
    (root / "best").symlink_to("iter_0000001")
    (tmp_path / "newest").symlink_to("run/iter_0000002")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    status, _, errors = cli("convert", root / source, root / destination, "--to", to, "--force")
    assert status == 2 and "would overwrite the source" in errors
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before


def test_a_folder_that_cannot_be_renamed_is_found_at_set_up(tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        if os.path.isdir(source):
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(StorageError, match=r"cannot be renamed.*pass its URL"):
        Checkpointer(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_mount_that_renames_no_file_gets_the_same_advice(tmp_path, monkeypatch):
    def replace(source, target):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(StorageError, match=r"cannot be written.*pass its URL"):
        Checkpointer(tmp_path)


def test_a_mounted_bucket_is_warned_of(tmp_path, monkeypatch, caplog):
    table = tmp_path / "mounts"
    table.write_text(f"s3fs {tmp_path}/my\\040bucket fuse.s3fs rw 0 0\n/dev/sda / ext4 rw 0 0\n")
    monkeypatch.setattr("layerzero_ckpt.io.mounts._MOUNT_TABLE", table)
    save(tmp_path / "my bucket beside", 1)
    assert not caplog.text
    save(tmp_path / "my bucket/run", 1, 2)
    assert caplog.text.count("a rename is not atomic") == 1

"""Readers and `prune` beside a job that saves and prunes, and pruning that meets obstacles."""

import errno
import itertools
import os
import shutil
import subprocess
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, CorruptCheckpoint, KeepLast
from layerzero_ckpt.engine.load.loader import Load
from layerzero_ckpt.errors import Pruned
from layerzero_ckpt.io.local import LocalPath
from tests.rigs.plain import cli
from tests.rigs.stamped import iterations, load, save, stamped


def meddle_at(at, action, patch):
    """Runs `action` before this process's file operation number `at`. Returns the counter of those."""
    calls = itertools.count()
    for name in ("stat", "names", "read", "_read_whole", "rename", "remove"):
        real = getattr(LocalPath, name)

        def call(*arguments, real=real):
            if next(calls) == at:
                action()
            return real(*arguments)

        patch.setattr(LocalPath, name, call)
    return calls


def publish(source, root, *, replacing):
    """What a job's next save and its pruning do to the root."""
    shutil.rmtree(root / "iter_0000002")
    name = "iter_0000002" if replacing else "iter_0000003"
    shutil.copytree(source / name, root / name)
    (root / "latest_checkpointed_iteration.txt").write_text(name)


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True], ids=["pruned", "replaced"])
@pytest.mark.parametrize("command", ["list", "verify", "inspect --stats", "diff ROOT", "convert OUT", "load"])
def test_whenever_its_checkpoint_goes_a_reader_finishes_or_says_so(command, replacing, tmp_path, monkeypatch):
    save(tmp_path / "start", 2)
    save(tmp_path / "later", 2, 3)
    outcomes = set()
    for at in itertools.count():
        root = shutil.copytree(tmp_path / "start", tmp_path / str(at))
        name, *rest = command.replace("ROOT", str(root)).replace("OUT", f"{root}-out/full.pt").split()
        with monkeypatch.context() as patch:
            calls = meddle_at(at, lambda root=root: publish(tmp_path / "later", root, replacing=replacing), patch)
            if name == "load":
                try:
                    status, errors = int(load(root) not in (2, 3)), ""
                except Pruned as error:
                    status, errors = 1, f"Pruned: {error}"
            else:
                status, output, errors = cli(name, root, *rest)
        if next(calls) <= at:
            break
        assert status == 0 or "Pruned: " in errors or "tensors differ" in output, (at, errors)
        assert "from a copy" not in errors
        outcomes.add(status)
    assert outcomes == ({0} if name == "list" else {0, 1})


def test_an_open_checkpoint_says_that_it_was_pruned_and_damage_is_still_damage(tmp_path):
    save(tmp_path, 1)
    checkpoint = layerzero_ckpt.open(tmp_path)
    (tmp_path / "iter_0000001/model_0.pt").unlink()
    with pytest.raises(CorruptCheckpoint, match="the file is missing"):
        checkpoint.read("rank0.0")
    save(tmp_path, 2, keep=KeepLast(1))
    for read in (lambda: checkpoint.read("rank0.0"), lambda: checkpoint.state, lambda: checkpoint.args):
        with pytest.raises(Pruned, match="pruned"):
            read()


@pytest.mark.parametrize("is_stale", [False, True], ids=["missing", "stale handle"])
@pytest.mark.parametrize("victim", ["base", "run"])
def test_a_load_beside_a_base_says_which_of_the_two_was_pruned(victim, is_stale, tmp_path, monkeypatch):
    def stale(path, *_):
        with path.translate_os_errors("read"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def prune_and_run(self, real=Load.run):
        shutil.rmtree(tmp_path / victim / "iter_0000001")
        if is_stale:
            monkeypatch.setattr(LocalPath, "read", stale)
        real(self)

    model = torch.nn.Linear(2, 2)
    with Checkpointer(tmp_path / "base") as saver:
        saver.save(1, model)
    model.weight.requires_grad_(False)
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, model, only_trainable=True)
        monkeypatch.setattr(Load, "run", prune_and_run)
        with pytest.raises(Pruned, match=f"{victim}/iter_0000001 was pruned"):
            saver.load(model, base=tmp_path / "base")


def test_prune_never_deletes_the_save_that_a_rewound_job_has_put_in_its_victims_place(tmp_path, monkeypatch):
    def rewind():
        (root / "iter_0000001").exists() and (root / "iter_0000001").rename(root / "aside")
        shutil.copytree(tmp_path / "rewound/iter_0000001", root / "iter_0000001")
        (root / "latest_checkpointed_iteration.txt").write_text("1")

    save(tmp_path / "start", 1, 2)
    save(tmp_path / "rewound", 1, 2, 1)
    for at in itertools.count():
        root = shutil.copytree(tmp_path / "start", tmp_path / str(at))
        with monkeypatch.context() as patch:
            calls = meddle_at(at, rewind, patch)
            cli("prune", root, "--keep-last", 1)
        if next(calls) <= at:
            break
        assert load(root) == 1
    assert at > 20


def test_one_checkpoint_that_cannot_be_deleted_stops_no_other(tmp_path, monkeypatch, caplog):
    def protected(real):
        def call(path, *arguments, **options):
            if "iter_0000001/" in os.path.realpath(path):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return real(path, *arguments, **options)

        return call

    save(tmp_path, 1)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, protected(getattr(os, name)))
    save(tmp_path, 2, 3, 4, 5, keep=KeepLast(2))
    assert iterations(tmp_path) == [1, 4, 5] and caplog.text.count("Could not clear") == 1
    status, result, _ = cli("prune", tmp_path, "--keep-last", 1, "--json")
    assert (status, [each["iteration"] for each in result["failed"]], iterations(tmp_path)) == (1, [1], [1, 5])
    assert load(tmp_path, iteration=1) == 1


def test_prune_needs_no_space_and_no_inode(mount):
    disk = mount("tmpfs", "size=1m,nr_inodes=40")
    save(disk, 1, 2, 3)
    subprocess.run(f"cat /dev/zero > {disk}/ballast", shell=True, stderr=subprocess.DEVNULL)
    with pytest.raises(OSError, match="No space"):
        for number in range(100):
            (disk / str(number)).touch()
    assert cli("prune", disk, "--keep-last", 1)[0] == 0
    assert iterations(disk) == [3]


def test_a_save_that_failed_at_its_manifest_is_cleared_by_the_next(monkeypatch):
    def refusing(self, path, *rest, real=MemoryFileSystem.pipe_file, **options):
        if path.endswith("manifest.json"):
            raise PermissionError("the token has expired")
        return real(self, path, *rest, **options)

    root = f"memory://{uuid.uuid4().hex}"
    with Checkpointer(root) as saver:
        saver.save(1, stamped(1))
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="expired"):
            patch.setattr(MemoryFileSystem, "pipe_file", refusing)
            saver.save(2, stamped(2))
        saver.save(3, stamped(3))
    files = fsspec.filesystem("memory").find(root)
    assert len(files) == 5 and not any("iter_0000002" in path for path in files)

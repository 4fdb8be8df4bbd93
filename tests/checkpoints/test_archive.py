"""The file itself, with no ranks: atomic, durable, verified."""

import builtins
import errno
import io
import itertools
import os
import re
import shutil
import signal
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
import torch.utils.serialization
from fsspec.implementations.memory import MemoryFileSystem

from lightning_coll.engines.checkpoints import archive, quick_pickle, storage
from lightning_coll.engines.checkpoints.folders import Place, list_files
from lightning_coll.engines.checkpoints.identity import describe
from lightning_coll.engines.checkpoints.newest import Search
from tests.checkpoints.toy import assert_same, names, read

STATE = {"step": 3, "weight": torch.arange(12.0), "empty": torch.zeros(0)}


def is_refused(content):
    Path("bad.ckpt").write_bytes(content)
    try:
        loaded = archive.load("bad.ckpt", None)
    except archive.DamagedCheckpoint as error:
        assert "bad.ckpt" in str(error)
        return True
    assert_same(loaded, STATE)  # padding, dates and the comment carry no state
    return False


def newest(folder):
    search = Search(describe((), {}), (), lambda path: archive.load(path, None), True, lambda run: False)
    return search.newest(dict.fromkeys(list_files(folder, ".ckpt"), Place.NAMED)).checkpoint


def fork_writer(path):
    """A process that is part-way through replacing ``path``."""
    pid = os.fork()
    if pid == 0:
        try:
            storage.write_file(path, lambda file: (file.write(b"half"), os.kill(os.getpid(), signal.SIGSTOP)))
        finally:
            os._exit(1)
    os.waitpid(pid, os.WUNTRACED)
    return pid


def test_torch_reads_the_file_in_every_way():
    state = {**STATE, "large": torch.randn(3_000_000)}
    archive.save(state, "deep/er/a.ckpt")
    assert_same(read("deep/er/a.ckpt"), state)
    assert_same(torch.load("deep/er/a.ckpt", mmap=True), state)
    assert_same(archive.load("deep/er/a.ckpt", None), state)
    assert names("deep/er") == ["a.ckpt"]


@pytest.mark.parametrize("mask", [pytest.param(0x01, marks=pytest.mark.slow), 0x10])
def test_no_changed_byte_gives_a_wrong_value(mask):
    archive.save(STATE, "a.ckpt")
    whole = Path("a.ckpt").read_bytes()
    refused = [is_refused(whole[:i] + bytes([whole[i] ^ mask]) + whole[i + 1 :]) for i in range(len(whole))]
    start = whole.index(STATE["weight"].numpy().tobytes())
    assert all(refused[start : start + 48])


def test_every_truncation_is_refused():
    archive.save(STATE, "a.ckpt")
    whole = Path("a.ckpt").read_bytes()
    assert all(is_refused(whole[:length]) for length in range(len(whole)))


def test_torchs_formats_without_checksums_load():
    torch.save(STATE, "old.ckpt", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(STATE, "unchecked.ckpt")
    assert_same([archive.load(path, None) for path in ("old.ckpt", "unchecked.ckpt")], [STATE, STATE])


def test_the_content_is_synced_before_the_rename_and_the_folder_after(monkeypatch):
    Path("a.ckpt").write_bytes(b"old")
    synced, fsync = [], os.fsync

    def watch(descriptor):
        fsync(descriptor)
        synced.append((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size, Path("a.ckpt").read_bytes()))

    monkeypatch.setattr(os, "fsync", watch)
    archive.save(STATE, "a.ckpt")
    file, folder = os.stat("a.ckpt"), os.stat(".")
    assert synced == [(file.st_ino, file.st_size, b"old"), (folder.st_ino, folder.st_size, Path("a.ckpt").read_bytes())]


def test_a_killed_writer_harms_nothing_and_only_its_leftover_is_removed():
    archive.save(STATE, "run/a.ckpt")
    pid = fork_writer("run/a.ckpt")
    try:
        archive.save(STATE, "run/b.ckpt")
        assert len(names("run")) == 3, "a live writer's file must stay"
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert_same(read("run/a.ckpt"), STATE)
    archive.save(STATE, "run/b.ckpt")
    assert names("run") == ["a.ckpt", "b.ckpt"]


def test_containers_that_share_a_host_name_and_a_pid_do_not_share_a_temporary_file(monkeypatch):
    def fill(file):
        file.write(b"first")
        with monkeypatch.context() as container:
            container.setattr(storage, "pid_namespace", lambda: "another")
            storage.write_file("b.ckpt", lambda other: other.write(b"second"))

    storage.write_file("a.ckpt", fill)
    assert [Path(name).read_bytes() for name in names(".")] == [b"first", b"second"]


def test_another_hosts_leftover_goes_once_it_is_old():
    young, old, foreign = Path(".coll-00000000-1.tmp"), Path(".coll-00000000-2.tmp"), Path(".other.tmp")
    for path in (young, old, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, time.time() - storage.ABANDONED_S - 60))
    archive.save(STATE, "a.ckpt")
    assert names(".") == [young.name, foreign.name, "a.ckpt"]


def test_the_newest_is_the_last_written_whatever_the_names_and_dates():
    for age, name in enumerate("cab"):
        archive.save({"name": name}, f"run[1]/{name}.ckpt")
        os.utime(f"run[1]/{name}.ckpt", (0, 1000 - age))
    assert newest("run[1]") == {"name": "b"}


def test_a_url_is_written_listed_and_verified():
    folder = f"memory://{uuid.uuid4().hex}/layers=[1,2]"
    for step in (2, 1):
        archive.save({**STATE, "step": step}, f"{folder}/{step}.ckpt")
    fs = fsspec.filesystem("memory")
    assert len(fs.ls(folder)) == 2
    assert newest(folder)["step"] == 1
    fs.pipe(f"{folder}/1.ckpt", fs.cat_file(f"{folder}/1.ckpt")[:-200])
    with pytest.raises(archive.DamagedCheckpoint, match=re.escape(f"{folder}/1.ckpt")):
        archive.load(f"{folder}/1.ckpt", None)
    storage.remove(f"{folder}/1.ckpt")
    assert list_files(folder, ".ckpt") == [f"{folder}/2.ckpt"]


class Bucket(MemoryFileSystem):
    """Like gcsfs it keeps a trailing slash, and like any bucket it could rename only by copying."""

    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("bucket://").lstrip("/")

    def ls(self, path, **options):
        return super().ls(path.rstrip("/"), **options)

    def cp_file(self, *_, **__):
        raise AssertionError("copied")


def test_a_bucket_gets_one_upload_and_none_if_the_content_fails():
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    folder = f"bucket://{uuid.uuid4().hex}/"
    archive.save(STATE, f"{folder}a.ckpt")
    with pytest.raises(Exception, match="local"):
        archive.save({**STATE, "bad": lambda: None}, f"{folder}a.ckpt")
    assert list(storage.list_folder(folder)) == ["a.ckpt"]
    assert_same(newest(folder), STATE)


def test_a_mount_without_rename_always_holds_a_whole_file(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    for step in range(3):
        archive.save({"step": step}, "mount/last.ckpt")
    storage.write_link("mount/link.ckpt", "mount/last.ckpt")
    assert {name: read(f"mount/{name}")["step"] for name in names("mount")} == {"last.ckpt": 2, "link.ckpt": 2}
    with pytest.raises(ZeroDivisionError):
        storage.write_file("mount/last.ckpt", lambda file: (file.write(b"half"), 1 / 0))
    assert (names("mount"), read("mount/last.ckpt")) == (["last.ckpt", "link.ckpt"], {"step": 2})
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        archive.save({"step": 3}, "mount/last.ckpt")
    assert newest("mount") == {"step": 3}


def test_a_read_that_fails_at_any_point_is_not_taken_for_damage(monkeypatch):
    class Failing(io.FileIO):
        def read(self, *size):
            if next(reads) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*size)

    for step in (1, 2):
        archive.save({"step": step}, f"run/{step}.ckpt")
    monkeypatch.setattr(builtins, "open", lambda path, mode: Failing(path))
    for failing in itertools.count():
        reads = itertools.count()
        try:
            assert newest("run") == {"step": 2}
        except OSError as error:
            assert error.errno == errno.EIO
        if next(reads) <= failing:
            break
    assert failing > 10


def test_a_link_becomes_a_copy_where_there_are_no_links(monkeypatch):
    def refuse(*_):
        raise PermissionError

    archive.save(STATE, "a.ckpt")
    monkeypatch.setattr(os, "symlink", refuse)
    storage.write_link("last.ckpt", "a.ckpt")
    assert Path("last.ckpt").read_bytes() == Path("a.ckpt").read_bytes()


def refuse(*_):
    raise AttributeError


def forget_the_offset(pickler, tensor):
    rebuild, (storage, _, *rest) = tensor.__reduce_ex__(2)
    return rebuild, (storage, 0, *rest)


@pytest.mark.parametrize("change", [refuse, forget_the_offset])
def test_a_torch_that_the_quick_pickler_does_not_fit_gets_its_own(change, monkeypatch, request):
    assert quick_pickle.if_it_works() is quick_pickle
    quick_pickle.if_it_works.cache_clear()
    request.addfinalizer(quick_pickle.if_it_works.cache_clear)
    monkeypatch.setattr(quick_pickle.Pickler, "_reduce", change)
    archive.save({"state": torch.arange(4.0)[2:]}, "a.ckpt")
    assert read("a.ckpt")["state"].tolist() == [2, 3]


def test_every_kind_of_tensor_loads_as_from_torchs_own_file():
    tied, marked = torch.randn(4, 6), torch.ones(2)
    marked.note = "kept"
    kinds = [torch.bool, torch.bfloat16, torch.int64, torch.uint16, torch.float8_e4m3fn, torch.complex64]
    state = [torch.ones(3).to(dtype) for dtype in kinds for _ in range(2)]
    state += [tied, tied.T[1:], marked, torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))]
    state += [torch.randn(2, dtype=torch.complex64).conj(), torch.tensor(2.0), torch.zeros(0, 3)]
    state += [torch.randn(size) for size in range(65_500, 65_560, 7)]  # around the size of the write buffer
    archive.save({"state": state}, "ours.ckpt")
    torch.save({"state": state}, "stock.ckpt")
    ours, stock = (read(name)["state"] for name in ("ours.ckpt", "stock.ckpt"))

    def facts(tensors):
        addresses = [one.untyped_storage().data_ptr() for one in tensors]
        return [
            (type(one), one.dtype, one.stride(), one.requires_grad, vars(one), one.tolist(), addresses.index(address))
            for one, address in zip(tensors, addresses, strict=True)
        ]

    assert facts(ours) == facts(stock)
    first, second = (one.requires_grad_() for one in ours[2:4])
    first.register_hook(lambda gradient: 2 * gradient)
    (first + second).sum().backward()
    assert (first.grad.tolist(), second.grad.tolist()) == ([2] * 3, [1] * 3)

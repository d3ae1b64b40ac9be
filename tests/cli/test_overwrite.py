"""Whatever stops a write, a reader finds all the old samples, all the new, or an error that says how to finish."""

import itertools
import os
import random
import shlex
import shutil
import signal
import sys
import tarfile

import pytest
import webdataset as wds

import wds_stages as ws
from tests.helpers import Collect, read_streamed
from wds_stages.cli.main import main

FILE_OPERATIONS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.scandir", "os.listdir", "fcntl.flock"}


def samples(age, count):
    return [{"__key__": f"{n:03d}", "txt": f"{age} {n}"} for n in range(count)]


def texts(read):
    return sorted(text.decode() if isinstance(text := sample["txt"], bytes) else text for sample in read)


def write(pattern, age, count):
    return ws.write_shards(samples(age, count), pattern, max_count=2, overwrite=True)


def interrupted(job, number, how):
    """Runs a job in a process that is stopped at its file operation of this number. False if it has fewer."""
    if not (pid := os.fork()):
        counter = itertools.count()

        def hook(event, _):
            if event in FILE_OPERATIONS and next(counter) == number:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise KeyboardInterrupt if how == "ctrl-c" else OSError(5, "Input/output error")

        try:
            sys.addaudithook(hook)
            job()
        finally:
            os._exit(next(counter) > number)
    return os.waitpid(pid, 0)[1] != 0


def found_by_readers(folder, pattern):
    """The one thing that all ways to read agree on: the texts, or the command that finishes the write."""
    paths, found = sorted(map(str, folder.glob("*.tar"))), []
    for read in (
        lambda: ws.IndexedShards(folder, index_dir=folder.parent / "indexes", handler=Collect()),
        lambda: ws.IndexedShards(paths, index_dir=folder.parent / "indexes"),
        lambda: read_streamed(paths, handler=Collect()),
    ):
        try:
            found.append(texts(read()) if paths else [])
        except ws.ShardError as error:
            found.append(shlex.split(str(error).partition("finish it with: ")[2]))
            assert found[-1] == ["wds-stages", "write", "--finish", str(pattern)]
    assert found[0] == found[1] == found[2]
    return found[0]


@pytest.mark.parametrize(
    ("how", "before", "after"), [("kill", 5, 4), ("kill", 0, 3), ("ctrl-c", 5, 4), ("error", 1, 4)]
)
def test_a_write_that_is_stopped_at_any_file_operation_loses_nothing(tmp_path, how, before, after):
    rng, folder = random.Random(before), tmp_path / "my shards"
    pattern, old, new = folder / "s-%03d.tar", texts(samples("old", before)), texts(samples("new", after))
    write(tmp_path / "warm/%d.tar", "all that is imported on use", 1)
    outcomes = []
    for number in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        write(pattern, "old", before)
        if not interrupted(lambda: write(pattern, "new", after), number, how):
            break
        found = found_by_readers(folder, pattern)
        outcomes.append("old" if found == old else "new" if found == new else "unfinished")
        try:
            paths = sorted(map(str, folder.glob("*.tar")))
            assert texts(wds.tarfile_to_samples()({"url": path} for path in paths)) in (old, new)
        except tarfile.ReadError:
            assert outcomes[-1] == "unfinished"
        if outcomes[-1] == "unfinished":
            assert how == "kill" and found[0] == "wds-stages"
            interrupted(lambda: main(found[1:]), rng.randrange(40), "kill")  # noqa: B023
            assert main(found[1:]) == 0
            assert found_by_readers(folder, pattern) == new
        else:
            write(pattern, "new", after)
        assert {name.removesuffix(".wsidx") for name in os.listdir(folder)} == {"s-000.tar", "s-001.tar"}
    order = [outcome for outcome, _ in itertools.groupby(outcomes)]
    # Some errors, such as a lock's, do not stop a write.
    assert (
        set(order) == {"old", "new"} if how == "error" else order == ["old", *["unfinished"] * (how == "kill"), "new"]
    )


def test_a_copy_of_an_unfinished_write_is_no_dataset_and_a_new_write_finishes_it(tmp_path, monkeypatch):
    pattern, replace = tmp_path / "s/%d.tar", os.replace
    write(pattern, "old", 6)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):

        def failing(source, target):
            if target.name == "2.tar":
                raise OSError("the disk is gone")
            replace(source, target)

        patch.setattr(os, "replace", failing)
        write(pattern, "new", 6)
    shutil.copytree(tmp_path / "s", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(ws.ShardError, match="write --finish"):
        len(ws.IndexedShards(tmp_path / "copy"))
    with pytest.raises(FileExistsError, match="has now been finished"):
        ws.write_shards(samples("third", 1), pattern)
    assert texts(ws.IndexedShards(tmp_path / "s")) == texts(samples("new", 6))


def test_no_samples_replace_no_shards(tmp_path):
    spent = iter(samples("old", 3))
    ws.write_shards(spent, tmp_path / "%d.tar")
    with pytest.raises(ValueError, match="no samples to write"):
        ws.write_shards(spent, tmp_path / "%d.tar", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["0.tar", "0.tar.wsidx"]
    assert texts(ws.IndexedShards(tmp_path)) == texts(samples("old", 3))


@pytest.mark.parametrize("form", ["part-{}%05d.tar", "%05d{}.tar", "part-{}-%d.tar"])
def test_a_rank_replaces_only_its_own_shards(tmp_path, form):
    for rank in (10, 11, 1, 0):
        ws.write_shards(samples(rank, 5), tmp_path / form.format(rank), max_count=2)
    write(tmp_path / form.format(1), "again", 1)
    assert texts(ws.IndexedShards(tmp_path)) == texts(
        [s for r in (10, 11, 0) for s in samples(r, 5)] + samples("again", 1)
    )


def test_names_that_may_be_another_patterns_are_refused(tmp_path):
    for pattern, count in (("part-1%d.tar", 1), ("part-1%01d.tar", 21)):
        with pytest.raises(ValueError, match="put a dash between"):
            write(tmp_path / pattern, "new", count)
    write(tmp_path / "part-1%05d.tar", "old", 1)
    with pytest.raises(FileExistsError, match=r"part-100000\.tar is not numbered as"):
        write(tmp_path / "part-%05d.tar", "new", 1)
    assert texts(ws.IndexedShards(tmp_path)) == ["old 0"]


def test_all_of_a_patterns_shards_go_despite_gaps_and_overflow(tmp_path):
    write(tmp_path / "a-%01d.tar", "old", 24)
    write(tmp_path / "b-%03d.tar", "old", 8)
    (tmp_path / "b-001.tar").unlink()
    (tmp_path / ".b-007.tar.partial").write_bytes(b"from a write of release 0.2 that was killed")
    for pattern in ("a-%01d.tar", "b-%03d.tar"):
        write(tmp_path / pattern, "new", 1)
    assert texts(ws.IndexedShards(tmp_path)) == ["new 0"] * 2 and not list(tmp_path.glob(".*"))

"""Inputs and process launchers that the tests share."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds
from PIL import Image

import wds_stages as ws
from tests import loopback
from tests import warm as forks

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
SIZES = [(48, 64), (64, 48), (50, 50), (40, 80), (60, 90), (100, 30), (48, 66)]
BUCKETS = ws.AspectBuckets([(16, 16), (16, 24), (24, 16), (8, 32), (32, 8)])


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs the real data in ../shared/{name}")
    return SHARED / name


def size_table(name):
    table = np.loadtxt(shared(f"data/sizes/{name}.csv.gz"), delimiter=",", skiprows=1)
    if table.ndim == 1:
        return ws.Sizes(length=table)
    table = table.astype(int).T
    return ws.Sizes(table[1], table[0]) if len(table) == 2 else ws.Sizes(table[1], table[2], table[0])


def encode(image, kind="JPEG", **options):
    out = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(out, kind, **options)
    return out.getvalue()


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def smooth(height, width, seed=0):
    return np.asarray(Image.fromarray(noise(9, 9, seed)).resize((width, height), Image.Resampling.BICUBIC))


def psnr(a, b):
    return 10 * np.log10(255**2 / max(1e-9, np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)))


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def tar_bytes(members, form=tarfile.GNU_FORMAT):
    """`members` are (name, bytes), or (name, tar type, link target)."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as tar:
        for name, data, *target in members:
            info = tarfile.TarInfo(name)
            if target:
                info.type, info.linkname, data = data, target[0], b""
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def write_samples(folder, samples, shards=1):
    """Writes dicts of bytes under the keys 0000, 0001 and so on; returns the shards' paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = []
    for number, rows in enumerate(np.array_split(np.arange(len(samples)), shards)):
        paths.append(str(Path(folder) / f"part-{number:03d}.tar"))
        members = [(f"{row:04d}.{field}", data) for row in rows for field, data in samples[row].items()]
        Path(paths[-1]).write_bytes(tar_bytes(members))
    return paths


def image_samples(count):
    return [
        {
            "jpg": encode(smooth(*SIZES[row * row % 11 % len(SIZES)], row)),
            "cls": str(row % 3).encode(),
            "json": json.dumps({"score": row % 10}).encode(),
        }
        for row in range(count)
    ]


def all_keys(count):
    return [f"{row:04d}" for row in range(count)]


def real_keys(batches):
    return [key for batch in batches for key, real in zip(batch["__key__"], batch["__real__"]) if real]


def summary(batch):
    """All that must be the same for two batches to be the same."""
    pixels = zlib.crc32(batch["image"].numpy().tobytes()) if "image" in batch else None
    return [batch["__key__"], batch["__real__"].tolist(), list(batch["__shape__"]), batch.get("__step__"), pixels]


def image_stage(batch_size=4, **options):
    transform = ws.fit_image(output="tensor", crop="random", flip=True)
    return ws.bucket_batched(BUCKETS, batch_size=batch_size, transform=transform, **options)


def streamed(urls, **options):
    options = {"shardshuffle": False, "nodesplitter": ws.split_by_rank(), **options}
    return wds.WebDataset(urls, **options)


def read_streamed(urls, **options):
    return wds.DataPipeline(wds.SimpleShardList([str(url) for url in urls]), ws.tar_samples(**options))


class Collect(list):
    """A handler that notes each error and goes on."""

    def __call__(self, error):
        self.append(error)
        return True


def take_over(environment, worker):
    """For `worker_init_fn`."""
    os.environ.update(environment)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, cwd=ROOT, warm=False, **environment):
    """Starts `python ARGUMENTS`. `warm` saves the seconds that imports take, for tests that are not about those."""
    arguments = list(map(str, arguments))
    environment = loopback.guarded({**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment})
    if warm and sys.platform == "linux":
        return forks.Process(arguments, cwd, environment)
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def kill(process):
    """Kills a process and all below it. torchrun starts each rank in a session of its own."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    parents = {int(pid): int(parent) for pid, parent in map(str.split, table.splitlines())}
    doomed = [process.pid]
    for pid in doomed:
        doomed += [child for child, parent in parents.items() if parent == pid]
    for pid in doomed:
        try:
            os.kill(pid, signal.SIGKILL)
        except ProcessLookupError:
            continue
    return process.communicate()[0]


def finish(process, succeeds=True, timeout=200):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        pytest.fail(f"hung:\n{kill(process)}")
    assert (process.returncode == 0) == succeeds, output
    return output


def run(*arguments, succeeds=True, **options):
    return finish(start(*arguments, **options), succeeds)


def torchrun_arguments(ranks, nodes=1, node=0, port=None):
    place = f"--nnodes={nodes} --node-rank={node} --master-addr=127.0.0.1 --master-port={port or free_port()}"
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place.split()]


def start_torchrun(ranks, *arguments, nodes=1, node=0, port=None, warm=True, **options):
    """Starts one node's torchrun. When `warm`, it forks its ranks."""
    forked = ["--start-method=fork", "--run-path", forks.__file__] if warm and sys.platform == "linux" else []
    return start(*torchrun_arguments(ranks, nodes, node, port), *forked, *arguments, warm=warm, **options)


def torchrun(ranks, *arguments, succeeds=True, **options):
    return finish(start_torchrun(ranks, *arguments, **options), succeeds)

"""Each parser that we wrote, as a function of bytes that may raise only its own errors, with seeds to start from."""

import contextlib
import functools
import io
import itertools
import json
import struct
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np

import wds_stages as ws
from tests.helpers import ROOT, encode, noise, npy, tar_bytes, write_samples
from wds_stages.catalog.columns import SizeColumn
from wds_stages.catalog.tar.index import ShardIndex, scan
from wds_stages.core.errors import Problem
from wds_stages.media.arrays.npy import npy_shape
from wds_stages.media.audio import sndfile as mp3
from wds_stages.media.audio.wav import Wav
from wds_stages.media.image.header import read_header
from wds_stages.media.video.header import mp4_orientation
from wds_stages.sizing.measure import Measure
from wds_stages.storage import arrayfile
from wds_stages.storage.tar import walk

FORMATS = ROOT / "tests/formats"


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def tar(data):
    # Mending the checksums lets mutations reach the code behind them.
    mended = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 260] == b"ust":
            mended[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
    with contextlib.suppress(ws.ShardError):
        for _, offset, size, _, body, _ in walk(io.BytesIO(mended), "s"):
            assert body == mended[offset : offset + size]
    (path := Path(_folder().name, "s.tar")).write_bytes(mended)
    with path.open("rb") as file:
        index = scan(file, "s")
    ShardIndex.checked(index.meta | {"version": 1, "stamp": {}, "plain": True, "tar_bytes": len(data)}, index.arrays)
    with contextlib.suppress(ValueError):
        list(ws.tar_samples(lambda _: True)([path]))


def headers(data):
    with contextlib.suppress(Problem):
        assert min(read_header(data).shown) > 0
    with contextlib.suppress(Problem):
        npy_shape(data)
    Wav.parse(data)
    mp3.true_count(data, 1152, 44100)
    mp4_orientation(data)


def index(data):
    mended = data[:8] + struct.pack("<I", zlib.crc32(data[12:])) + data[12:]
    try:
        loaded = ShardIndex.checked(*arrayfile.parse(mended))
    except ValueError:
        return
    for position in range(len(loaded)):
        assert loaded.key(position)
        assert all(offset + size <= loaded.meta["tar_bytes"] for _, offset, size, _ in loaded.members(position))
    if (column := Measure(measures="length")).id in loaded.meta["columns"]:
        assert len(SizeColumn.read(loaded, column).sizes) == len(loaded)


@functools.cache
def _datasets():
    urls = write_samples(_folder().name, [{"json": str([1] * (1 + n % 9)).encode()} for n in range(60)], 3)
    stages = [
        ws.bucket_batched(ws.LengthBuckets(), budget=24),
        ws.multiscale_batched(ws.MultiScale(64, 2)),
        ws.multigrid_batched(ws.Multigrid(ws.Shape(8, 8), 1, milestones=[0, 8, 9])),
    ]
    parts = {name: ws.IndexedShards(own, block_size=25) for name, own in (("a", urls[:2]), ("b", urls[2]))}
    packed = ws.mix(parts, repeats={"b": 1.5}).compose(ws.pack_batched(24, size="json", collate=len))
    return [*(ws.IndexedShards(urls).compose(stage) for stage in stages), packed]


def state(data):
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError):
        return
    for dataset in _datasets():
        loader = ws.WebLoader(dataset)
        try:
            loader.load_state_dict(parsed)
        except ValueError:
            continue
        assert len(loader) >= loader.step


def _tar_seeds():
    members = [("d/" * 60 + "a.x", b"1"), ("é.y", b"2" * 9), ("l.x", tarfile.SYMTYPE, "é.y"), ("é.z", b"")]
    return [tar_bytes(members, form)[:6144] for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]


def _header_seeds():
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0\6\0\0\0\0\0\0"
    wav = b"RIFF\0\0\0\0WAVEfmt " + struct.pack("<IHHIIHH4sI", 16, 1, 1, 8000, 16000, 2, 16, b"data", 32) + bytes(32)
    mp4 = b"\0\0\0\x10ftypisom\0\0\0\0" + b"\0\0\0\x6cmoov\0\0\0\x64trak\0\0\0\x5ctkhd" + bytes(range(84))
    images = [encode(noise(3, 4), kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")]
    return [
        *images,
        encode(noise(3, 4), "WEBP", lossless=True),
        encode(noise(3, 4), "WEBP"),
        npy(np.zeros(2)),
        wav,
        mp4,
    ]


def _state_seeds():
    states = [json.loads((FORMATS / "state-1.json").read_text())["state"]]
    for dataset in _datasets():
        list(itertools.islice(loader := ws.WebLoader(dataset), 8 if dataset.block_size else 1))  # into a later block
        states.append(loader.state_dict())
    return [json.dumps(each).encode() for each in states]


TARGETS = {
    "tar": (tar, _tar_seeds),
    "headers": (headers, _header_seeds),
    "index": (index, lambda: [(FORMATS / "index-1.wsidx").read_bytes()]),
    "state": (state, _state_seeds),
}

"""Sixteen frames of a short clip, from bytes to a uint8 square, on one thread. Run this file to print the times.

Each decoder is tried with its own scaler and with torch's, and the faster counts. All scale by bicubic or cheaper.
"""

import io
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import wds_stages as ws

from .. import by_hand
from ..measure import race

FRAMES = 16
CASES = ((128, 1), (224, 4))  # the side, and the stride


def ours(data, size, numbers, side):
    fit = ws.fit_video(stride=numbers.step)
    return fit({"mp4": data}, ws.Shape(height=side, width=side, length=FRAMES), None)["video"]


def cropped(frames, size, side):
    """From frames × 3 × height × width, which torch scales if the decoder has not."""
    high, wide, top, left = by_hand.cover((side, side), *size)
    if frames.shape[2:] != (high, wide):
        frames = torch.nn.functional.interpolate(frames, (high, wide), mode="bicubic", antialias=True)
    return frames[:, :, top : top + side, left : left + side].transpose(0, 1).contiguous()


def with_torchcodec(data, size, numbers, side, *, scales):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    transforms = [Resize(by_hand.cover((side, side), *size)[:2])] if scales else None
    decoder = VideoDecoder(data, num_ffmpeg_threads=1, seek_mode="approximate", transforms=transforms)
    return cropped(decoder.get_frames_in_range(numbers.start, numbers.stop, numbers.step).data, size, side)


def with_decord(data, size, numbers, side, *, scales):
    import decord

    high, wide = by_hand.cover((side, side), *size)[:2] if scales else (-1, -1)
    with decord.bridge.use_torch():
        frames = decord.VideoReader(io.BytesIO(data), height=high, width=wide, num_threads=1).get_batch(list(numbers))
    return cropped(frames.permute(0, 3, 1, 2), size, side)


def times(data, true, side, stride):
    """The CPU seconds of each decoder, for the window in the middle."""
    start = (true["frames"] - 1 - (FRAMES - 1) * stride) // 2
    arguments = data, (true["height"], true["width"]), range(start, start + (FRAMES - 1) * stride + 1, stride), side
    peers = {"torchcodec": with_torchcodec, "decord": with_decord}
    jobs = [partial(ours, *arguments)]
    jobs += [partial(peer, *arguments, scales=scales) for peer in peers.values() for scales in (True, False)]
    clips = [job().float() for job in jobs]
    if (worst := max((clip - clips[0]).abs().mean() for clip in clips)) > 6:
        raise RuntimeError(f"the decoders gave other frames: they differ by {worst:.1f} levels on average")
    spent = race(*jobs, rounds=3)
    return {"ours": spent[0], **dict(zip(peers, np.reshape(spent[1:], (-1, 2)).min(1)))}


if __name__ == "__main__":
    torch.set_num_threads(1)
    media = Path(sys.argv[1]) / "media"
    results = {
        f"{name} to {side}², stride {stride}": times((media / name).read_bytes(), true, side, stride)
        for name, true in json.loads((media / "truth.json").read_text()).items()
        if true["kind"] == "video"
        for side, stride in CASES
    }
    print(json.dumps(results))

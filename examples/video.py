"""Writes clips to shards, and loads them in batches of like cost: python examples/video.py [FOLDER]"""

import sys
import tempfile

import av
from drawings import drawings

import wds_stages as ws


def write_clip(path, image, frames):
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", rate=25, width=image.width // 2 * 2, height=image.height // 2 * 2)
        for angle in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_image(image.rotate(angle))))
        file.mux(stream.encode())


with tempfile.TemporaryDirectory() as clips:
    for number, (_, image) in enumerate(drawings(0 if sys.argv[1:] else 16)):
        write_clip(f"{clips}/{number}.mp4", image, 10 + 8 * (number % 3))
    ws.write_shards(sys.argv[1] if sys.argv[1:] else clips, "shards/video-%06d.tar", overwrite=True)

stage = ws.bucket_batched(
    ws.VideoBuckets.preset("three_scale"), budget=49 * 480 * 720, transform=ws.fit_video(window="random", crop="random")
)
for batch in ws.WebLoader(ws.IndexedShards("shards/video-*.tar").compose(stage)):
    print(tuple(batch["video"].shape), "from", batch["original_size"])

"""Writes image shards from Python. For files in a folder, `wds-stages write` does this for you."""

import os

import webdataset as wds
from drawings import COLOURS, drawings

os.makedirs("shards", exist_ok=True)
with wds.ShardWriter("shards/images-%06d.tar", maxcount=60, verbose=0) as writer:
    for number, (label, image) in enumerate(drawings(480)):
        writer.write({"__key__": f"{number:06d}", "jpg": image, "cls": list(COLOURS).index(label), "txt": label})
print(f"wrote {writer.total} images to shards/images-*.tar")

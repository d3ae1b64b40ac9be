"""Writes shards, runs a bucketed epoch and saves a contact sheet: python examples/demo.py [FOLDER]"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import webdataset as wds
from drawings import drawings

import wds_stages as ws


def write(folder):
    written = ws.write_shards(folder, "shards/demo-%06d.tar", overwrite=True)
    print(f"wrote {written.samples} pictures to {len(written.shards)} shards in shards/", *written.skipped, sep="\n")
    return [str(path) for path in written.shards]


def write_drawings():
    with tempfile.TemporaryDirectory() as folder:
        for number, (label, image) in enumerate(drawings(240)):
            Path(folder, label).mkdir(exist_ok=True)
            image.save(Path(folder, label, f"{number}.jpg"), quality=90)
        return write(folder)


def main():
    urls = write(sys.argv[1]) if len(sys.argv) > 1 else write_drawings()
    buckets = ws.AspectBuckets.for_area(256 * 256, min_side=128, max_side=512, step=32)
    stage = ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor"))
    dataset = wds.WebDataset(urls, shardshuffle=100, nodesplitter=ws.split_by_rank()).compose(stage)

    seen, shown, start = Counter(), {}, time.perf_counter()
    for batch in ws.WebLoader(dataset, num_workers=min(2, len(urls))):
        seen.update(batch["__key__"])
        if len(shown) < 6:
            shown.setdefault(batch["__shape__"], batch)
    seconds = time.perf_counter() - start

    print(ws.plan_report(ws.IndexedShards(urls), stage, num_workers=2))
    ws.contact_sheet(shown.values()).save("shards/demo.png")
    print(f"\none epoch: {seen.total()} pictures, {len(seen)} distinct, {seen.total() / seconds:.0f} a second")
    print("saved some batches to shards/demo.png")


if __name__ == "__main__":
    main()

"""Embeds photos under torchrun: embed.py SHARDS OUT [STEP]. Rank 1 is killed after STEP steps."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import wds_stages as ws


def stage(batch_size):
    buckets = ws.AspectBuckets.for_area(64 * 64, step=16)
    return ws.bucket_batched(buckets, batch_size=batch_size, transform=ws.fit_image(output="tensor"))


def model(images):
    return images.long().sum((2, 3))


def main(shards, pattern, fatal_step=None):
    with ws.Writer(pattern, max_count=10) as out:
        for step, batch in enumerate(ws.WebLoader(out.remaining(ws.IndexedShards(shards)).compose(stage(4)))):
            out.write(batch, {"emb.npy": model(batch["image"])})
            dist.all_reduce(torch.ones(1))  # hangs if another rank has fewer steps
            if dist.get_rank() == 1 and str(step) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.barrier()
    dist.destroy_process_group()

"""Trains for an epoch under torchrun, from the checkpoint if there is one: killed.py FOLDER [STEP].

FOLDER holds the dataset, pickled. Rank 1 is killed after STEP steps. Each rank logs what it trained on.
"""

import json
import multiprocessing
import os
import pickle
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import wds_stages as ws

CHECKPOINT_EVERY = 4


def lose_the_machine():
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises as the first worker dies
    for pid in [*(worker.pid for worker in multiprocessing.active_children()), os.getpid()]:
        os.kill(pid, signal.SIGKILL)


def main(folder, fatal_step=None):
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.json"
    os.environ["WDS_STAGES_CACHE"] = str(folder / f"cache-{rank}")  # as on machines of their own
    dataset = pickle.loads((folder / "dataset.pickle").read_bytes())()
    # Under forkserver, torch's workers outlive a killed parent.
    loader = ws.WebLoader(dataset, num_workers=1 + rank % 2, multiprocessing_context="fork")
    if checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    steps = range(loader.step + 1, len(loader) + 1)
    with open(folder / f"log-{dist.get_world_size()}-{rank}", "wb", buffering=0) as log:
        for step, batch in zip(steps, loader, strict=True):
            pickle.dump((step, batch), log)
            dist.all_reduce(torch.ones(1))  # hangs if another rank has fewer steps
            if rank == 0 and step % CHECKPOINT_EVERY == 0:
                checkpoint.write_text(json.dumps(loader.state_dict()))
            if rank == 1 and step == fatal_step:
                (folder / "killed").touch()
                lose_the_machine()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which ends its workers too
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    dist.barrier()
    dist.destroy_process_group()

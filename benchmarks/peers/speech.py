"""Each loader gives padded waveforms, 200 s a batch, on two workers. Run this file to write lhotse's shards."""

import io
import sys
from pathlib import Path

import soundfile
import torch
import webdataset as wds

import wds_stages as ws

from .. import inputs
from .images import WORKERS, urls_in


def ours(source):
    options = {"transform": ws.load_audio(), "collate": ws.dict_collate_and_pad("audio")}
    loader = ws.WebLoader(
        source.compose(ws.bucket_batched(ws.LengthBuckets(), budget=200, **options)), num_workers=WORKERS
    )
    return (len(batch["audio"]) for batch in loader)


def ours_planned(folder):
    return ours(ws.IndexedShards(folder))


def ours_streamed(folder):
    return ours(inputs.our_samples(urls_in(folder)))


def lhotse(folder):
    """Its own tar format, Shar, with the sampler inside the workers."""
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper, make_worker_init_fn
    from lhotse.dataset.collation import collate_audio

    class Waveforms(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            return collate_audio(cuts)

    cuts = CutSet.from_shar(in_dir=f"{folder}/shar", split_for_dataloading=True)
    sampler = DynamicBucketingSampler(cuts, max_duration=200, num_buckets=30, rank=0, world_size=1)
    dataset = IterableDatasetWrapper(Waveforms(), sampler)
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=WORKERS, worker_init_fn=make_worker_init_fn())
    return (len(audio) for audio, _ in loader)


def floor(folder):
    """Reading and FLAC decoding alone."""

    def decode(samples):
        yield sum(len(soundfile.read(io.BytesIO(sample["flac"]), dtype="int16")[0]) > 0 for sample in samples)

    return wds.WebLoader(inputs.our_samples(urls_in(folder)).compose(decode), batch_size=None, num_workers=WORKERS)


if __name__ == "__main__":
    from lhotse import CutSet, Recording

    folder = Path(sys.argv[1])
    (folder / "shar").mkdir()
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut() for path in sorted(folder.glob("files/*.flac")))
    cuts.to_shar(folder / "shar", fields={"recording": "flac"}, shard_size=150)

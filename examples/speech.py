"""Writes audio to shards, and loads it in batches of at most a minute: python examples/speech.py [FOLDER]"""

import sys
import tempfile

import numpy as np
import soundfile

import wds_stages as ws

with tempfile.TemporaryDirectory() as tones:
    for number, seconds in enumerate(np.random.default_rng(0).uniform(1, 12, 0 if sys.argv[1:] else 200)):
        soundfile.write(f"{tones}/{number}.flac", np.sin(np.arange(seconds * 8000) * 0.3) / 2, 8000)
    ws.write_shards(sys.argv[1] if sys.argv[1:] else tones, "shards/speech-%06d.tar", overwrite=True)

stage = ws.bucket_batched(
    ws.LengthBuckets(), budget=60, transform=ws.load_audio(sample_rate=16000), collate=ws.dict_collate_and_pad("audio")
)
for batch in ws.WebLoader(ws.IndexedShards("shards/speech-*.tar").compose(stage)):
    print(f"{tuple(batch['audio'].shape)}: {1 - batch['audio_mask'].float().mean():.1%} padding")

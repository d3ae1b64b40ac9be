import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import npy, streamed, write_samples
from tests.media.test_video import counting, numbered, numbers
from tests.media.test_windows import SIZE, as_fields, masks, talking

CLIPS = {
    "mp4": lambda count: {"mp4": counting(count)},
    "fields": as_fields,
    "array": lambda count: {"npy": npy(np.stack(list(map(numbered, range(count)))))},
}


def hidden(fit):
    return lambda *given: fit(*given)


def pieces(folder, samples, transform, most, **options):
    """For the streamed and the planned run: each piece's key, span, own frames and batch."""
    urls, options = write_samples(folder, samples), {"overlong": "split", **options}
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=1, max_length=most, transform=transform, **options)
    for source in (streamed(urls), ws.IndexedShards(urls)):
        batches = sorted(source.compose(stage), key=lambda batch: (batch["__key__"], batch["__span__"]))
        yield [(b["__key__"][0], b["__span__"][0], numbers(b["video"][0])[: b["video_length"]], b) for b in batches]


@pytest.mark.parametrize(
    ("form", "pace", "wrap"),
    [(form, pace, wrap) for form in CLIPS for pace, wrap in (({}, ws.chain), ({}, hidden), ({"stride": 2}, ws.chain))]
    + [("mp4", {"fps": 5}, ws.chain)],
)
def test_the_pieces_of_a_clip_join_to_the_whole(form, pace, wrap, tmp_path):
    fit = wrap(ws.fit_video(shape=SIZE, window="random", **pace))
    for found in pieces(tmp_path, [CLIPS[form](30), CLIPS[form](5)], fit, 7):
        for key, count in (("0000", 30), ("0001", 5)):
            joined = [number for own, _, frames, _ in found if own == key for number in frames]
            assert joined == list(range(0, count, 2 if pace else 1))


@pytest.mark.parametrize("wrap", [ws.chain, hidden])
@pytest.mark.parametrize("overlong", ["split", "window", "truncate"])
@pytest.mark.parametrize(("size", "most", "rate"), [(None, 20, 1), (ws.Seconds("mp4"), 2.0, 10)])
def test_a_fixed_number_of_frames_comes_from_the_span(wrap, overlong, size, most, rate, tmp_path):
    fit = wrap(ws.fit_video(shape=SIZE, frames=3, stride=2, window="start"))
    for found in pieces(tmp_path, [{"mp4": counting(60)}], fit, most, overlong=overlong, size=size):
        assert len(found) == (3 if overlong == "split" else 1)
        for _, span, frames, _ in found:
            first = int(np.ceil(span.start * rate - 0.01))
            assert frames == [first, first + 2, first + 4]


def test_masks_and_sound_go_with_their_piece(tmp_path):
    sample = {"mp4": talking("mp4", "aac"), "mask.npy": npy(masks(60))}
    fit = ws.fit_video(shape=SIZE, together={"mask.npy": "nearest"}, audio=ws.load_audio())
    for found in pieces(tmp_path, [sample], fit, 25, collate=ws.dict_collate_and_pad("audio")):
        assert [batch["audio_length"].item() for *_, batch in found] == [40_000, 40_000, 16_000]
        assert np.array_equal(np.concatenate([batch["mask.npy"][0] for *_, batch in found]), masks(60))


@pytest.mark.parametrize("wrap", [ws.chain, hidden])
@pytest.mark.parametrize(("entries", "frames"), [(20, [0, 59]), (60, [0, 9])], ids=["tokens", "labels of frames"])
def test_a_span_of_tokens_does_not_cut_the_clip(wrap, entries, frames, tmp_path):
    sample = {"mp4": counting(60), "ids.npy": npy(np.arange(entries))}
    fit = wrap(ws.fit_video(shape=SIZE, frames=2, window="uniform"))
    for found in pieces(tmp_path, [sample], fit, 10, overlong="truncate", size="ids.npy"):
        assert [each[2] for each in found] == [frames]

"""Segments of long recordings: each is the sound or the frames of its own span, and costs only those bytes."""

import gzip
import io
import json
import os
from collections import Counter

import numpy as np
import pyarrow
import pytest
import soundfile
import webdataset as wds

import wds_stages as ws
from tests.helpers import real_keys, tar_bytes
from tests.media.encoders import film, voice, with_libsndfile
from tests.servers import http_server, served

RATE, SECONDS, NAMES = 8000, 120, [f"talk{number}" for number in range(6)]
ROWS = [
    {"key": name, "start": 3.25 + 14 * n + at, "duration": 1 + n % 3 / 2, "text": f"{name} {n}", "speaker": n % 2}
    for at, name in enumerate(NAMES)
    for n in range(8)
]
KEYS = {f"{row['key']}_{number % 8:04d}": row for number, row in enumerate(ROWS)}


@pytest.fixture(scope="module", params=["wav", "flac"])
def talks(request, tmp_path_factory):
    """The shards, and each recording as its own decoder gives it whole."""
    folder, files = tmp_path_factory.mktemp("talks"), {}
    for at, name in enumerate(NAMES):
        files[name] = with_libsndfile(voice(SECONDS + at, RATE)[at * RATE :], RATE, request.param.upper(), "PCM_16")
    for shard in range(2):
        members = []
        for name in NAMES[shard::2]:
            listed = {"room": name[-1], "said": [row for row in ROWS if row["key"] == name]}
            members += [(f"{name}.{request.param}", files[name]), (f"{name}.json", json.dumps(listed).encode())]
        (folder / f"{shard}.tar").write_bytes(tar_bytes(members))
    whole = {name: soundfile.read(io.BytesIO(data), dtype="float32")[0] for name, data in files.items()}
    return sorted(map(str, folder.glob("*.tar"))), whole


def table(rows=ROWS):
    return pyarrow.Table.from_pylist(rows)


def speech(dataset, workers=0, **options):
    return list(loader_of(dataset, workers, **options))


def loader_of(dataset, workers=0, **options):
    stage = ws.bucket_batched(
        ws.LengthBuckets(),
        budget=10,
        transform=ws.load_audio(sample_rate=RATE),
        collate=ws.dict_collate_and_pad("audio"),
        **options,
    )
    return ws.WebLoader(dataset.compose(stage), num_workers=workers)


def check_sound(batches, whole):
    for batch in batches:
        for key, (start, stop), audio, mask in zip(
            batch["__key__"], batch["__span__"], batch["audio"], batch["audio_mask"]
        ):
            expected = whole[key.partition("_")[0]][round(start * RATE) : round(stop * RATE)]
            np.testing.assert_array_equal(audio[mask.bool()].numpy(), expected)


def check_segments(batches, whole):
    assert Counter(real_keys(batches)) == Counter(list(KEYS))
    for batch in batches:
        rows = [KEYS[key] for key in batch["__key__"]]
        assert batch["text"] == [row["text"] for row in rows]
        assert list(map(tuple, batch["__span__"])) == [(row["start"], row["start"] + row["duration"]) for row in rows]
    check_sound(batches, whole)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_segment_comes_once_with_its_own_sound(talks, workers):
    check_segments(speech(ws.IndexedShards(talks[0]).segments(table()), workers), talks[1])


def test_a_list_in_each_sample_serves_as_the_table(talks):
    check_segments(speech(ws.IndexedShards(talks[0]).segments("json.said")), talks[1])


def test_nemo_lhotse_and_subtitle_tables(talks, tmp_path):
    ending = next(iter(ws.IndexedShards(talks[0]))).keys() & {"wav", "flac"}
    nemo = [
        {"audio_filepath": f"/corpus/{row['key']}.{min(ending)}", "offset": row["start"]}
        | {name: row[name] for name in ("duration", "text")}
        for row in ROWS
    ]
    (tmp_path / "nemo.json").write_text("\n".join(map(json.dumps, nemo)))
    lhotse = [{"id": str(n), "recording_id": row["key"], "channel": 0, **row} for n, row in enumerate(ROWS)]
    lines = "\n".join(json.dumps({name: value for name, value in row.items() if name != "key"}) for row in lhotse)
    (tmp_path / "supervisions.jsonl.gz").write_bytes(gzip.compress(lines.encode()))

    def clock(seconds):
        return f"00:{seconds // 60:02.0f}:{seconds % 60:06.3f}"

    timed = [f"{r['key']},{clock(r['start'])},{clock(r['start'] + r['duration'])},{r['text']}" for r in ROWS]
    (tmp_path / "captions.csv").write_text("\n".join(["video,from,to,text", *timed]))
    shards = ws.IndexedShards(talks[0])
    for dataset in (
        shards.segments(tmp_path / "nemo.json", on="audio_filepath", start="offset"),
        shards.segments(tmp_path / "supervisions.jsonl.gz", on="recording_id"),
        shards.segments(tmp_path / "captions.csv", on="video", start="from", end="to"),
    ):
        check_segments(speech(dataset), talks[1])


def test_where_group_by_and_mix_see_the_row_the_recording_and_the_length(talks):
    segments = ws.IndexedShards(talks[0]).segments(table())
    chosen = segments.where("speaker = 1 AND room <> '2' AND length > 1.2")
    wanted = [key for key, row in KEYS.items() if row["speaker"] and row["key"] != "talk2" and row["duration"] > 1.2]
    assert sorted(real_keys(speech(chosen))) == wanted
    batches = speech(ws.mix(segments.group_by("speaker"), repeats={0: 2}))
    assert Counter(real_keys(batches)) == {key: 2 - row["speaker"] for key, row in KEYS.items()}
    check_sound(batches, talks[1])


def test_a_split_keeps_a_recording_on_one_side_and_the_same_side_as_before(talks):
    shards = ws.IndexedShards(talks[0])
    sides = [{sample["__key__"] for sample in side} for side in shards.segments(table()).split(0.5, 0.5, seed=2)]
    before = [{sample["__key__"] for sample in side} for side in shards.split(0.5, 0.5, seed=2)]
    assert all(before)
    assert sides == [{key for key, row in KEYS.items() if row["key"] in side} for side in before]


@pytest.mark.parametrize(
    "span", [(119.0, 5.0), (500.0, 1.0), (3.0, 0.0), (3.0, -1.0), (-2.0, 1.0), (None, 1.0), (3.0, None)], ids=str
)
def test_a_bad_span_goes_to_the_handler(talks, span):
    rows, errors = table([*ROWS, ROWS[0] | dict(zip(("start", "duration"), span))]), []
    with pytest.raises(ws.SampleError, match=r"talk0_0008 in .*0.tar"):
        speech(ws.IndexedShards(talks[0]).segments(rows))
    check_segments(
        speech(ws.IndexedShards(talks[0], handler=lambda e: errors.append(e) or True).segments(rows)), talks[1]
    )
    assert [error.key for error in errors] == ["talk0_0008"]


def test_a_table_that_does_not_fit_is_refused(talks):
    shards = ws.IndexedShards(talks[0])
    with pytest.raises(ValueError, match=r"no column 'begin'.*start="):
        shards.segments(table(), start="begin")
    with pytest.raises(ValueError, match=r"none of the samples.*check on="):
        shards.segments(table(), on="text")
    with pytest.raises(ValueError, match="names both 'dev/talk0' and 'train/talk0'"):
        shards.segments(table([ROWS[0] | {"key": f"{folder}/talk0.wav"} for folder in ("dev", "train")]))
    with pytest.raises(ValueError, match="shares its key"):
        ws.IndexedShards(2 * talks[0]).segments(table())
    with pytest.raises(ValueError, match="segments already"):
        shards.segments(table()).segments(table())


def test_another_table_does_not_resume_a_state(talks):
    def loader(rows):
        return ws.WebLoader(ws.IndexedShards(talks[0]).segments(table(rows)).compose(ws.batched(4, collate=len)))

    next(iter(first := loader(ROWS)))
    loader(ROWS).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="state"):
        loader([ROWS[0] | {"start": 0.0}, *ROWS[1:]]).load_state_dict(first.state_dict())


def share_of_bytes(seconds, urls):
    return seconds / (SECONDS * len(NAMES)) * sum(map(os.path.getsize, urls))


def test_from_a_server_only_about_the_segments_bytes_come(talks):
    with http_server(os.path.dirname(talks[0][0])) as server:
        dataset = ws.IndexedShards(served(server, talks[0])).segments(table())
        speech(dataset)  # makes the indexes
        server.sent.clear()
        check_segments(speech(dataset), talks[1])
        assert sum(server.sent) < 3.5 * share_of_bytes(sum(row["duration"] for row in ROWS), talks[0])


def test_the_pieces_of_a_long_recording_do_not_each_fetch_all_of_it(talks):
    options = {"max_length": 5.0, "overlong": "split"}
    with http_server(os.path.dirname(talks[0][0])) as server:
        len(loader := loader_of(ws.IndexedShards(served(server, talks[0])), **options))
        server.sent.clear()
        check_sound(batches := list(loader), talks[1])
        assert Counter(real_keys(batches)) == dict.fromkeys(NAMES, SECONDS // 5)
        assert sum(server.sent) < 2 * share_of_bytes(SECONDS * len(NAMES), talks[0])


def test_a_long_segment_is_split_in_seconds_of_its_recording(talks):
    dataset = ws.IndexedShards(talks[0]).segments(table([{"key": "talk1", "start": 30, "duration": 9}]))
    check_sound(batches := speech(dataset, max_length=3.0, overlong="split"), talks[1])
    assert sorted({tuple(span) for batch in batches for span in batch["__span__"]}) == [(30, 33), (33, 36), (36, 39)]


def test_a_shard_that_changes_under_its_segments_is_refused(talks, tmp_path):
    (copy := tmp_path / "0.tar").write_bytes(data := open(talks[0][0], "rb").read())  # noqa: SIM115
    speech(dataset := ws.IndexedShards(copy).segments(table()))
    copy.write_bytes(data[: len(data) // 2])
    with pytest.raises(ws.ShardError, match="changed"):
        speech(dataset)


def test_decode_and_a_users_own_step_never_get_the_whole_recording_as_if_it_were_the_segment(talks):
    segments = ws.IndexedShards(talks[0]).segments(table())
    check_segments(speech(segments.decode().map(lambda sample: sample | {"room": sample["json"]["room"]})), talks[1])
    sample, load = next(iter(segments)), ws.load_audio(sample_rate=RATE)
    assert len(load(sample, ws.Shape(length=9.0), None)["audio"]) == KEYS[sample["__key__"]]["duration"] * RATE


def test_clips_of_a_video_show_the_frames_of_their_span(tmp_path):
    frames = [np.full((32, 32, 3), 2 * number, np.uint8) for number in range(120)]
    (tmp_path / "0.tar").write_bytes(tar_bytes([("film.mp4", film(frames, options={"g": "10", "qp": "0"}))]))
    rows = [{"key": "film", "start": start, "duration": 0.9, "caption": str(start)} for start in (0.0, 2.3, 7.5, 11.1)]
    dataset = ws.IndexedShards(tmp_path, handler=wds.reraise_exception).segments(table(rows))
    stage = ws.bucket_batched(ws.VideoBuckets({1: [(32, 32, 1)]}), batch_size=2, transform=ws.fit_video())
    batches = list(ws.WebLoader(dataset.compose(stage)))
    assert len(real_keys(batches)) == 4
    for batch in batches:
        for clip, caption in zip(batch["video"], batch["caption"]):
            shown = clip.float().mean((-1, -2)).reshape(-1)
            assert abs(shown.min() - 20 * float(caption)) <= 2
            assert abs(shown.max() - 20 * float(caption) - 16) <= 2

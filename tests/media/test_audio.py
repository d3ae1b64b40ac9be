import functools
import io
import itertools

import av
import numpy as np
import pytest
import soundfile
import torch

import wds_stages as ws
from tests.helpers import Collect, real_keys, shared, streamed, write_samples
from tests.media.encoders import voice, with_ffmpeg, with_libsndfile
from wds_stages import Shape

RATE = 16000


def without_xing(samples):
    data = with_libsndfile(samples, RATE, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    return data[data.index(data[:2], data.index(b"LAME") + 36) :]


def with_size(data, size):
    at = data.index(b"data") + 4
    return data[:4] + size + data[8:at] + size + data[at + 4 :]


def claiming(frames, flac=None):
    data = bytearray(flac or recorded("flac"))
    data[21:26] = (data[21] >> 4 << 36 | frames).to_bytes(5, "big")
    return bytes(data)


def joined(write):
    return lambda samples: b"".join(map(write, np.array_split(samples, 2)))


def by_libsndfile(form, subtype=None):
    return lambda samples: with_libsndfile(samples, RATE, form, subtype)


def by_ffmpeg(container, codec, **options):
    return lambda samples: with_ffmpeg(samples, RATE, container, codec, **options)


# The last part of each name is the field's.
PLAIN = {
    "16.wav": by_libsndfile("WAV", "PCM_16"),
    "24.wav": by_libsndfile("WAVEX", "PCM_24"),
    "float.wav": by_libsndfile("WAV", "FLOAT"),
    "mu_law.wav": by_libsndfile("WAV", "ULAW"),
    "adpcm.wav": by_libsndfile("WAV", "IMA_ADPCM"),
    "flac": by_libsndfile("FLAC"),
    "sph": by_libsndfile("NIST"),
    "ogg": by_libsndfile("OGG", "VORBIS"),
    "opus": by_libsndfile("OGG", "OPUS"),
    "mp3": by_libsndfile("MP3"),
}
AWKWARD = {
    "no_xing.mp3": without_xing,
    "piped.mp3": by_ffmpeg("mp3", "libmp3lame", pipe=True),
    "joined.mp3": joined(by_ffmpeg("mp3", "libmp3lame")),
    "joined.opus": joined(by_ffmpeg("ogg", "libopus")),
    "joined.ogg": joined(PLAIN["ogg"]),
    "piped.flac": lambda samples: claiming(0, PLAIN["flac"](samples)),
    "piped.wav": by_ffmpeg("wav", "pcm_s16le", pipe=True),
    "size_0.wav": lambda samples: with_size(PLAIN["16.wav"](samples), bytes(4)),
    "size_0_float.wav": lambda samples: with_size(PLAIN["float.wav"](samples), bytes(4)),
    "piped.aiff": by_ffmpeg("aiff", "pcm_s16be", pipe=True),
    "m4a": by_ffmpeg("ipod", "aac", options={"aac_coder": "fast"}),
    "alac.m4a": by_ffmpeg("ipod", "alac"),
    "aac": by_ffmpeg("adts", "aac", options={"aac_coder": "fast"}),
    "webm": by_ffmpeg("webm", "libopus"),
    "piped.webm": by_ffmpeg("webm", "libopus", pipe=True),
    "pcm.mkv": by_ffmpeg("matroska", "pcm_s16le"),
    "mp4": by_ffmpeg("mp4", "aac", options={"aac_coder": "fast"}),
    "film.mp4": by_ffmpeg("mp4", "aac", options={"aac_coder": "fast"}, picture="libx264"),
    "film.webm": by_ffmpeg("webm", "libopus", picture="libvpx"),
}
FORMATS = PLAIN | AWKWARD
SECONDS = 5


@functools.cache
def recorded(name, channels=1):
    return FORMATS[name](voice(SECONDS, RATE, channels))


def load(sample, **options):
    return ws.load_audio(**options)(sample, Shape(), None)


@pytest.fixture
def short_runs(monkeypatch):
    """So that a few seconds of sound are decoded as a long recording is."""
    for module, name in itertools.product(("sndfile", "track"), ("RUN_SECONDS", "WARM_UP_SECONDS")):
        monkeypatch.setattr(f"wds_stages.media.audio.{module}.{name}", 1)


@pytest.mark.parametrize("name", FORMATS)
def test_the_planned_length_is_the_decoded_one_and_the_true_one(name, tmp_path):
    urls = write_samples(tmp_path, [{name: recorded(name)}])
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=20, transform=ws.load_audio())
    whole = load({name: recorded(name)})
    for source in (streamed(urls), ws.IndexedShards(urls)):
        (batch,) = source.compose(stage)
        assert batch["__shape__"].length == len(whole["audio"]) / whole["sample_rate"]
        assert torch.equal(batch["audio"][0], whole["audio"])
        assert SECONDS - 0.001 <= batch["__shape__"].length < SECONDS + 0.2  # codecs add frames of their own
    # It is the sound that went in, after the codec's delay.
    heard, played = load({name: recorded(name)}, sample_rate=RATE)["audio"].numpy(), voice(SECONDS)[:8000, 0]
    assert np.correlate(heard[:11000], played).max() / (played @ played) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", PLAIN)
def test_the_samples_are_those_of_libsndfile(name):
    true, rate = soundfile.read(io.BytesIO(recorded(name, 2)), dtype="float32")
    result = load({name: recorded(name, 2)}, mono=False)
    assert result["sample_rate"] == rate and np.array_equal(result["audio"], true)


@pytest.mark.parametrize("name", ["m4a", "aac", "webm", "piped.flac", "no_xing.mp3"])
def test_decoding_in_runs_gives_what_one_decoder_gives(name, short_runs):
    with av.open(io.BytesIO(recorded(name))) as file:
        true = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    true = true / 32768 if true.dtype == np.int16 else true
    ours = load({name: recorded(name)})["audio"].numpy()
    assert len(ours) == len(true)
    # AAC makes up the noise in some bands, and each decoder of Opus has its own resampler.
    assert np.corrcoef(ours, true)[0, 1] > (0.9999 if "." in name else 0.95)


@pytest.mark.parametrize(
    ("name", "rate"), [*((name, None) for name in FORMATS), ("flac", 22050), ("16.wav", 8000), ("webm", 44100)]
)
def test_the_pieces_of_a_split_join_to_the_full_decode(name, rate, short_runs):
    sample = {name: recorded(name, 1 + (name in PLAIN))}
    (batch,) = ws.bucket_batched(ws.LengthBuckets(), batch_size=1, transform=ws.load_audio())([sample])
    end = batch["__shape__"].length
    edges = [0.0, 0.01, 1.23456, 3.0, 4.2, end - 0.02, end]
    pieces = [load({**sample, "__span__": span}, sample_rate=rate)["audio"] for span in itertools.pairwise(edges)]
    whole = ws.load_audio(sample_rate=rate)(sample, batch["__shape__"], None)["audio"]
    torch.testing.assert_close(torch.cat(pieces), whole, rtol=0, atol=0 if rate is None else 2e-6)


@pytest.mark.parametrize("name", ["trumpet.ogg", "librispeech_5703-47212-0000.ogg", "common_voice_en_651325.mp3"])
def test_windows_of_real_recordings(name):
    sample = {name: shared(f"data/media/{name}").read_bytes()}
    whole, rate = load(sample).values()
    for start in (1000, len(whole) // 2, len(whole) - 2000, len(whole) - 300):
        window = load({**sample, "__span__": (start / rate, (start + 300) / rate)})["audio"]
        assert torch.equal(window, whole[start : start + 300])


@pytest.mark.parametrize("name", ["flac", "m4a"])
def test_a_window_does_not_decode_the_rest(name, short_runs):
    data = FORMATS[name](voice(11))
    at = len(data) // 4
    damaged = {name: data[:at] + b"\xff" * 2000 + data[at + 2000 :]}
    with pytest.raises(ValueError, match="damaged"):
        load(damaged)
    span = {"__span__": (10.2, 10.7)}
    assert torch.equal(load(damaged | span)["audio"], load({name: data} | span)["audio"])


def test_a_span_cuts_decoded_sound_unless_it_counts_tokens():
    sample = {"flac": (torch.arange(100.0)[None], 10)}
    assert load({**sample, "__span__": (2.0, 2.3)})["audio"].tolist() == [20, 21, 22]
    assert len(load({**sample, "__span__": (2, 5)})["audio"]) == 100
    with pytest.raises(ValueError, match=r"is 10\.0 s long"):
        load({**sample, "__span__": (12.0, 14.0)})


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("flac", lambda: claiming(2**36 - 1), "that its header claims"),
        ("flac", lambda: claiming(20 * RATE), "before the 20.0 s that its header claims"),
        ("flac", lambda: recorded("flac")[:20_000], "that its header claims"),
        ("m4a", lambda: recorded("m4a")[:2000], "damaged audio file"),
        ("wav", lambda: recorded("16.wav")[:20_000], "before the 5.0 s that its header claims"),
        ("mp3", lambda: recorded("mp3")[:9000], "before the 5.0 s that its header claims"),
        ("mp3", lambda: recorded("mp3")[:5000] + b"\x55" * 4000 + recorded("mp3")[9000:], "damaged"),
        ("ogg", lambda: recorded("ogg")[:-3000], "cut off"),
        ("mp3", lambda: b"<html>404</html>", "web page"),
        ("wav", lambda: b"", "empty audio file"),
    ],
)
def test_bad_sound_reaches_the_handler(name, make, message, tmp_path):
    urls = write_samples(tmp_path, [{name: make()}, {"wav": recorded("16.wav")}])
    for source in (streamed(urls), ws.IndexedShards(urls)):
        options = {"transform": ws.load_audio(), "handler": (errors := Collect())}
        assert set(real_keys(source.compose(ws.bucket_batched(ws.LengthBuckets(), batch_size=2, **options)))) == {
            "0001"
        }
        assert "sample 0000" in str(errors[0]) and message in str(errors[0])


def test_sound_that_unpacks_past_the_limit_is_refused(monkeypatch):
    silence = with_libsndfile(np.zeros((2_000_000, 1), np.float32), RATE, "FLAC")
    assert len(load({"flac": silence})["audio"]) == 2_000_000
    monkeypatch.setenv("WDS_STAGES_MAX_MEMBER_BYTES", "5000000")
    with pytest.raises(ValueError, match="decodes to 8,000,000 bytes"):
        load({"flac": silence})


def test_a_film_is_measured_by_its_frames_unless_its_sound_is_loaded(tmp_path):
    source = ws.IndexedShards(write_samples(tmp_path, [{"mp4": recorded("film.mp4")}]))
    for transform, length in ((None, 5), (ws.load_audio(), pytest.approx(SECONDS, abs=0.1)), (None, 5)):
        (batch,) = source.compose(ws.bucket_batched(ws.LengthBuckets(), batch_size=1, transform=transform))
        assert batch["__shape__"].length == length
    both = {"mp4": recorded("film.mp4"), "wav": with_libsndfile(voice(1), RATE, "WAV")}
    assert len(load(both)["audio"]) == RATE


@pytest.mark.parametrize("name", ["16.wav", "flac"])
def test_sound_that_is_kept_never_changes(name):
    """Its memory is used again once nothing views it."""
    true = load({name: recorded(name)})["audio"].clone()
    kept = [view(load({name: recorded(name)})["audio"]) for view in (lambda x: x[5:], lambda x: x.numpy()[5:].data)]
    other = {name: FORMATS[name](-voice(SECONDS))}
    places = {load(other)["audio"].data_ptr() for _ in range(5)}
    assert len(places) == 1 and all(np.array_equal(np.asarray(each), true[5:]) for each in kept)

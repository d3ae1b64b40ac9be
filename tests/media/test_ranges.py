"""A span of a long recording reads little more than its own bytes."""

import functools
import io
import sys

import av
import numpy as np
import pytest
import soundfile

import wds_stages as ws
from tests.media.encoders import copied, film, voice, with_ffmpeg, with_libsndfile
from tests.media.test_video import numbered, numbers
from wds_stages import Shape
from wds_stages.core.file_slice import FileSlice
from wds_stages.core.shape import Span
from wds_stages.media.audio.flac import Flac
from wds_stages.media.kind import Wanted
from wds_stages.media.kinds import excerpts

RATE = 16000


class Counted(FileSlice):
    def __init__(self, data):
        super().__init__(-1, 0, len(data))
        self.data, self.reads = data, []

    def fetch(self, start, stop):
        self.reads.append(range(start, stop))
        return self.data[start:stop]

    @property
    def bytes(self):
        return sum(map(len, self.reads))


def load(data, span=None, name="flac", **options):
    return ws.load_audio(**options)({name: data, "__span__": span}, Shape(), None)["audio"].numpy()


@functools.cache
def meeting():
    """Half an hour whose loudness, and so its bitrate, changes by the second and by the minute."""
    rng = np.random.default_rng(0)
    gains = 10 ** (rng.uniform(-0.8, 0, 900) + rng.uniform(-0.8, 0, 30).repeat(30))
    samples = (voice(2)[:, 0] * gains[:, None].astype(np.float32) * 32768).astype(np.int16).reshape(-1, 1)
    return samples, with_libsndfile(samples, RATE, "FLAC", compression_level=0.4)


@functools.cache
def frames_of(data):
    """Each frame's first sample and offset, by FFmpeg."""
    with av.open(io.BytesIO(data)) as file:
        return np.array([(packet.pts, packet.pos) for packet in file.demux() if packet.size])


def own_bytes(data, span):
    return range(*np.interp(np.multiply(span, RATE), *frames_of(data).T).astype(int))


def with_seek_table(data, shift=0):
    """A point each ten seconds, as the `flac` program writes, and one that is not in use."""
    frames = frames_of(data)
    points = [(sample, offset - frames[0, 1] + shift) for sample, offset in frames[::39].tolist()] + [(2**64 - 1, 0)]
    table = b"".join(
        sample.to_bytes(8, "big") + int(offset).to_bytes(8, "big") + b"\x10\0" for sample, offset in points
    )
    return data[:42] + b"\3" + len(table).to_bytes(3, "big") + table + data[42:]


SPANS = [
    Span(start, start + 3) for start in (0.0, 0.9, 1797.0, *np.random.default_rng(1).uniform(0, 1797, 60).tolist())
]


def true_part(span):
    return meeting()[0][int(span.start * RATE + 1e-4) : int(span.stop * RATE + 1e-4), 0] / np.float32(32768)


@pytest.mark.parametrize(("table", "most_reads"), [(False, 12), (True, 10)])
def test_three_seconds_of_a_half_hour_flac_read_under_twice_their_bytes(table, most_reads):
    data, reads = with_seek_table(meeting()[1]) if table else meeting()[1], []
    for span in SPANS:
        field = Counted(data)
        assert np.array_equal(load(field, span), true_part(span))
        assert field.bytes < 2 * len(own_bytes(meeting()[1], span))
        reads.append(len(field.reads))
    assert np.mean(reads) < most_reads and max(reads) < 2 * most_reads


def test_a_seek_table_that_lies_does_no_harm():
    for span in SPANS[3:8]:
        assert np.array_equal(load(with_seek_table(meeting()[1], shift=77), span), true_part(span))


def test_long_silence_does_not_make_the_search_long():
    samples = np.concatenate([voice(5), np.zeros((300 * RATE, 1), np.float32), voice(5)])
    whole = load(data := with_libsndfile(samples, RATE, "FLAC"))
    for start in (3, 6, 150, 303, 306):
        part = load(field := Counted(data), (float(start), start + 3.0))
        assert np.array_equal(part, whole[start * RATE : (start + 3) * RATE]) and len(field.reads) < 40


def test_a_seek_table_tells_the_bytes_of_a_span_from_the_header():
    data = with_seek_table(meeting()[1])
    found, moved = excerpts("flac", field := Counted(data), SPANS, Wanted()), len(data) - len(meeting()[1])
    assert field.bytes < 8000
    covered = []
    for span, (size, where) in zip(SPANS, found):
        own = own_bytes(meeting()[1], span)
        assert size.length == pytest.approx(3) and len(where) < 2 * len(own)
        covered.append(len(range(max(where.start - moved, own.start), min(where.stop - moved, own.stop))) / len(own))
    assert np.mean(covered) > 0.97


@pytest.mark.parametrize(("subtype", "width"), [("PCM_16", 2), ("PCM_24", 3), ("FLOAT", 4)])
@pytest.mark.parametrize("rate", [None, 22050])
def test_a_span_of_a_wav_is_one_read_of_the_expected_bytes(subtype, width, rate):
    data, span = with_libsndfile(voice(20, RATE, 2), RATE, "WAV", subtype), Span(11.3, 14.3)
    part = load(field := Counted(data), span, "wav", sample_rate=rate)
    assert np.array_equal(part, load(data, span, "wav", sample_rate=rate))
    ((_, where),) = excerpts("wav", data, [span], Wanted(), rate)
    assert field.reads == [range(2048), where] and len(where) < 1.05 * 3 * RATE * 2 * width


def test_bad_spans_are_told_apart_from_good_ones():
    spans = [Span(0.0, 2.05), Span(1.0, 2.5), Span(1.0, 1.0), Span(2.0, 2.05)]
    for name, data in (("wav", with_libsndfile(voice(2), RATE, "WAV")), ("mp4", film(map(numbered, range(20))))):
        good, *bad = excerpts(name, data, spans, Wanted())
        assert good.size.length == (2.05 if name == "wav" else 20) and all("a span from" in str(each) for each in bad)


@functools.cache
def long_film(varying=False):
    """A minute of numbers over noise, in groups of 2 s."""
    noise = np.random.default_rng(0).integers(0, 100, (600, 32, 64, 3), np.uint8)
    times = np.cumsum([0, *np.resize([1, 1, 2], 599)]).tolist() if varying else None
    options = {"x264-params": "keyint=20:scenecut=0:bframes=3:b-adapt=0:open-gop=1", "qp": "1", "preset": "superfast"}
    frames = (np.concatenate([numbered(number % 256) ^ noise[number]] * 2) for number in range(600))
    return film(frames, times=times, options=options)


FILMS = {
    "steady": (long_film, range(300, 330), 300),
    "varying rate": (lambda: long_film(True), range(225, 248), 225),
    "hidden start": (lambda: copied(long_film(), hide=7), range(307, 337), 300),
}


@pytest.mark.parametrize("name", FILMS)
def test_a_span_of_an_mp4_reads_the_index_and_the_packets_near_it(name):
    make, frames, first = FILMS[name]
    data, span = make(), Span(30.0, 33.0)
    ((size, where),) = excerpts("mp4", field := Counted(data), [span], Wanted())
    header = field.bytes
    assert size == Shape(64, 64, len(frames)) and header < 0.1 * len(data) and len(where) < 0.09 * len(data)
    result = ws.fit_video()({"mp4": (field := Counted(data)), "__span__": span}, size, None)
    assert numbers(result["video"]) == [number % 256 for number in frames] and result["video_indices"][0] == first
    assert field.bytes < header + len(where) + (1 << 16)
    assert set(where[::100]) <= {at for read in field.reads for at in read}


def test_a_uniform_window_reads_only_around_its_frames():
    field = Counted(long_film())
    video = ws.fit_video(window="uniform")({"mp4": field}, Shape(64, 64, 4), None)["video"]
    assert numbers(video) == [0, 200, 399 % 256, 599 % 256] and field.bytes < 0.2 * len(field)


def test_a_span_of_an_mp4s_sound_reads_its_own_run(monkeypatch):
    monkeypatch.setattr("wds_stages.media.audio.track.RUN_SECONDS", 4)
    data, span = with_ffmpeg(voice(120), RATE, "mp4", "alac"), Span(61.0, 64.0)
    ((_, where),) = excerpts("mp4", field := Counted(data), [span], Wanted(sound=True))
    header = field.bytes
    field = Counted(data)
    assert np.array_equal(load(field, span, "mp4"), load(data, None, "mp4")[61 * RATE : 64 * RATE])
    assert len(where) < 0.08 * len(data) and header < 0.15 * len(data) and field.bytes < header + len(where) + (1 << 17)


FLACS = {
    "16 bits": lambda: with_libsndfile(voice(2), RATE, "FLAC"),
    "8 bits at an odd rate": lambda: with_libsndfile(voice(2, 11111), 11111, "FLAC", "PCM_S8"),
    "24 bits in stereo": lambda: with_libsndfile(voice(1, 48000, 2), 48000, "FLAC", "PCM_24", compression_level=1),
    "6 channels": lambda: with_libsndfile(voice(1, RATE, 6), RATE, "FLAC", compression_level=0),
    "by FFmpeg": lambda: with_ffmpeg(voice(2, RATE, 2), RATE, "flac", "flac", options={"frame_size": "100"}),
}


@pytest.mark.parametrize("name", FLACS)
def test_the_quick_decoder_gives_the_samples_of_libsndfile(name):
    true, _ = soundfile.read(io.BytesIO(data := FLACS[name]()), dtype="float32", always_2d=True)
    for start, stop in ((0, len(true)), (0, 1), (len(true) - 1, len(true)), (12288, 12289), (12287, 15000)):
        assert np.array_equal(Flac.parse(data)._quickly(start, stop), true[start:stop])


def outcome(data, span):
    try:
        return load(data, span).tobytes()
    except ValueError:
        return None


@pytest.mark.parametrize("name", ["16 bits", "24 bits in stereo"])
def test_it_refuses_the_damage_that_libsndfile_refuses(name, monkeypatch):
    data, rng = FLACS[name](), np.random.default_rng(0)
    starts, files = frames_of(data)[:, 1].tolist(), []
    for at in [*range(4, 42, 2), *range(starts[3], starts[3] + 7), *rng.integers(starts[0], len(data), 12).tolist()]:
        files.append(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
    for at in rng.integers(starts[0], len(data), 4).tolist():
        files += [data[:at], data[:at] + bytes(300) + data[at + 300 :], data[:at] + data[at + 5000 :]]
    files += [data[: starts[3]] + data[starts[4] :], data[: starts[4]] + data[starts[3] :], data + data, data[:-1]]
    cases = [(file, span) for file in files for span in (None, (0.8, 0.95))]
    quick = [outcome(*case) for case in cases]
    monkeypatch.setattr(Flac, "parse", lambda data: None)
    assert [at for at, case in enumerate(cases) if outcome(*case) != quick[at]] == []
    assert 25 < quick.count(None) < len(cases) - 25


def test_flac_needs_no_miniaudio(monkeypatch):
    expected = load(data := FLACS["16 bits"](), (0.5, 1.5))
    monkeypatch.setitem(sys.modules, "miniaudio", None)
    assert np.array_equal(load(data, (0.5, 1.5)), expected)

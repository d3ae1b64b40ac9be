"""Writes sound and video as the programs that users run do."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile


class Pipe(io.RawIOBase):
    """An output that cannot be gone back in."""

    def __init__(self):
        self.parts = []

    def writable(self):
        return True

    def write(self, data):
        self.parts.append(bytes(data))
        return len(data)

    def getvalue(self):
        return b"".join(self.parts)


def voice(seconds, rate=16000, channels=1):
    """Samples × channels: bursts of noise over a gliding tone, so that no two moments are alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    noise = np.random.default_rng(0).normal(0, 0.08, (len(time), channels)) * (np.sin(time * 5) < 0)
    return (0.3 * np.sin(2 * np.pi * (200 * time + 20 * np.sin(time))) + noise).astype(np.float32)


def with_libsndfile(samples, rate, form, subtype=None, **options):
    with soundfile.SoundFile(out := io.BytesIO(), "w", rate, samples.shape[1], subtype, format=form, **options) as file:
        for at in range(0, len(samples), 50_000):  # its Vorbis encoder overflows the stack on long writes
            file.write(samples[at : at + 50_000])
    return out.getvalue()


def with_ffmpeg(samples, rate, container, codec, *, pipe=False, picture=None, muxer=None, options=None):
    """`picture` names a codec for a video stream of 5 frames."""
    out, layout = Pipe() if pipe else io.BytesIO(), "mono" if samples.shape[1] == 1 else "stereo"
    with av.open(out, "w", format=container, options=muxer) as file:
        video = file.add_stream(picture, rate=5, width=32, height=32) if picture else None
        stream = file.add_stream(codec, rate=rate, layout=layout, options=options)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])
        if video:
            for _ in range(5):
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            file.mux(video.encode())
    return out.getvalue()


def film(frames, container="mp4", codec="libx264", *, rate=10, times=None, options=None, prepare=None):
    """From RGB arrays or PyAV's frames. `times` are in frames, and `prepare` may change the stream."""
    frames = [av.VideoFrame.from_ndarray(frame) if isinstance(frame, np.ndarray) else frame for frame in frames]
    with av.open(out := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, width=frames[0].width, height=frames[0].height, options=options)
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for frame, time in zip(frames, times or range(len(frames))):
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return out.getvalue()


def copied(data, container="mp4", *, packets=slice(None), hide=0, muxer=None):
    """As `ffmpeg -c copy` cuts: some of the packets, with the first `hide` frames of the source before time 0."""
    with av.open(io.BytesIO(data)) as source, av.open(out := io.BytesIO(), "w", container, options=muxer) as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        shift = int(hide / source.streams.video[0].average_rate / source.streams.video[0].time_base)
        for packet in [packet for packet in source.demux(video=0) if packet.size][packets]:
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            file.mux(packet)
    return out.getvalue()

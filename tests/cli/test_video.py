"""Video in `detect` and `defog`."""

import json
import struct
import weakref
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data
from tiny import assert_same_boxes, make_sea_image

from kcpnet import Detector, KCPNetError
from kcpnet.cli import main
from kcpnet.data import defog
from kcpnet.imagery.defogging import Defogger
from kcpnet.imagery.io.video import open_video
from kcpnet.results.detect_video import predict_frames

PHOTO = cv2.resize(data.astronaut(), (160, 120), interpolation=cv2.INTER_AREA)


def write_video(
    path,
    frames,
    codec="libx264",
    *,
    timestamps=None,
    audio_spec=None,
    aspect=None,
    options=None,
    pixel_format="yuv420p",
):
    """Encode at 25 fps, or at `timestamps` in centiseconds. `audio_spec` is (codec, duration in seconds)."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "8"} if codec == "libx264" else {})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixel_format
        encoder.time_base = time_base = Fraction(1, 100 if timestamps else 25)
        encoder.sample_aspect_ratio = aspect or Fraction(1)
        if audio_spec:
            audio = container.add_stream(audio_spec[0], 8000, layout="mono")
            tone = (9000 * np.sin(np.arange(8000 * audio_spec[1]) / 3)).astype(np.int16)
            samples = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode()])
        for timestamp, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24" if pixels.ndim == 3 else "gray")
            frame.pts, frame.time_base = timestamp, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_frames(path):
    with open_video(path) as video:
        return list(video)


def make_panning_frames(count):
    return [np.roll(PHOTO, 3 * step, axis=1) for step in range(count)]


def add_fog(image):
    return (image * 0.45 + 215 * 0.55).round().astype(np.uint8)


def run_defog(source, output_directory):
    return main(["defog", str(source), "--out", str(output_directory)])


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.MOV", "libx264"), ("a:b.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")],
)
def test_common_containers_preserve_frames_timestamps_and_colors(tmp_path, name, codec):
    source = write_video(tmp_path / name, make_panning_frames(6), codec)
    assert run_defog(source, tmp_path / "out") == 0
    before, after = read_frames(source), read_frames(tmp_path / f"out/{source.stem}.defogged.mp4")
    assert [frame.time for frame in after] == pytest.approx(np.arange(6) / 25, abs=1e-3)
    for source_frame, written in zip(before, after, strict=True):  # The image has no haze, so it is unchanged.
        assert cv2.PSNR(source_frame.pixels, written.pixels) > 29


@pytest.mark.parametrize("color", [(200, 30, 0), (0, 180, 40), (0, 40, 220)])
def test_opencv_decodes_the_same_colors(tmp_path, color):
    run_defog(write_video(tmp_path / "a.mp4", [np.full((32, 32, 3), color, np.uint8)] * 2), tmp_path)
    _, observed = cv2.VideoCapture(str(tmp_path / "a.defogged.mp4")).read()
    np.testing.assert_allclose(observed[16, 16, ::-1], color, atol=6)


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((0, 1, -1, 0), np.rot90(PHOTO)),  # Portrait orientation.
        ((-1, 0, 0, -1), np.rot90(PHOTO, 2)),
        ((0, -1, 1, 0), np.rot90(PHOTO, 3)),
        ((-1, 0, 0, 1), PHOTO[:, ::-1]),
        ((0, 1, 1, 0), PHOTO.swapaxes(0, 1)),
    ],
)
def test_display_matrix_is_applied(tmp_path, matrix, stored):
    def pack_matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    path = write_video(tmp_path / "a.mov", [stored] * 2)
    before, track, after = path.read_bytes().partition(b"tkhd")
    path.write_bytes(before + track + after.replace(pack_matrix(1, 0, 0, 1), pack_matrix(*matrix), 1))
    assert run_defog(path, tmp_path) == 0
    assert cv2.PSNR(read_frames(tmp_path / "a.defogged.mp4")[0].pixels, PHOTO) > 27


def test_variable_frame_rate_aspect_ratio_odd_size_and_10_bit_color(tmp_path):
    timestamps, frames = [0, 4, 5, 30, 31], [PHOTO[:119, :81]] * 5
    path = write_video(
        tmp_path / "a.mp4", frames, timestamps=timestamps, aspect=Fraction(2), pixel_format="yuv444p10le"
    )
    assert run_defog(path, tmp_path) == 0
    written = read_frames(tmp_path / "a.defogged.mp4")
    assert [round(100 * frame.time) for frame in written] == timestamps
    assert cv2.PSNR(written[0].pixels[:119], cv2.resize(frames[0], (162, 119))) > 27


def test_concatenated_transport_streams_of_two_sizes_are_read(tmp_path):
    parts = [write_video(tmp_path / f"{side}.ts", [PHOTO[:side]] * 16).read_bytes() for side in (120, 60)]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    frames = read_frames(tmp_path / "a.ts")
    assert [frame.time for frame in frames] == pytest.approx(np.arange(32) / 25, abs=1e-3)
    assert {frame.pixels.shape for frame in frames} == {PHOTO.shape}


@pytest.mark.parametrize(
    ("name", "codec", "seconds"), [("a.mp4", "aac", 2), ("a.ts", "aac", 2), ("a.mkv", "pcm_u8", 0)]
)
def test_audio_is_preserved_past_last_frame(tmp_path, capsys, caplog, name, codec, seconds):
    assert run_defog(write_video(tmp_path / name, make_panning_frames(10), audio_spec=(codec, 2)), tmp_path) == 0
    with av.open(tmp_path / "a.defogged.mp4") as written:
        samples = sum(frame.samples for stream in written.streams.audio for frame in written.decode(stream))
    assert samples / 8000 == pytest.approx(seconds, abs=0.3)
    assert ("audio is omitted" in caplog.text + capsys.readouterr().err) == (not seconds)


def test_edit_list_is_not_reported_as_truncation(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_panning_frames(50))
    content = bytearray(path.read_bytes())
    # The edit list's one entry: a length, and then a start in the track's 12,800ths of a second.
    length, start = struct.unpack_from(">2i", content, edit := content.index(b"elst") + 12)
    struct.pack_into(">2i", content, edit, length // 2, start + 12800 // 5)
    for box, offset in ((b"mvhd", 20), (b"tkhd", 24)):
        struct.pack_into(">i", content, content.index(box) + offset, length // 2)
    path.write_bytes(content)
    frames = read_frames(path)
    assert len(frames) == 25 and cv2.PSNR(frames[0].pixels, make_panning_frames(6)[5]) > 29


def truncate(content):
    return content[: len(content) * 2 // 3]


def corrupt_middle(content):
    middle = len(content) // 2
    return content[:middle] + np.random.default_rng(0).bytes(3000) + content[middle + 3000 :]


@pytest.mark.parametrize("damage", [truncate, corrupt_middle, lambda _: b"", lambda _: b"not a video"])
@pytest.mark.parametrize("name", ["a.mp4", "streamed.mp4", "a.mkv", "a.avi"])
def test_damaged_video_is_reported_and_leaves_no_output(tmp_path, capsys, name, damage):
    path = write_video(
        tmp_path / name, make_panning_frames(50), options={"movflags": "faststart"} if "stream" in name else None
    )
    path.write_bytes(damage(path.read_bytes()))
    write_video(tmp_path / "z.mp4", make_panning_frames(2))
    assert run_defog(tmp_path, tmp_path / "out") == 1
    message = capsys.readouterr().err
    assert name in message and ("damaged" in message or "cut short" in message)
    assert {output.name for output in (tmp_path / "out").iterdir()} == {".kcpnet", "z.defogged.mp4"}


def cut_frame(path, index, fraction):
    """Truncate a video after `fraction` of the packet with the given index in decoding order."""
    with av.open(path) as container:
        offset, size = [(packet.pos, packet.size) for packet in container.demux() if packet.size][index]
    path.write_bytes(path.read_bytes()[: offset + int(size * fraction)])


def make_noisy_frames(count):
    rng = np.random.default_rng(0)
    return [frame // 2 + rng.integers(0, 40, frame.shape, np.uint8) for frame in make_panning_frames(count)]


@pytest.mark.parametrize(
    ("name", "codec", "fraction"),
    [
        ("a.ts", "libx264", 0.2),
        ("a.mp4", "libx264", 0.5),
        ("a.mp4", "libx264", 0),
        ("a.avi", "mpeg4", 0.5),
        ("a.flv", "libx264", 0.5),
    ],
)
def test_incomplete_last_frame_is_skipped_with_a_warning(tmp_path, capsys, caplog, name, codec, fraction):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, make_noisy_frames(20), codec, options=options)
    complete_frames = {frame.time: frame.pixels for frame in read_frames(path)}
    cut_frame(path, -1, fraction)
    assert run_defog(path, tmp_path) == 0
    assert "last frame is incomplete" in caplog.text + capsys.readouterr().err
    assert len(read_frames(tmp_path / "a.defogged.mp4")) == 19
    for frame in read_frames(path):
        np.testing.assert_array_equal(frame.pixels, complete_frames[frame.time])


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_cut_before_the_last_declared_frame_is_an_error(tmp_path, name, codec):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, make_noisy_frames(20), codec, options=options)
    cut_frame(path, -2, 0.5)
    with pytest.raises(KCPNetError, match="damaged"):
        read_frames(path)


@pytest.mark.parametrize("index", [10, -3])
def test_damage_within_a_transport_stream_is_an_error(tmp_path, index):
    path = write_video(tmp_path / "a.ts", make_noisy_frames(20))
    with av.open(path) as container:
        next_offset = [packet.pos for packet in container.demux() if packet.size][index + 1]
    remainder = path.read_bytes()[next_offset:]
    cut_frame(path, index, 0.2)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 188 * 188] + remainder)
    with pytest.raises(KCPNetError, match="damaged"):
        read_frames(path)


def write_yuv_video(path, tags, yuv_levels):
    """Encode constant frames. `tags` are FFmpeg's codes, and `yuv_levels` are on an 8-bit scale."""
    pixel_format, dtype, gain = ("yuv420p10le", np.uint16, 4) if tags[3] in (16, 18) else ("yuv420p", np.uint8, 1)
    planes = np.repeat(np.multiply(yuv_levels, gain), [64 * 64, 32 * 32, 32 * 32]).round().astype(dtype)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "1"}, width=64, height=64, pix_fmt=pixel_format)
        codec = stream.codec_context
        codec.colorspace, codec.color_range, codec.color_primaries, codec.color_trc = tags
        for _ in range(2):
            frame = av.VideoFrame.from_ndarray(planes.reshape(-1, 64), pixel_format)
            frame.color_range = tags[1]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_color_tags_and_planes(path):
    with av.open(path) as container:
        frame = next(container.decode(video=0))
    tags = (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)
    return (*tags, frame.format.name), frame.to_ndarray() / 2 ** (frame.format.components[0].bits - 8)


@pytest.mark.parametrize(
    "tags",
    [
        (1, 1, 1, 1),
        (6, 1, 6, 6),
        (5, 2, 1, 13),
        (1, 1, 12, 1),
        (9, 1, 9, 14),
        (9, 1, 9, 18),
        (9, 1, 9, 16),
        (2, 0, 2, 2),
    ],
    ids=["bt709", "bt601", "full_range", "display_p3", "bt2020", "hlg", "pq", "untagged"],
)
def test_color_tags_and_samples_are_preserved(tmp_path, tags):
    path = write_yuv_video(tmp_path / "a.mp4", tags, (100, 150, 110))
    assert main(["detect", str(path), "--weights", "infrared", "--out", str(tmp_path)]) == 0
    assert run_defog(path, tmp_path) == 0
    expected_tags, expected_planes = read_color_tags_and_planes(path)
    output_tags, planes = read_color_tags_and_planes(tmp_path / "a.detections.mp4")
    assert output_tags == read_color_tags_and_planes(tmp_path / "a.defogged.mp4")[0] == expected_tags
    np.testing.assert_allclose(planes, expected_planes, atol=2)


@pytest.mark.parametrize("color_trc", [18, 16], ids=["hlg", "pq"])
def test_hdr_mid_gray_is_decoded_at_its_standard_level(tmp_path, color_trc):
    # ITU-R BT.2408 puts an 18% gray card at 26 cd/m², which is a signal of 38% in both systems, and white at 203 cd/m².
    path = write_yuv_video(tmp_path / "a.mp4", (9, 1, 9, color_trc), (16 + 219 * 0.38, 128, 128))
    np.testing.assert_allclose(read_frames(path)[0].pixels, 255 * (26 / 203) ** (1 / 2.4), atol=2)


def test_playlist_with_video_suffix_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "private.mp4", make_panning_frames(2))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(KCPNetError, match=r"cannot read .*a\.mp4 as a video"):
        read_frames(tmp_path / "a.mp4")


def test_only_unmodified_video_output_is_overwritten(tmp_path):
    source = write_video(tmp_path / "a.mp4", make_panning_frames(2)).read_bytes()
    Image.fromarray(PHOTO).save(tmp_path / "a.jpg")
    for _ in range(2):
        assert run_defog(tmp_path, tmp_path) == 0
    names = {"a.mp4", "a.jpg", "a.defogged.mp4", "a.defogged.png"}
    assert {output.name for output in tmp_path.glob("[!.]*")} == names
    (tmp_path / "a.defogged.mp4").write_text("mine")
    assert run_defog(tmp_path, tmp_path) == 0
    assert {output.name for output in tmp_path.glob("[!.]*")} == names | {"a-2.defogged.mp4"}
    assert (tmp_path / "a.defogged.mp4").read_text() == "mine" and (tmp_path / "a.mp4").read_bytes() == source


def measure_flicker(frames):
    """Return the maximum change in the mean level of a static region between consecutive frames."""
    return np.abs(np.diff([frame[50:].mean() for frame in frames])).max()


@pytest.mark.parametrize("level", [255, 8])
def test_dehazing_does_not_flicker_with_transient_extremes(tmp_path, level):
    frames = [add_fog(PHOTO) for _ in range(40)]
    for frame in frames[3::4]:
        frame[4:24, 70:90] = level
    assert measure_flicker(list(map(defog, frames))) > 5
    assert run_defog(write_video(tmp_path / "a.mp4", frames), tmp_path) == 0
    output_frames = [frame.pixels for frame in read_frames(tmp_path / "a.defogged.mp4")]
    assert measure_flicker(output_frames) < 2
    assert cv2.PSNR(output_frames[-2], PHOTO) > cv2.PSNR(frames[-2], PHOTO) + 3


def test_dehazing_resets_at_shot_change_and_tracks_gradual_change():
    defogger = Defogger(25)
    for frame in (add_fog(PHOTO), PHOTO, add_fog(PHOTO[::-1])):
        np.testing.assert_array_equal(defogger(frame), defog(frame))
    for fog_fraction in [*np.linspace(1, 0, 50), *[0] * 150]:
        last = defogger(cv2.addWeighted(add_fog(PHOTO), fog_fraction, PHOTO, 1 - fog_fraction, 0))
    np.testing.assert_array_equal(last, PHOTO)


def test_video_detections_match_single_image_detections(tmp_path, monkeypatch):
    monkeypatch.setattr("kcpnet.results.detect_video._MAX_BATCH_FRAMES", 3)
    ship_centers = [[(40 + 15 * step, 60)] * (step != 2) for step in range(7)]
    path = write_video(tmp_path / "a.mp4", [make_sea_image(128, 192, ships) for ships in ship_centers])
    assert main(["detect", str(path), "--weights", "infrared", "--out", str(tmp_path)]) == 0
    lines = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [(line["frame"], line["time"]) for line in lines] == [(step, step / 25) for step in range(7)]
    detector, annotated_frames = Detector("infrared"), read_frames(tmp_path / "a.detections.mp4")
    for line, ships, frame, annotated_frame in zip(
        lines, ship_centers, read_frames(path), annotated_frames, strict=True
    ):
        boxes = np.reshape([ship["box"] for ship in line["detections"]], (-1, 4))
        assert_same_boxes((boxes[:, :2] + boxes[:, 2:]) / 2, np.reshape(ships, (-1, 2)), 3)
        assert_same_boxes(boxes, detector(frame.pixels).pred_boxes.tensor, 0.02)
        assert (np.ptp(annotated_frame.pixels, axis=2).max() > 60) == bool(ships)  # Only the drawn boxes are colored.


def test_video_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("kcpnet.results.detect_video._MAX_BATCH_FRAMES", 4)
    observed, max_live_frames = [], 0
    with open_video(write_video(tmp_path / "a.mp4", [PHOTO[:64, :64]] * 40)) as video:
        for frame, _ in predict_frames(Detector("infrared"), video):
            observed.append(weakref.ref(frame.pixels))
            max_live_frames = max(max_live_frames, sum(pixels() is not None for pixels in observed))
    assert len(observed) == 40 and max_live_frames <= 12

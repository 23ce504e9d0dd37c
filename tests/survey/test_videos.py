"""The names of video outputs, and their rows in RUN.scenes.csv."""

from pathlib import Path

import av
import pytest
from survey_scenes import make_pixels, read_table, stub_network, write_scene

from kcpnet.cli import main
from kcpnet.survey import build_report


@pytest.fixture(autouse=True)
def videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stub_network(monkeypatch)
    for directory, frame_count in (("x", 2), ("y", 3)):
        Path(directory).mkdir()
        with av.open(f"{directory}/clip.mp4", "w") as container:
            stream = container.add_stream("libx264", 25, width=100, height=100)
            for _ in range(frame_count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(make_pixels(), "gray")))
            container.mux(stream.encode())


def run_detect(*inputs):
    return main(["detect", *inputs, "--out", "out", "--weights", "infrared", "--device", "cpu"])


def count_frames():
    return {path.stem: len(path.read_text().splitlines()) for path in Path("out").glob("*.jsonl")}


def test_video_never_replaces_outputs_of_another():
    for inputs in (["x/clip.mp4"], ["y/clip.mp4"], ["y/clip.mp4", "x/clip.mp4"], ["x/clip.mp4"]):
        assert run_detect(*inputs) == 0
    assert count_frames() == {"clip": 2, "clip-2": 3}
    assert [row["image"] for row in read_table(Path("out/clip-2.scenes.csv"))] == ["y/clip.mp4"]
    assert not list(Path("out").glob("*.html"))
    assert main(["report", "out"]) == 0

    Path("out/.kcpnet/clip.video").unlink()  # As for the outputs of an earlier release.
    run_detect("y/clip.mp4")
    assert count_frames() == {"clip": 2, "clip-2": 3}


def test_each_video_has_a_row():
    write_scene(Path("x/clip.tif"))
    Path("x/damaged.mp4").write_bytes(Path("x/clip.mp4").read_bytes()[:100])
    assert run_detect("x") == 1
    rows = read_table(Path("out/x.scenes.csv"))
    assert [(row["image"], row["status"], row["ship_count"], row["detection_count"]) for row in rows] == [
        ("x/clip.tif", "ok", "1", "1"),
        ("x/clip.mp4", "ok", "", "2"),
        ("x/damaged.mp4", "failed", "", ""),
    ]
    assert read_table(build_report("out").paths[".scenes.csv"]) == rows
    assert not Path("out/.kcpnet/damaged.video").exists()

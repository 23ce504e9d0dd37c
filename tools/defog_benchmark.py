"""Compare `defog` with a full-resolution dark channel prior baseline, and time the video commands."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from skimage.metrics import structural_similarity

from kcpnet.data import defog, read_image
from kcpnet.data.transforms.augmentation import add_fog
from kcpnet.imagery.discovery import list_images

_SHOT_COUNT = 10
_FRAMES_PER_SHOT = 60


def defog_baseline(image: np.ndarray) -> np.ndarray:
    """Dehaze a uint8 (H, W, 3) RGB image with the dark channel prior and a guided filter, both at full resolution."""
    kernel, box_filter = np.ones((15, 15), np.uint8), partial(cv2.blur, ksize=(61, 61))
    dark_channel = cv2.erode(np.minimum.reduce(cv2.split(image)), kernel)
    airlight = cv2.mean(image, (dark_channel >= np.quantile(dark_channel, 0.999)).view(np.uint8))[:3]
    channels = [(plane.astype(np.float32), level) for plane, level in zip(cv2.split(image), airlight, strict=True)]
    coarse = 1 - 0.85 * cv2.erode(np.minimum.reduce([plane / level for plane, level in channels]), kernel)
    guide = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) / 255
    mean_guide, mean_coarse = box_filter(guide), box_filter(coarse)
    slope = (box_filter(guide * coarse) - mean_guide * mean_coarse) / (box_filter(guide * guide) - mean_guide**2 + 1e-3)
    transmission = (box_filter(slope) * guide + box_filter(mean_coarse - slope * mean_guide)).clip(0.3, 1)
    radiance = [((plane - level) / transmission + level).clip(0, 255).astype(np.uint8) for plane, level in channels]
    return cv2.merge(radiance)


def write_hazy_video(images: list[np.ndarray], path: Path) -> None:
    """Write a 720p, 30 fps video that pans across each image with synthetic haze."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=1280, height=720)
        for seed, image in enumerate(images):
            hazy = add_fog(cv2.resize(image, (1400, 720)), np.random.default_rng(seed))
            for left in range(0, 2 * _FRAMES_PER_SHOT, 2):
                frame = av.VideoFrame.from_ndarray(hazy[:, left : left + 1280].copy(), "rgb24")
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def time_video_commands(images: list[np.ndarray]) -> None:
    """Print the throughput of `kcpnet defog` and `kcpnet detect` on a video that is made from `images`."""
    with tempfile.TemporaryDirectory() as directory:
        video_path = Path(directory) / "harbor.mp4"
        write_hazy_video(images, video_path)
        for command in ("defog", "detect"):
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "kcpnet", command, video_path, "--out", directory], check=True)
            frame_rate = len(images) * _FRAMES_PER_SHOT / (time.perf_counter() - start_time)
            print(f"kcpnet {command}, including start-up: {frame_rate:.1f} frames per second")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, required=True, help="a directory with hazy/ and GT/, as in I-HAZE")
    parser.add_argument("--clear", type=Path, required=True, help="a directory of haze-free photographs")
    args = parser.parse_args()
    hazy_images, gt_images, clear_images = (
        list(map(read_image, list_images(directory)))
        for directory in (args.pairs / "hazy", args.pairs / "GT", args.clear)
    )
    methods: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "identity": np.copy,
        "baseline": defog_baseline,
        "kcpnet": defog,
    }
    for name, method in methods.items():
        pairs = list(zip(map(method, hazy_images), gt_images, strict=True))
        psnr = statistics.mean(cv2.PSNR(*pair) for pair in pairs)
        ssim = statistics.mean(structural_similarity(*pair, channel_axis=2) for pair in pairs)
        changes = [cv2.absdiff(method(image), image).mean() for image in clear_images]
        print(
            f"{name}: PSNR {psnr:.1f}, SSIM {ssim:.3f}; clear images change by {np.mean(changes):.1f} levels, "
            f"and {np.mean(np.equal(changes, 0)):.0%} are unchanged"
        )
        for size in (32, 64, 128, 256, 1024, 4096):
            seconds = timeit.repeat(partial(method, cv2.resize(hazy_images[0], (size, size))), number=1, repeat=15)
            print(f"  {size} px: {1000 * statistics.median(seconds):.2f} ms")
    time_video_commands(clear_images[:_SHOT_COUNT])


if __name__ == "__main__":
    main()

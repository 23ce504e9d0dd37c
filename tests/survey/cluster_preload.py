"""A Dask worker preload script that logs model loads and searches, and stops in the middle of chosen scenes."""

import os
import signal
import time
from pathlib import Path

from kcpnet.inference.loaded_model import LoadedModel
from kcpnet.inference.scene_job import SceneJob

CONTROL_DIRECTORY = Path(os.environ["KCPNET_TEST_CONTROL_DIRECTORY"])


def log_event(kind, name):
    with (CONTROL_DIRECTORY / "events").open("a") as file:
        file.write(f"{kind} {os.getpid()} {name}\n")


def dask_setup(worker):
    original_load, original_finish = LoadedModel.load, SceneJob.finish

    def load(weights, options):
        log_event("load", os.environ["OMP_NUM_THREADS"])
        return original_load(weights, options)

    def finish(job):
        name = Path(job.inference.name).stem
        log_event("search", name)
        while (CONTROL_DIRECTORY / f"{name}.block").exists():
            time.sleep(0.02)
        if name == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        return original_finish(job)

    LoadedModel.load, SceneJob.finish = load, finish

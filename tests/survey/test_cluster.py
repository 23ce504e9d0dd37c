"""Surveys on a real Dask scheduler with two worker processes on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from loopback import serve_directory
from rasters import write_raster
from survey_scenes import get_grid, make_pixels, read_table, write_scene, write_zones

from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.cli import main
from kcpnet.errors import ClusterError, ConfigError
from kcpnet.survey import cluster, cluster_worker, run_survey, worker_resources
from kcpnet.survey.search import SearchOptions
from kcpnet.survey.store import read_state

OPTIONS = {"weights": "infrared", "device": "cpu", "score_threshold": 0.01}
SCENE_NAMES = list("abcdefghij")
WORKER_COUNT = 2
TIMEOUT_SECONDS = 180


@pytest.fixture(scope="module")
def control_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("control")


@pytest.fixture(scope="module")
def shared_client(control_directory):
    # Each restart of a worker takes a second, so a task may kill two workers instead of four.
    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set({"distributed.scheduler.allowed-failures": 1, "distributed.nanny.pre-spawn-environ": {}}),
    ):
        patch.setenv("KCPNET_TEST_CONTROL_DIRECTORY", str(control_directory))
        patch.chdir(control_directory)
        with (
            LocalCluster(
                n_workers=WORKER_COUNT,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                preload=[str(Path(__file__).with_name("cluster_preload.py"))],
            ) as local_cluster,
            Client(local_cluster, set_as_default=False) as client,
        ):
            yield client


@pytest.fixture
def client(shared_client, control_directory, tmp_path, monkeypatch):
    """The client, in another working directory than its workers'."""
    shared_client.wait_for_workers(WORKER_COUNT, TIMEOUT_SECONDS)
    (control_directory / "events").write_text("")
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(SCENE_NAMES):
        write_scene(Path(f"in/{name}.tif"), [(20 + 5 * index, 30)])
    yield shared_client
    for path in control_directory.glob("*.block"):
        path.unlink()


@pytest.fixture
def read_events(control_directory):
    def read(expected_kind):
        """Return the process ID and the value of each event of `expected_kind`."""
        events = map(str.split, (control_directory / "events").read_text().splitlines())
        return [(int(pid), value) for kind, pid, value in events if kind == expected_kind]

    return read


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def list_committed_names():
    return [name for name in SCENE_NAMES if (state := read_state(Path("out", name))) and state.is_committed]


def test_outputs_equal_a_local_run(client, read_events, caplog):
    shutil.copy(SHIPPED_MODELS["infrared"], "my model.safetensors")
    write_zones(Path("zones.geojson"), {"west": (0, 0, 50, 100), "east": (50, 0, 100, 90)})
    write_raster(Path("water.tif"), np.tri(100, k=40, dtype=np.uint8), **get_grid())
    write_raster(Path("in/blank.tif"), 0 * make_pixels(), **get_grid())
    Path("in/damaged.tif").write_bytes(Path("in/a.tif").read_bytes()[:500])
    write_scene(Path("served/remote.tif"))
    options = OPTIONS | {"weights": "./my model.safetensors", "aoi": "zones.geojson", "water_mask": "water.tif"}
    with serve_directory(Path("served").absolute()) as url:
        inputs = ["in", "missing/x.tif", f"{url}/remote.tif"]
        run = run_survey(inputs, "out", scheduler=client, **options)
        assert "blank.tif" in caplog.text
        run_survey(inputs, "expected", **options)
        assert read_files("out") == read_files("expected")
        assert Counter(scene.status for scene in run.scenes) == {"ok": 11, "nodata": 1, "failed": 2}
        assert any(scene.detections for scene in run.scenes)

        loads, searches = read_events("load"), read_events("search")
        assert sorted(loads) == sorted({(pid, "1") for pid, _ in searches}) and len(loads) == WORKER_COUNT
        run_survey(inputs, "expected", scheduler=client, **options)  # The results of either kind of run are valid.
        run_survey(inputs, "out", scheduler=client, **options)
    # The server sends no ETag, so its scene counts as changed.
    assert {name for _, name in read_events("search")[len(searches) :]} == {"damaged", "remote"}
    wait_until(lambda: not client.cluster.scheduler.tasks)


def test_killed_worker_and_killed_client_lose_and_repeat_nothing(client, control_directory, read_events):
    def list_process_ids():
        return [pid for pid, name in read_events("search") if name == "j"]

    (control_directory / "j.block").touch()
    arguments = ["detect", "in", "--out", "out", "--scheduler", client.scheduler.address]
    arguments += ["--weights", "infrared", "--device", "cpu", "--score-threshold", "0.01"]
    with subprocess.Popen([sys.executable, "-m", "kcpnet", *arguments]) as process:
        try:
            os.kill(wait_until(list_process_ids)[0], signal.SIGKILL)
            wait_until(lambda: len(list_process_ids()) == 2 and list_committed_names())
        finally:
            process.kill()
    (control_directory / "j.block").unlink()
    wait_until(lambda: not client.cluster.scheduler.tasks)
    committed_names, search_count = list_committed_names(), len(read_events("search"))
    assert "j" not in committed_names

    assert main(arguments) == 0
    resumed_names = [name for _, name in read_events("search")[search_count:]]
    assert sorted(committed_names + resumed_names) == SCENE_NAMES
    run_survey("in", "expected", **OPTIONS)
    assert read_files("out") == read_files("expected")


def test_input_that_is_not_shared_is_reported(client, monkeypatch, caplog):
    copy = write_scene(Path("worker/in/a.tif").absolute())
    monkeypatch.setattr(
        cluster, "SceneRequest", lambda task, _, exists: cluster_worker.SceneRequest(task, copy.parents[1], exists)
    )
    run = run_survey(["in/a.tif", "in/b.tif"], "out", scheduler=client, **OPTIONS)
    assert "in/a.tif has another size or time on the Dask worker" in caplog.text
    assert "in/b.tif does not exist on the Dask worker" in run.scenes[1].fields["error"]


def test_tasks_are_bounded_and_a_closed_client_stops_the_run(client, control_directory, read_events):
    for name in SCENE_NAMES:
        (control_directory / f"{name}.block").touch()
    with ThreadPoolExecutor(1) as pool, Client(client.scheduler.address, set_as_default=False) as other_client:
        future = pool.submit(run_survey, "in", "out", scheduler=other_client, **OPTIONS)
        wait_until(lambda: len(read_events("search")) == WORKER_COUNT)
        assert sum(key.startswith("search_scene") for key in list(client.cluster.scheduler.tasks)) <= 3 * WORKER_COUNT
    with pytest.raises(ClusterError, match="lost the connection"):
        future.result()
    assert {row["status"] for row in read_table(Path("out/in.scenes.csv"))} == {"pending"}


def test_invalid_option_and_other_version_stop_the_run(client, monkeypatch):
    with pytest.raises(ConfigError, match=r"on the Dask worker tcp://127.0.0.1:\d+: .*7"):
        run_survey("in", "out", scheduler=client, score_threshold=7)
    monkeypatch.setattr(cluster, "get_package_version", lambda: "9.9")
    with pytest.raises(ClusterError, match=r"worker tcp://127.0.0.1:\d+ has KCPNet .*client's version, 9.9"):
        run_survey("in", "out", scheduler=client, **OPTIONS)
    assert not read_files("out")


def test_scene_that_kills_every_worker_fails_alone(client):
    write_scene(Path("fatal.tif"))
    # Closing the client ends a run that waits for workers after the timeout.
    with ThreadPoolExecutor(1) as pool, Client(client.scheduler.address, set_as_default=False) as other_client:
        pool.submit(run_survey, ["fatal.tif", "in"], "out", scheduler=other_client, **OPTIONS).result(TIMEOUT_SECONDS)
    rows = read_table(Path("out/fatal-and-1-more.scenes.csv"))
    assert [row["status"] for row in rows] == ["failed"] + ["ok"] * len(SCENE_NAMES)
    assert "fatal.tif: 2 Dask workers in a row died" in rows[0]["message"]


def test_unreachable_scheduler_is_named(tmp_path, capsys):
    with socket.socket() as closed_port, dask.config.set({"distributed.comm.timeouts.connect": "100ms"}):
        closed_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        scene = write_scene(tmp_path / "a.tif")
        assert main(["detect", str(scene), "--out", str(tmp_path / "out"), "--scheduler", address]) == 1
    assert f"cannot connect to the Dask scheduler '{address}'" in capsys.readouterr().err


def test_large_option_file_must_be_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_worker, "MAX_HASHED_BYTES", 10)
    path = write_zones(tmp_path / "zones.geojson", {"west": (0, 0, 50, 100)})
    setup = cluster_worker.WorkerSetup.from_options(SearchOptions(OPTIONS, str(path)))
    assert setup.unpack_options(tmp_path).aoi == str(path)
    path.unlink()
    with pytest.raises(ClusterError, match=r"zones\.geojson .*is missing"):
        setup.unpack_options(tmp_path)


@pytest.mark.parametrize(("worker", "host", "expected"), [(1, 2, 1), (4, 8, 4), (8, 16, 4), (8, 8, 8), (1, 20, 1)])
def test_workers_share_eight_cores(worker, host, expected):
    assert worker_resources.compute_thread_count(worker, host, 8) == expected


def test_workers_of_one_machine_select_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(worker_resources, "resolve_device", lambda name: name or "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    acquire_index, locks = worker_resources._acquire_process_index.__wrapped__, []

    def acquire_index_as_new_process():
        index, lock = acquire_index()
        locks.append(lock)
        return index, lock

    monkeypatch.setattr(worker_resources, "_acquire_process_index", acquire_index_as_new_process)
    select_device = worker_resources.select_worker_device
    assert list(map(select_device, [None, "cuda", None, "cpu", "cuda:1"])) == [
        "cuda:0",
        "cuda:1",
        "cuda:0",
        "cpu",
        "cuda:1",
    ]
    locks[0].release()  # The first worker dies.
    assert select_device(None) == "cuda:0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")  # Dask-CUDA rotates the list for each worker.
    assert select_device(None) == "cuda:0"

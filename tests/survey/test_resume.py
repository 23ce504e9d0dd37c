"""Resuming a run, the names of its results, and rebuilding its tables."""

import errno
import gc
import json
import os
import shutil
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
from loopback import serve_directory
from rasters import write_raster
from survey_scenes import get_grid, make_pixels, read_table, stub_network, write_scene, write_zones

from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.cli import main
from kcpnet.errors import ConfigError, OutputError
from kcpnet.imagery.products import directory_index
from kcpnet.survey import build_report, run_survey, search
from kcpnet.survey.planning import plan_survey
from kcpnet.utils.files import write_output

OPTIONS = {"weights": "infrared", "device": "cpu"}


@pytest.fixture(autouse=True)
def searched_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_scene(Path(f"in/{name}.tif"))
    return stub_network(monkeypatch)


@pytest.fixture
def list_searched(searched_names):
    def run(inputs="in", **options):
        searched_names.clear()
        run_survey(inputs, "out", **OPTIONS | options)
        return [Path(name).name for name in searched_names]

    return run


def read_files(directory="out"):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def get_statuses(path="out/in.scenes.csv"):
    return [row["status"] for row in read_table(Path(path))]


def replace_keeping_size_and_mtime(path):
    status = path.stat()
    write_scene(path, [(60, 60)])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_rerun_and_report_search_nothing_and_write_the_same_files(list_searched):
    assert list_searched() == ["a.tif", "b.tif", "c.tif"]
    expected_files = read_files()
    assert list_searched() == list_searched(Path("in").absolute()) == []
    assert list_searched() == [] and read_files() == expected_files
    shutil.rmtree("in")
    for path in Path("out").glob("in.*"):
        path.unlink()
    assert main(["report", "out"]) == 0
    assert read_files() == expected_files


CHANGES = {
    "pixels": lambda: replace_keeping_size_and_mtime(Path("in/b.tif")),
    "new sidecar": lambda: Path("in/b.tif.aux.xml").write_text("<PAMDataset/>"),
    "missing JSON": lambda: Path("out/b.json").unlink(),
    "missing GeoJSON": lambda: Path("out/b.geojson").unlink(),
    "missing state": lambda: Path("out/.kcpnet/b.scene").unlink(),
    "empty image": lambda: os.truncate("out/b.detections.jpg", 0),
    "truncated JSON": lambda: os.truncate("out/b.json", 99),
    "truncated GeoJSON": lambda: os.truncate("out/b.geojson", 99),
    "truncated preview": lambda: os.truncate("out/.kcpnet/b.scene", 999),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_changed_or_damaged_scene_is_searched_again(list_searched, change):
    list_searched()
    CHANGES[change]()
    assert (list_searched(), list_searched()) == (["b.tif"], [])
    assert len(read_table(Path("out/in.csv"))) == 3
    assert build_report("out").name == "in"


def test_changed_option_file_or_version_invalidates_result(list_searched, monkeypatch):
    shutil.copy(SHIPPED_MODELS["infrared"], "model.safetensors")
    options = {"weights": "model.safetensors", "aoi": write_zones(Path("aoi.geojson"), {"x": (0, 0, 50, 50)})}
    options["water_mask"] = write_raster(Path("water.tif"), np.ones((100, 100), np.uint8), **get_grid())
    changes = [
        lambda: None,
        lambda: options.update(score_threshold=0.3),
        lambda: write_zones(options["aoi"], {"x": (0, 0, 60, 50)}),
        lambda: write_raster(options["water_mask"], np.full((100, 100), 2, np.uint8), **get_grid()),
        lambda: shutil.copy(SHIPPED_MODELS["sentinel1"], "model.safetensors"),
        lambda: monkeypatch.setattr(search, "get_package_version", lambda: "99"),
    ]
    for change in changes:
        change()
        assert [list_searched("in/a.tif", **options) for _ in range(2)] == [["a.tif"], []]


def test_any_file_of_product_invalidates_result(list_searched):
    def write_band(name):
        write_raster(Path(f"out/T33SVV_20240101T100000_{name}.tif"), make_pixels().astype("u2") * 20, **get_grid())

    for name in ("B04", "B08", "B11"):
        write_band(name)
    counts = [len(list_searched("out")) for _ in range(2)]
    for name in ("B11", "SCL"):
        write_band(name)
        counts += [len(list_searched("out")) for _ in range(2)]
    assert counts == [1, 0] * 3


def test_directory_of_band_files_is_listed_once_until_it_changes(list_searched, monkeypatch):
    for name in "abc":
        Path(f"in/{name}.tif").rename(f"in/{name}_B08.tif")
    monkeypatch.setattr(directory_index, "_MIN_CACHED_AGE_NS", 0)
    directory_index._get_cached_index.cache_clear()
    inputs = sorted(Path("in").absolute().iterdir())
    assert len(list_searched(inputs)) == 3 and directory_index._get_cached_index.cache_info().misses == 1
    write_scene(Path("in/b_SCL.tif"))
    assert list_searched(inputs) == ["b_B08.tif"]


def test_remote_scene_is_compared_by_validator_and_not_by_signature(list_searched, tmp_path):
    headers = {"ETag": "1"}

    def add_headers(request):
        status, default_headers, content = request.make_reply()
        return request.send_reply(status, default_headers | headers, content)

    with serve_directory(tmp_path, add_headers) as base_url:

        def count_searches(token):
            item = {"type": "Feature", "assets": {"image": {"href": f"{base_url}/in/b.tif?sig={token}"}}}
            Path("item.json").write_text(json.dumps(item))
            return len(list_searched([f"{base_url}/in/a.tif?X-Amz-Signature={token}", f"{base_url}/item.json"]))

        assert [count_searches("SECRET1"), count_searches("SECRET2")] == [2, 0]
        headers["ETag"] = "2"
        assert [count_searches("SECRET3"), count_searches("SECRET4")] == [2, 0]
        headers.clear()
        assert [count_searches("SECRET5"), count_searches("SECRET6")] == [2, 2]
        assert sorted(path.stem for path in Path("out").glob("*.json")) == ["a", "item"]
        list_searched(f"{base_url}/in/a.tif?id=2")
    assert Path("out/a-2.json").exists()
    assert not any(b"SECRET" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_scenes_with_same_stem_keep_their_own_results_in_any_order(list_searched):
    other = write_scene(Path("other/a.tif"), [(30, 30), (70, 70)])
    list_searched("in/a.tif")
    first_files = read_files()
    list_searched(other)
    assert first_files.items() < read_files().items() and len(read_files()) == 2 * len(first_files)
    assert list_searched([other, "in/a.tif"]) == []
    run = build_report("out")
    assert [(scene.name, len(scene.detections)) for scene in run.scenes] == [("a-2", 2), ("a", 1)]
    assert len(build_report("out", "a").scenes) == 1


def test_concurrent_command_does_not_take_claimed_name_and_failure_releases_it():
    with plan_survey([Path("missing/a.tif")], Path("out"), search.SearchOptions()):
        assert run_survey("in/a.tif", "out", **OPTIONS).scenes[0].name == "a-2"
    assert run_survey(write_scene(Path("other/a.tif")), "out", **OPTIONS).scenes[0].name == "a"


def test_moved_directories_keep_their_results(list_searched):
    list_searched()
    Path("moved").mkdir()
    Path("in").rename("moved/in")
    names = read_files().keys()
    assert list_searched("moved/in") == [] and read_files().keys() == names
    assert all(scene.fields["image"].startswith("moved/in/") for scene in build_report("out").scenes)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_reports_finished_scenes_and_never_stale_ones(list_searched, monkeypatch, signal_number):
    list_searched(score_threshold=0.1)
    original_search = search.SceneSearcher.search

    def search_one_scene(searcher, tasks):
        yield from original_search(searcher, tasks[:1])
        signal.raise_signal(signal_number)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(search.SceneSearcher, "search", search_one_scene)
        main(["detect", "in", "--out", "out", "--weights", "infrared", "--device", "cpu"])
    signal.signal(signal.SIGINT, previous_handler)
    assert get_statuses() == [scene.status for scene in build_report("out").scenes] == ["ok", "pending", "pending"]
    assert len(read_table(Path("out/in.csv"))) == 1
    assert list_searched() == ["b.tif", "c.tif"]


def test_invalid_option_leaves_run_intact(list_searched):
    list_searched()
    with pytest.raises(ConfigError):
        list_searched(score_threshold=7)
    assert [scene.status for scene in build_report("out").scenes] == ["ok"] * 3


@pytest.mark.parametrize(("code", "remedy"), [(errno.ENOSPC, "free some disk space"), (errno.EROFS, "writable")])
def test_unwritable_directory_stops_run(list_searched, searched_names, monkeypatch, code, remedy):
    for index in range(20):
        shutil.copy("in/a.tif", f"in/{index}.tif")

    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(search, "write_scene_files", fail)
    with pytest.raises(OutputError, match=f"output directory out .*{remedy}"):
        list_searched()
    assert len(searched_names) < 10


def test_edited_files_are_kept(list_searched):
    aoi = write_zones(Path("aoi.geojson"), {"x": (0, 0, 50, 50)})
    list_searched(aoi=aoi)
    for name in ("a.geojson", "in.csv"):
        Path("out", name).write_text(Path("out", name).read_text().replace("ship", "tanker"))
    edited_files = {name: read_files()[name] for name in ("a.geojson", "in.csv")}
    assert list_searched(aoi=aoi) == []

    def flag_all(run):
        for scene in run.scenes:
            scene.detections[0]["infrastructure"] = "listed"

    run = build_report("out", stages=[flag_all])
    assert edited_files.items() <= read_files().items() and run.paths[".csv"].name == "in-2.csv"
    assert all(b"listed" in read_files()[name] for name in ("a.json", "b.geojson", "in-2.csv"))
    build_report("out")
    assert not any(b"listed" in content for name, content in read_files().items() if "html" not in name)


def test_results_of_earlier_releases_are_reported_and_not_replaced(list_searched):
    record = {"box": [1, 2, 9, 6], "score": 0.9, "class": "ship"}
    document = {"detector": "kcpnet", "image": "old/a.tif", "width": 9, "height": 9, "detections": [record]}
    write_output(Path("out/a.json"), json.dumps(document))
    write_output(Path("out/a.csv"), "image\nold/a.tif\n")
    Path("out/b.json").write_text(json.dumps(document | {"image": "b.png"}))  # 0.2.0 has no checksums.
    Path("out/damaged.json").write_text(json.dumps(document)[:-9])
    Path("out/labels.json").write_text('{"images": []}')
    earlier_files = read_files()
    list_searched("in/a.tif")
    rows = read_table(build_report("out").paths[".scenes.csv"])
    expected_rows = [("a", "ok", "1"), ("b", "ok", "1"), ("damaged", "failed", ""), ("a-2", "ok", "1")]
    assert [(row["name"], row["status"], row["ship_count"]) for row in rows] == expected_rows
    assert len({row["id"] for row in read_table(Path("out/all-scenes.csv"))}) == 3
    assert earlier_files.items() < read_files().items()


def test_finished_scenes_are_freed_without_garbage_collection(list_searched, monkeypatch):
    overviews, describe_coverage = [], search.describe_coverage

    def record_overview(result, areas):
        overviews.append(weakref.ref(result.overview))
        return describe_coverage(result, areas)

    monkeypatch.setattr(search, "describe_coverage", record_overview)
    gc.disable()
    try:
        list_searched()
        assert [reference() is None for reference in overviews] == [True] * 3
    finally:
        gc.enable()


def test_report_rejects_directory_without_results():
    with pytest.raises(OutputError, match="no results"):
        build_report("in")

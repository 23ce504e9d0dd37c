"""The HTML report in Chromium. The tests share one browser, so they are in one file."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from georeferenced_scenes import make_case_georeference, make_rotated_detections, make_scene
from PIL import Image
from playwright.sync_api import sync_playwright
from rasters import write_raster
from survey_scenes import get_grid, make_pixels, stub_network, to_lonlat_box, write_scene, write_zones

from kcpnet.data import load_dataset
from kcpnet.errors import DatasetError
from kcpnet.inference.measurements import Measurements
from kcpnet.inference.thumbnails import crop_thumbnails
from kcpnet.results.report import build_scene_preview, render_report
from kcpnet.results.run import Run, RunScene
from kcpnet.survey import build_report, run_survey

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 760}
MARKUP = '=1+1,"</script><img src=x>é'
SHIP_CENTERS = [(20, 20), (70, 30), (40, 80)]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("KCPNET_REQUIRE_BROWSER") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page(has_touch=True)


@pytest.fixture
def open_report(shared_page, tmp_path):
    """A function that opens a `Run` or an HTML file. A script error or a network request fails the test."""
    problems = []

    def record_error(error):
        problems.append(error.stack)

    def record_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            problems.append(request.url)

    def open_page(report, size=LAPTOP):
        if isinstance(report, Run):
            html, report = render_report(report), tmp_path / "report.html"
            report.write_text(html, "utf-8")
        shared_page.set_viewport_size(size)
        shared_page.goto(report.absolute().as_uri())
        return shared_page

    shared_page.on("pageerror", record_error)
    shared_page.on("request", record_request)
    yield open_page
    shared_page.remove_listener("pageerror", record_error)
    shared_page.remove_listener("request", record_request)
    assert not problems


def make_run_scene(name, records=({},), case_name="degrees", gray=60, **fields):
    """Return a uniform scene with one 20 × 6 px ship for each of `records`, whose keys it receives."""
    scene = make_scene(case_name and make_case_georeference(case_name))
    pixels = np.full((scene.height, scene.width, 3), gray, np.uint8)
    hulls = np.reshape([[60 + 50 * index, 60, 20, 6, 30] for index in range(len(records))], (-1, 5))
    measurements = Measurements(make_rotated_detections(hulls), scene)
    preview = build_scene_preview(measurements, crop_thumbnails(pixels, (0, 0), measurements.detections), pixels, 64)
    records = [
        record | {"id": f"{name}{index}"} | records[index]
        for index, record in enumerate(measurements.to_records(["ship"]))
    ]
    fields = {"image": name, "status": "ok", "model": "infrared", "score_threshold": 0.35} | fields
    return RunScene(name, fields, records, read_preview=lambda: preview)


def make_run(*scenes, **attributes):
    return Run("run", Path(), list(scenes), **attributes)


def wait_for_map(page):
    """Draw the map, decode the images that this requests, and draw it again."""
    page.evaluate("""async () => {
      drawMap();
      await Promise.all(scenes.map(({ overview }) => overview?.image?.decode()));
      drawMap();
    }""")


def get_map_color(page, point="[viewport.width / 2 + 9, viewport.height / 2 + 9]"):
    wait_for_map(page)
    return page.evaluate(f"[...context.getImageData(...{point}, 1, 1).data.slice(0, 3)]")


def get_labels(page):
    wait_for_map(page)
    return page.evaluate("drawnLabels")


def get_listed_ids(page):
    return page.evaluate("state.filtered.ships.map(({ row }) => row.id)")


def get_decisions(page):
    return page.eval_on_selector_all(".row", "rows => rows.map((row) => row.classList[1] ?? null)")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def download_file(page, scope, suffix, directory):
    if page.get_attribute("#download-menu", "open") is None:
        page.click("#download-menu summary")
    with page.expect_download() as event:
        page.click(f"[data-scope={scope}][data-format={suffix}]")
    path = directory / event.value.suggested_filename
    event.value.save_as(path)
    return path


def load_samples(path):
    """Return the one sample of each scene, by the stem of its file."""
    splits = load_dataset(path).splits
    return {sample.path.stem: sample for samples in splits.values() for sample in samples}


def get_centers(sample):
    return sorted(map(tuple, sample.boxes.reshape(-1, 2, 2).mean(axis=1).round().astype(int).tolist()))


def get_visible_centers(sample):
    """Return the `SHIP_CENTERS` whose pixels training sees."""
    pixels = sample.read()
    return [(x, y) for x, y in SHIP_CENTERS if pixels[y, x].any()]


def decide_ship(page, scene_name, center, verb):
    index = page.evaluate(
        "([name, x]) => state.filtered.ships.findIndex(({ scene, row }) => scene.name === name && row.hull_x === x)",
        [scene_name, center[0]],
    )
    page.evaluate("(index) => scrollToItem(state.filtered.ships[index])", index)
    page.click(f".row[style*='top: {96 * index}px'] .{verb}")


def test_selected_scene_is_drawn_over_another_of_same_area(open_report):
    page = open_report(make_run(make_run_scene("first", gray=60), make_run_scene("second", gray=160)))
    for name, gray in (("first", 60), ("second", 160)):
        page.select_option("#scene", label=name)
        assert get_map_color(page) == pytest.approx([gray] * 3, abs=12)
        assert page.inner_text("#caption") == name
    page.select_option("#scene", "")
    page.click(".row >> nth=0")
    assert get_map_color(page, "[viewport.width - 60, viewport.height - 60]") == pytest.approx([60] * 3, abs=20)
    assert page.inner_text("#caption") == "first"


def test_failed_input_is_named_with_its_cause(open_report):
    failed_scene = RunScene("genoa", {"image": "genoa.tif", "status": "failed", "error": MARKUP})
    page = open_report(make_run(failed_scene, make_run_scene("sea", [])))
    assert page.inner_text("#notices") == f"Failed and not searched: genoa. {MARKUP}"
    assert page.inner_text("#count") == "0 ships in 1 of 2 scenes"
    assert "Searched 1 scene with model infrared, score threshold 0.35" in page.inner_text("#empty")
    page.select_option("#scene", label="genoa")
    assert page.inner_text("#empty").startswith("Not searched")

    page = open_report(make_run(failed_scene))
    assert page.inner_text("#count") == "No scene was searched"
    assert MARKUP in page.inner_text(".row")


def test_fit_and_all_return_from_scene_without_georeference(open_report):
    page = open_report(make_run(make_run_scene("photo", case_name=None), make_run_scene("port")))
    overview = page.evaluate("viewport")
    page.click(".row >> nth=0")
    assert page.evaluate("viewport.view") == "sheet"
    page.click("#fit")
    assert page.evaluate("viewport") == overview
    page.select_option("#scene", label="photo")
    assert page.evaluate("viewport.view") == "sheet"
    page.select_option("#scene", "")
    assert page.evaluate("viewport") == overview


def test_keys_work_after_map_click_and_decisions_can_be_undone(open_report):
    page = open_report(make_run(make_run_scene("a", [{}] * 4)))
    x, y = page.evaluate("viewToScreen(detections[1].center)")
    page.click("#map", position={"x": x, "y": y})
    press_keys(page, "ArrowDown", "r", "a", "ArrowUp", "a")
    assert get_decisions(page) == [None, None, "accepted", "accepted"]
    press_keys(page, "u", "Control+z")
    assert get_decisions(page) == [None, None, "rejected", None]
    assert page.inner_text("#count") == "3 ships in 1 scene · 1 rejected"
    page.select_option("#review", "unreviewed")
    page.click(".row >> nth=0")
    press_keys(page, "a", "a")
    assert get_listed_ids(page) == ["a3"]
    page.click("#undo")
    assert get_listed_ids(page) == ["a1", "a3"]


def test_filters_use_displayed_values_and_one_unit_and_update_counts(open_report):
    port = make_run_scene("port", [{"score": 0.9751, "length_m": 199.6}, {"score": 0.9749, "length_m": 15}])
    other_port = make_run_scene("other", [{"score": 0.5, "length_m": 10}], case_name="radar")
    page = open_report(make_run(port, other_port, make_run_scene("photo", case_name=None)))
    assert "port · 2 ships" in [label["text"] for label in get_labels(page)]
    page.fill("#min-score", "0.98")
    assert page.inner_text(".row").startswith("0.98 · 200 ×")
    assert page.inner_text("#count") == "1 of 4 ships in 3 scenes"
    assert {"port · 1 ship", "other · 0 ships"} <= {label["text"] for label in get_labels(page)}
    page.click("#clear-filters")
    page.fill("#min-length", "18")
    assert get_listed_ids(page) == ["port0"]  # The photo's ship is 20 px long.
    page.select_option("#length-unit", "px")
    assert "photo0" in get_listed_ids(page)
    page.select_option("#length-unit", "m")
    page.fill("#min-length", "200")
    assert get_listed_ids(page) == ["port0"]
    page.click("#clear-filters")
    page.select_option("#sort", label="Length ↑")
    assert get_listed_ids(page) == ["other0", "port1", "port0", "photo0"]


def test_date_zone_and_ais_filters_and_layers(open_report):
    records = [{"ais_status": "dark", "zone": "East; West"}, {"ais_status": "matched", "mmsi": 1, "zone": "West 2"}]
    track = {"mmsi": 1, "matched": True, "coordinates": [[-70.01, -60], [-69.99, -60]]}
    ais = {"tracks": [track], "undetected": [{"mmsi": 2, "ais_name": MARKUP, "longitude": -70, "latitude": -60.005}]}
    first = make_run_scene("a", records, time="2024-01-01T23:59:00+00:00", ais=ais)
    second = make_run_scene("b", [{"infrastructure": "listed"}], time="2024-01-02T00:10:00+00:00")
    area = shapely.box(-70.008, -60.008, -69.992, -59.992)
    page = open_report(make_run(first, second, aoi=area, zones={"West": area}))
    wait_for_map(page)
    for color in ([0x5F, 0xD4, 0xF4], [0x2B, 0xB6, 0x73]):  # The track and the AOI cross the middle of the map.
        pixels = page.evaluate("[...context.getImageData(0, viewport.height / 2 - 4, viewport.width, 8).data]")
        assert np.abs(np.reshape(pixels, (-1, 4))[:, :3] - color).max(axis=1).min() < 50
    for name, value, expected in [
        ("zone", "West", "a0"),
        ("status", "matched", "a1"),
        ("status", "infrastructure", "b0"),
    ]:
        page.select_option(f"#{name}", value)
        assert get_listed_ids(page) == [expected]
        page.select_option(f"#{name}", "")
    page.fill("#last-date", "2024-01-01")
    assert get_listed_ids(page) == ["a0", "a1"]
    page.click("#undetected-tab")
    assert page.inner_text(".row p >> nth=0") == MARKUP
    page.fill("#first-date", "2024-01-02")
    assert page.inner_text("#undetected-tab") == "Undetected 0"


def test_opening_map_is_wide_with_scene_images_and_separate_labels(open_report):
    scenes = [make_run_scene(f"port{index}", case_name="radar") for index in range(5)]
    page = open_report(make_run(*scenes, make_run_scene("far", case_name="feet", gray=160)))
    labels = get_labels(page)
    assert {"5 scenes · 5 ships", "far · 1 ship"} <= {label["text"] for label in labels}
    boxes = [shapely.box(*label["bounds"]) for label in labels]
    assert shapely.union_all(boxes).area == pytest.approx(sum(box.area for box in boxes))
    assert get_map_color(page, "[sceneMarkers[1].x, sceneMarkers[1].y + 15]") == pytest.approx([160] * 3, abs=20)
    assert page.evaluate("viewport.width") > 0.6 * LAPTOP["width"]


def test_pinch_zooms_on_phone(open_report):
    page = open_report(make_run(make_run_scene("a")), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    zoom, session = page.evaluate("viewport.zoom"), page.context.new_cdp_session(page)
    for event_type, offsets in (("touchStart", (-30, 30)), ("touchMove", (-90, 90)), ("touchEnd", ())):
        points = [{"x": 195 + offset, "y": 250, "id": index} for index, offset in enumerate(offsets)]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    assert page.evaluate("viewport.zoom") == pytest.approx(3 * zoom)


def test_user_text_stays_text_in_page_and_csv(open_report, tmp_path):
    scene = make_run_scene(MARKUP, [{"ais_name": MARKUP, "zone": MARKUP}])
    page = open_report(make_run(scene))
    assert MARKUP in page.inner_text(".row") and not page.locator("img").count()
    (row,) = csv.DictReader(download_file(page, "filtered", "csv", tmp_path).read_text("utf-8-sig").splitlines())
    assert row["image"] == row["ais_name"] == f"'{MARKUP}"
    assert float(row["longitude"]) == scene.detections[0]["longitude"] < 0
    (feature,) = json.loads(download_file(page, "filtered", "geojson", tmp_path).read_bytes())["features"]
    polygon = shapely.geometry.shape(feature["geometry"])
    assert polygon.exterior.is_ccw and polygon.centroid.x == pytest.approx(float(row["longitude"]), abs=1e-6)


def test_large_run_renders_few_rows(open_report):
    scenes = [
        RunScene(
            f"s{index}",
            {"image": f"s{index}", "status": "ok"},
            [{"id": f"{index}-{x}", "box": [x, 0, x + 9, 3], "score": 1 - index / 1e4} for x in (0, 20)],
        )
        for index in range(10_000)
    ]
    page = open_report(make_run(*scenes))
    assert page.inner_text("#count") == "20,000 ships in 10,000 scenes"
    page.evaluate("list.scrollTop = list.scrollHeight; renderRows()")
    assert page.locator(".row").count() < 20 and "s9999" in page.inner_text(".row >> nth=-1")


@pytest.fixture
def scene_paths(tmp_path, monkeypatch):
    """Two georeferenced scenes and a photo, each with ships at `SHIP_CENTERS`, relative to the working directory."""
    stub_network(monkeypatch)
    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path / "=port.tif", SHIP_CENTERS)
    write_raster(tmp_path / "rocks.tif", make_pixels(SHIP_CENTERS), **get_grid(200))
    Image.fromarray(make_pixels(SHIP_CENTERS)).save("photo.png")
    return ["=port.tif", "rocks.tif", "photo.png"]


def test_decisions_survive_reload_and_rebuild_but_stay_in_their_run(open_report, scene_paths, tmp_path):
    page = open_report(run_survey(scene_paths[:1], "first").paths[".html"])
    press_keys(page, "ArrowDown", "a", "r")
    page.reload()
    assert get_decisions(page) == ["accepted", "rejected", None]
    backup_path = download_file(page, "reviewed", "geojson", tmp_path)

    run_survey(scene_paths[:2], "first")
    shutil.rmtree("first/.kcpnet")  # Without previews, the page draws from the stored records.
    assert get_decisions(open_report(build_report("first").paths[".html"])) == ["accepted", "rejected"] + [None] * 4
    assert get_decisions(open_report(run_survey(scene_paths[:1], "second").paths[".html"])) == [None] * 3
    page.set_input_files("#restore", backup_path)
    page.wait_for_selector(".row.rejected")
    assert get_decisions(page) == ["accepted", "rejected", None]


def test_downloads_load_as_labels(open_report, scene_paths, tmp_path):
    page = open_report(run_survey(scene_paths, "results").paths[".html"])
    accepted, rejected, _ = SHIP_CENTERS
    for scene_name in ("=port", "photo"):
        decide_ship(page, scene_name, accepted, "accept")
        decide_ship(page, scene_name, rejected, "reject")
    for center in SHIP_CENTERS:
        decide_ship(page, "rocks", center, "reject")

    for suffix in ("csv", "geojson"):
        samples = load_samples(download_file(page, "reviewed", suffix, tmp_path / suffix))
        assert get_centers(samples["rocks"]) == [] and samples["rocks"].read().all()
        for scene_name in ("=port", "photo"):
            assert get_centers(samples[scene_name]) == [accepted]
            assert get_visible_centers(samples[scene_name]) == [accepted, rejected]
        assert samples["=port"].rotated_boxes[0] == pytest.approx([*accepted, 12, 2, 0], abs=0.1)
        assert load_samples(tmp_path / suffix).keys() == samples.keys()

        samples = load_samples(download_file(page, "filtered", suffix, tmp_path / "filtered"))
        assert get_centers(samples["=port"]) == [(20, 20), (40, 80)] and samples["=port"].read().all()

    page.select_option("#review", "accepted")
    page.select_option("#scene", label="photo")
    path = download_file(page, "filtered", "csv", tmp_path / "csv")
    assert get_visible_centers(load_samples(path)["photo"]) == [accepted, rejected]
    shutil.copy(next((tmp_path / "filtered").glob("*.csv")), path)
    with pytest.raises(DatasetError, match="has other labels for"):
        load_dataset(tmp_path / "csv")


def test_download_labels_only_searched_area_and_keeps_gis_edits(open_report, scene_paths, tmp_path):
    aoi = write_zones(tmp_path / "aoi.json", {"West": (0, 0, 45, 50)})
    page = open_report(run_survey(scene_paths[:1], "results", aoi=str(aoi)).paths[".html"])
    path = download_file(page, "filtered", "geojson", tmp_path / "results")
    assert get_visible_centers(load_samples(path)["=port"]) == [(20, 20)]

    content = json.loads(path.read_bytes())
    added_feature = {"type": "Feature", "properties": {}, "geometry": to_lonlat_box(34, 79, 46, 81).__geo_interface__}
    path.write_text(json.dumps(content | {"features": [*content["features"], added_feature]}))
    assert get_centers(load_samples(tmp_path / "results")["=port"]) == [(20, 20), (40, 80)]

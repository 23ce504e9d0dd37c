"""Tests of track interpolation, assignment, and what each AIS status claims."""

import runpy
from datetime import timedelta

import pytest
import shapely
from ais_reports import MMSI, TIME, get_outcomes, make_scene, make_track, run_stages, to_lonlat, write_reports
from conftest import ROOT
from survey_scenes import read_table, stub_network, to_lonlat_box, write_scene

from kcpnet import KCPNetError
from kcpnet.cli import main
from kcpnet.survey import build_report, run_survey

OTHER_MMSI = MMSI + 1


@pytest.fixture
def match(tmp_path):
    return lambda rows, *scenes: run_stages(list(scenes), ais=write_reports(tmp_path / "ais.csv", rows))


def test_pixel_time_antenna_offset_and_azimuth_shift(match):
    """The radar flies south and looks west. The ship, 67.5 km along the track, is imaged 10 s after the origin."""
    rows = make_track(MMSI, (0, -67_500), (-8, 0), length=200, to_bow=180, to_stern=20, to_port=5, to_starboard=25)
    geometry = {
        "track_heading_deg": 180,
        "seconds_per_meter": 1 / 6750,
        "shift_factor_s": 70,
        "shift_factor_error_s": 4,
    }
    scene = make_scene([(-80 - 80, -67_500 + 10 + 70 * 8, 200, 92)], **geometry)
    match(rows, scene)
    (record,) = scene.detections
    assert record["ais_distance_m"] < 3
    assert (record["ais_time_gap_s"], record["bow_heading_deg"]) == (10, 272)


def test_turn_is_interpolated_along_a_curve_and_a_jump_is_dropped(match):
    """The ship sails a quarter of a circle with a radius of 1,000 m, whose chord is 293 m from its middle."""
    (first,) = make_track(MMSI, (-707 + 471, -293 + 471), (4.71, 4.71), seconds=[-100], sog=15.3)
    (last,) = make_track(MMSI, (707 - 471, -293 + 471), (4.71, -4.71), seconds=[100], sog=15.3)
    (jump,) = make_track(MMSI, (0, 4000), seconds=[0])
    match([first, jump, last], scene := make_scene([(0, 0, 100, 90)]))
    assert scene.detections[0]["ais_distance_m"] < 20


def test_length_and_heading_overrule_distance(match):
    rows = make_track(MMSI, (0, 0), length=250) + make_track(OTHER_MMSI, (40, 0), length=60)
    rows += make_track(3, (2000, 0), heading=0) + make_track(4, (2040, 0), heading=90)
    match(rows, scene := make_scene([(15, 0, 60), (25, 0, 250), (2015, 0, 100, 90), (2025, 0, 100, 0)]))
    assert get_outcomes(scene) == [OTHER_MMSI, MMSI, 4, 3]


@pytest.mark.parametrize(("gap_seconds", "expected"), [(10, "dark"), (400, MMSI)])
def test_gate_grows_with_gap(match, gap_seconds, expected):
    match(make_track(MMSI, (0, 0), (0, 6), seconds=[-gap_seconds]), scene := make_scene([(500, 0)]))
    assert get_outcomes(scene) == [expected]


def test_moving_vessels_determine_an_inexact_time(match):
    seconds = range(-900, 901, 60)
    rows = make_track(MMSI, (0, 0), (0, 6), seconds) + make_track(OTHER_MMSI, (2000, 0), (0, -5), seconds)
    targets = [(0, 0), (2000, 0), (0, -2400)]  # The last is where the first vessel was at the scene's time.
    match(rows, scene := make_scene(targets, time=TIME - timedelta(seconds=400), time_error_s=(-60, 600)))
    assert get_outcomes(scene) == [MMSI, OTHER_MMSI, "dark"]
    assert scene.fields["ais"]["time_offset_s"] == 400


def test_extrapolated_track_does_not_determine_the_time(match):
    """The vessel would reach the detection 10 minutes after its last report."""
    scene = make_scene([(0, 3600)], time_error_s=(-60, 700))
    match(make_track(MMSI, (0, 0), (0, 6), seconds=[-60, 0]), scene)
    assert get_outcomes(scene) == ["no_coverage"]
    assert scene.fields["ais"]["time_offset_s"] == 0


def test_antimeridian(match):
    origin = (180, -17)
    scene = make_scene([(-10, 0, 100, 90), (3000, 0)], origin=origin, box=(-900, -900, -500, -500))
    match(make_track(MMSI, (-10, 0), (6, 0), seconds=[-30, 30], origin=origin), scene)
    assert get_outcomes(scene) == [MMSI, "dark"]


def test_dark_needs_a_vessel_nearby_at_that_time(match, caplog):
    rows = make_track(MMSI, (0, 0)) + make_track(2190047, (40_000, 0))  # The second is a coast station.
    near_scene = make_scene([(3000, 0), (40_000, 0)])
    later_scene = make_scene([(3000, 0)], "later", TIME + timedelta(minutes=30))
    match(rows, near_scene, later_scene)
    assert get_outcomes(near_scene) + get_outcomes(later_scene) == ["dark", "no_coverage", "no_coverage"]
    assert later_scene.fields["ais"]["undetected"] == []
    assert caplog.messages == [
        "later: no AIS report is near the scene, which covers 2026-03-04 06:00:00 UTC, longitude 10.92 to 11.08, "
        "latitude 54.96 to 55.04; the files have 2026-03-04 05:25:00 to 2026-03-04 05:35:00 UTC, "
        "longitude 11.00 to 11.63, latitude 55.00 to 55.00"
    ]


def test_area_outside_a_clipped_file_is_not_covered(match):
    rows = [row for index in range(3) for row in make_track(MMSI + index, (-index * 300, index * 900), (6, 0))]
    match([row for row in rows if row["lon"] < 11.01], scene := make_scene([(0, -3000), (3000, -3000)]))
    assert get_outcomes(scene) == ["dark", "no_coverage"]


def test_scene_without_time_or_position_is_never_dark(match, caplog):
    untimed, unlocated = make_scene([(3000, 0)], "untimed"), make_scene([(3000, 0)], "unlocated")
    untimed.fields |= {"time": None, "acquisition": None}
    unlocated.fields["acquisition"], unlocated.searched_area, unlocated.detections = None, None, [{"id": "a"}]
    match(make_track(MMSI, (0, 0)), untimed, unlocated)
    assert get_outcomes(untimed) + get_outcomes(unlocated) == ["no_coverage"] * 2
    assert "has no acquisition time; set it with --time" in caplog.text
    assert "has no georeference" in caplog.text


def test_overlapping_tiles_share_matches_and_misses(match):
    rows = make_track(MMSI, (0, 0)) + make_track(OTHER_MMSI, (0, 2000)) + make_track(3, (0, -2000))
    first = make_scene([(0, 0), (2000, 0)], "first")
    second = make_scene([(5, 0), (2000, 5), (0, 2000), (50, 0)], "second", TIME + timedelta(seconds=5))
    run = match(rows, first, second)
    assert get_outcomes(first) == [MMSI, "dark"]
    assert get_outcomes(second) == [MMSI, "dark", OTHER_MMSI, "dark"]
    assert [(row["image"], row["mmsi"]) for row in run.tables["undetected"].rows] == [("first", 3)]
    assert run.summary[-1] == "Detections: 2 matched, 2 dark, 0 no_coverage"


def test_recall_counts_only_the_clear_searched_area(match):
    points = {1: (0, 0), 2: (1000, 0), 3: (6000, 0), 4: (-3000, 0)}  # The third is outside, and the last under cloud.
    rows = [row for mmsi, point in points.items() for row in make_track(mmsi, point, width=16)]
    scene = make_scene([(0, 0, 110, 176)])
    scene.clear_area = scene.searched_area - shapely.Point(to_lonlat(points[4])).buffer(0.01)
    run = match(rows, scene)
    assert [vessel["mmsi"] for vessel in scene.fields["ais"]["undetected"]] == [2]
    assert [(track["mmsi"], track["matched"]) for track in scene.fields["ais"]["tracks"]] == [(1, True), (2, False)]
    assert list(run.tables["ais_accuracy"].rows[-1].values()) == ["all", 2, 1, 0.5, 10, 10, 25, 4]


def test_crowded_anchorage():
    benchmark = runpy.run_path(ROOT / "tools/ais_matching_benchmark.py")
    figures = benchmark["evaluate_scenario"](benchmark["SCENARIOS"]["radar"], range(3))
    assert figures["KCPNet"]["matches that are right"] >= 98 > figures["nearest neighbor"]["matches that are right"]
    assert figures["KCPNet"]["AIS ships identified"] >= 97


@pytest.mark.parametrize(("offset_meters", "has_warning"), [(0, False), (3000, True)])
def test_tracks_at_another_time_give_warning(match, caplog, offset_meters, has_warning):
    rows = make_track(MMSI, (0, offset_meters)) + make_track(OTHER_MMSI, (1000, offset_meters))
    match(rows, make_scene([(0, 0), (1000, 0), (2000, -2000), (3000, -2000)]))
    assert ("are in UTC" in caplog.text) == has_warning


def test_report_reuses_earlier_ais_and_infrastructure_files(tmp_path, monkeypatch, capsys, caplog):
    stub_network(monkeypatch)
    monkeypatch.chdir(tmp_path)
    scene_path = write_scene(tmp_path / "a_20260304T053000.tif", [(30, 30), (70, 70)])
    (ship,), (platform,) = (to_lonlat_box(x - 1, x - 1, x + 1, x + 1).centroid.coords for x in (30, 70))
    ais_path = write_reports(tmp_path / "ais.csv", make_track(MMSI, (0, 0), origin=ship, heading=270, length=180))
    write_reports(tmp_path / "platforms.csv", [{"lon": platform[0], "lat": platform[1]}])
    main(["detect", str(scene_path), "--out", "out", "--ais", "ais.csv", "--infrastructure", "platforms.csv"])
    assert "1 are ships, 0 are duplicates from overlapping scenes, and 1 are fixed" in capsys.readouterr().out

    def list_outcomes(**arguments):
        return set(get_outcomes(build_report(tmp_path / "out", **arguments).scenes[0]))

    monkeypatch.chdir("out")
    assert list_outcomes() == {MMSI, "listed"}
    run_survey(write_scene(tmp_path / "b.tif", left=200), ".")  # The report now combines two runs.
    moved_path = ais_path.rename(tmp_path / "moved.csv")
    assert main(["report", "."]) == 1 and "ais.csv is missing" in capsys.readouterr().err
    assert list_outcomes(ais=moved_path) == list_outcomes() == {MMSI, "listed"}
    assert "Removing" not in caplog.text
    assert main(["report", ".", "--no-ais", "--no-infrastructure"]) == 0
    assert list_outcomes() == {None}
    assert "earlier AIS statuses" in caplog.text and "earlier --infrastructure flags" in caplog.text


def test_invalid_ais_rows_keep_finished_scenes(tmp_path, monkeypatch):
    searched_names, scene_path = stub_network(monkeypatch), write_scene(tmp_path / "a.tif")
    ais_path = write_reports(tmp_path / "ais.csv", make_track(MMSI, (0, 0), time="noon"))
    with pytest.raises(KCPNetError, match=r"ais\.csv.*'noon'.*will not be searched again"):
        run_survey(scene_path, tmp_path / "out", ais=ais_path)
    assert run_survey(scene_path, tmp_path / "out").scenes[0].detections and len(searched_names) == 1


def test_detect_report_and_python_agree(tmp_path, monkeypatch, capsys):
    searched_names = stub_network(monkeypatch)
    scene_path, output_directory = (
        write_scene(tmp_path / "a_20260304T053000.tif", [(30, 30), (70, 70)]),
        tmp_path / "out",
    )
    (origin,) = to_lonlat_box(29, 29, 31, 31).centroid.coords
    rows = make_track(MMSI, (0, 0), origin=origin, heading=270, length=180) + make_track(7, (700, 0), origin=origin)
    ais_path = write_reports(tmp_path / "ais.csv", [{"id": row.pop("mmsi")} | row for row in rows])
    ais_options = ["--ais", str(ais_path), "--ais-columns", "MMSI=id"]

    assert main(["detect", str(scene_path), "--out", str(output_directory), *ais_options]) == 0
    assert "detected 1 of the 2 vessels" in capsys.readouterr().out
    csv_path, undetected_path = (
        output_directory / f"{scene_path.stem}{suffix}" for suffix in (".csv", ".undetected.csv")
    )
    expected = read_table(csv_path)
    assert sorted((row["ais_status"], row["mmsi"]) for row in expected) == [("dark", ""), ("matched", str(MMSI))]
    assert [row["mmsi"] for row in read_table(undetected_path)] == ["7"]

    run_survey(scene_path, output_directory)
    assert not undetected_path.exists()
    assert not main(["report", str(output_directory), *ais_options])
    assert read_table(csv_path) == expected
    arguments = {"ais": ais_path, "ais_columns": {"mmsi": "id"}}
    for run in run_survey(scene_path, output_directory, **arguments), build_report(output_directory, **arguments):
        assert read_table(run.paths[".csv"]) == expected
    assert len(searched_names) == 1

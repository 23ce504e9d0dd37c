"""Tests that `kcpnet bench` verifies the backends and writes its reports. No test asserts a speed."""

import json
import re

import pytest
from tiny import SHORT_RUN_OVERRIDES

from kcpnet.benchmark import sweeps, workloads
from kcpnet.benchmark.ranges import RANGE_METHODS
from kcpnet.cli import main
from kcpnet.ops import FEATURE_FAMILIES, measure_hulls, visual_features
from kcpnet.ops.native import CPU_PATHS


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    monkeypatch.setattr(workloads, "ROIS_PER_IMAGE", 4)


def read_rows(output_directory):
    return json.loads((output_directory / "bench.json").read_text())["rows"]


def test_sweeps_write_table_json_and_plot(scenes, tmp_path, capsys):
    options = ["--sweep", "workload", "--sweep", "threads", "--seconds", "0.01"]
    assert main(["bench", "--data", str(scenes), "--out", str(tmp_path), *options]) == 0

    rows = {row["backend"]: row for row in read_rows(tmp_path) if (row["sweep"], row["case"]) == ("workload", "ship")}
    assert {"reference", *CPU_PATHS} <= set(rows)
    fastest = rows[CPU_PATHS[0]]
    assert fastest["vs_reference"] == pytest.approx(rows["reference"]["us_per_roi"] / fastest["us_per_roi"])
    assert set(fastest["family_shares"]) == set(FEATURE_FAMILIES)
    assert "×reference" in capsys.readouterr().out
    assert (tmp_path / "bench.png").exists()


def test_rotated_box_and_bit_depth_sweeps_report_all_rows(tmp_path):
    assert main(["bench", "--out", str(tmp_path), "--sweep", "hulls", "--sweep", "depth", "--seconds", "0.01"]) == 0

    rows = read_rows(tmp_path)
    backends = {row["backend"] for row in rows if (row["sweep"], row["case"]) == ("hulls", "ship")}
    assert {"reference", "minAreaRect", "moments", "regionprops", "cpu"} <= backends
    assert "ship, uint16" in {row["case"] for row in rows}


@pytest.mark.parametrize(
    ("sweep", "operator", "offset"), [("workload", visual_features, 0.001), ("hulls", measure_hulls, 0.01)]
)
def test_incorrect_backend_fails_before_timing(sweep, operator, offset, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweeps, operator.__name__, lambda *args, **kwargs: operator(*args, **kwargs) + offset)
    assert main(["bench", "--out", str(tmp_path), "--sweep", sweep]) == 1
    assert "backend gives incorrect results" in capsys.readouterr().err
    assert not (tmp_path / "bench.json").exists()


def test_step_and_trace_modes_report_kernel_without_download(scenes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("loaded weights"))
    for mode in ("step", "trace"):
        options = ["--data", str(scenes), "--out", str(tmp_path), "--mode", mode, "--steps", "1"]
        assert main(["bench", *options, *SHORT_RUN_OVERRIDES, "MODEL.TIMM.PRETRAINED", "True"]) == 0

    timings = json.loads((tmp_path / "step.json").read_text())
    assert timings["rois_per_step"] > 0
    assert 0 < timings["kernel_ms"] < timings["step_ms"]
    trace, output = (tmp_path / "trace.json").read_text(), capsys.readouterr().out
    assert '"kcpnet::visual_features"' in trace
    for name in RANGE_METHODS.keys() - {"teacher"}:
        assert f'"{name}"' in trace
        assert f"\n{name} " in output
    assert "aten::" in output
    assert main(["bench", "--compare", str(tmp_path), str(tmp_path)]) == 0
    assert re.search(r"step: kernel .* 1.00×\n(.*\n)*trace: backward, host .* 1.00×", capsys.readouterr().out)


def write_sweep_results(path, us_per_roi_by_case):
    row = {"sweep": "workload", "backend": "avx2", "threads": 1, "rois": 1000}
    rows = [row | {"case": case, "us_per_roi": value} for case, value in us_per_roi_by_case.items()]
    path.write_text(json.dumps({"machine": {"cpu": path.stem}, "rows": rows}), encoding="utf-8-sig")
    return str(path)


def test_compare_lists_speedups_and_unmatched_rows(tmp_path, capsys):
    first = write_sweep_results(tmp_path / "before.json", {"ship": 6, "mixed": 9})
    write_sweep_results(tmp_path / "bench.json", {"large": 5, "ship": 2})
    assert main(["bench", "--compare", first, str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "cpu: before" in lines[0]
    expected = [["6.000", "2.000", "3.00×"], ["9.000", "-", "-"], ["-", "5.000", "-"]]
    assert [line.split()[-3:] for line in lines[3:]] == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.json", "cannot read"), ("list.json", "cannot read"), ("", "none of"), ("other.json", "in common")],
)
def test_compare_rejects_unusable_runs(tmp_path, capsys, name, message):
    first = write_sweep_results(tmp_path / "first.json", {"ship": 1})
    write_sweep_results(tmp_path / "other.json", {"mixed": 1})
    (tmp_path / "list.json").write_text("[1]")
    assert main(["bench", "--compare", first, str(tmp_path / name)]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert str(tmp_path / name) in error

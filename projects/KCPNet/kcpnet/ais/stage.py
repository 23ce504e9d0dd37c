"""The stage that gives each detection of a run an AIS status, and lists the AIS vessels that were not detected."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import AisError
from ..imagery.io.storage import list_files
from ..results.run import Run, RunScene, Table, group_passes
from ..results.schema import Column
from .accuracy import Comparison, tabulate_accuracy
from .columns import validate_column_mapping
from .database import FileSummary, check_files, open_database
from .files import is_data_file
from .infrastructure import flag_infrastructure
from .matching import Pairs, assign_pairs
from .records import get_target_id, group_by_target, omit_unknown
from .scene import LocatedScene, SceneComparison, locate_scene

logger = logging.getLogger(__name__)

_MAX_LOGGED_WARNING_COUNT = 5
_MIN_CONSPICUOUS_LENGTH_METERS = 100  # The models detect nearly all such vessels.
_MIN_MISMATCH_COUNT = 2
_UNDETECTED_COLUMNS = (
    *(Column(name, str) for name in ("image", "time")),
    Column("mmsi", int),
    *(Column(name, str) for name in ("ais_name", "ais_type")),
    *(Column(name, float) for name in ("ais_length_m", "longitude", "latitude", "speed_kn", "bow_heading_deg")),
    Column("ais_time_gap_s", float),
)


class _Candidate(NamedTuple):
    gain: float
    comparison: SceneComparison
    detection_index: int
    vessel_index: int


class AisStage:
    """A `Stage` that follows deduplication.

    Args:
        paths: AIS files, or directories of them. Their headers are checked now, and their rows are read by the call.
        column_mapping: their column names by field, if they are not recognized.
    """

    def __init__(self, paths: Sequence[Path], column_mapping: Mapping[str, str]) -> None:
        validate_column_mapping(column_mapping)
        self._paths = list(dict.fromkeys(itertools.chain.from_iterable(map(_list_ais_files, paths))))
        self._column_mapping = column_mapping
        check_files(self._paths, column_mapping)

    def __call__(self, run: Run) -> None:
        """Set the AIS keys of the records and scenes, and add the tables `undetected` and `ais_accuracy`."""
        scenes = [scene for scene in run.scenes if scene.is_searched or scene.detections]
        located_scenes: dict[RunScene, LocatedScene] = {}
        for scene in scenes:
            scene.fields["ais"] = {"tracks": [], "undetected": []}
            for record in scene.detections:
                record["ais_status"] = "no_coverage"
            if located := locate_scene(scene):
                located_scenes[scene] = located
            else:
                cause = "georeference" if scene.time else "acquisition time; set it with --time"
                scene.fields["ais"]["warning"] = f"AIS cannot be matched, because the scene has no {cause}"
        comparisons, extents = [], [located.extent for located in located_scenes.values()]
        with open_database(self._paths, extents, self._column_mapping) as database:
            for group in group_passes(located_scenes):
                comparisons += _match_pass([SceneComparison(located_scenes[scene], database) for scene in group])
        undetected = [
            {"image": scene.fields["image"], "time": scene.fields["time"]} | vessel
            for scene in scenes
            for vessel in scene.fields["ais"]["undetected"]
        ]
        run.tables["undetected"] = Table(_UNDETECTED_COLUMNS, undetected)
        run.tables["ais_accuracy"] = tabulate_accuracy(comparisons)
        run.summary += [_summarize_files(database.files), _summarize_accuracy(run.tables["ais_accuracy"].rows[-1])]
        _log_warnings(scenes)
        _log_suspected_time_error(scenes, comparisons)


def _list_ais_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if paths := [child for child in list_files(path) if child.is_file() and is_data_file(child.name)]:
        return paths
    raise AisError(f"{path} contains no AIS files")


def _assign_targets(comparisons: Sequence[SceneComparison]) -> dict[tuple[str, int], _Candidate]:
    """Assign the targets of a pass to vessels, and return the best view of each (target id, MMSI) pair."""
    candidates: dict[tuple[str, int], _Candidate] = {}
    for comparison in comparisons:
        for detection_index, vessel_index, gain in zip(*comparison.match.pairs, strict=True):
            key = get_target_id(comparison.scene.detections[detection_index]), int(comparison.mmsis[vessel_index])
            if key not in candidates or gain > candidates[key].gain:
                candidates[key] = _Candidate(gain, comparison, detection_index, vessel_index)
    keys = list(candidates)
    target_ids, mmsis = (np.array([key[column] for key in keys]) for column in (0, 1))
    indices = assign_pairs(Pairs(target_ids, mmsis, np.array([each.gain for each in candidates.values()])))
    return {keys[index]: candidates[keys[index]] for index in indices}


def _match_pass(comparisons: Sequence[SceneComparison]) -> list[Comparison]:
    """Set the AIS keys of the scenes of one pass, and return a `Comparison` for each vessel that it could detect."""
    targets = group_by_target(comparison.scene for comparison in comparisons)
    matches, results = _assign_targets(comparisons), []
    for (target_id, _), (_, comparison, *indices) in matches.items():
        if comparison.scene.searched_area is not None:  # Otherwise no miss can be counted, and the recall would be 1.
            results.append(comparison.compare_measurements(*indices))
        for record in targets[target_id]:
            record.update(comparison.get_match_fields(*indices))

    def collect_target_ids(masks: Sequence[np.ndarray]) -> set[str]:
        """Return the unmatched targets that have a row in one mask of each scene."""
        selections = (
            itertools.compress(each.scene.detections, mask) for each, mask in zip(comparisons, masks, strict=True)
        )
        return {get_target_id(record) for record in itertools.chain(*selections) if "mmsi" not in record}

    # A target that some vessel could explain, at another plausible time or in another tile, is not known to be dark.
    explained_ids = collect_target_ids([each.match.is_explained for each in comparisons])
    for target_id in collect_target_ids([each.is_covered for each in comparisons]) - explained_ids:
        for record in targets[target_id]:
            record["ais_status"] = "dark"
    for target_id in collect_target_ids([each.is_at_aid for each in comparisons]):
        flag_infrastructure(targets[target_id], "aid_to_navigation")

    listed_mmsis = {mmsi for _, mmsi in matches}
    for comparison in comparisons:
        undetected = [
            index for index in comparison.find_visible_vessels() if comparison.mmsis[index] not in listed_mmsis
        ]
        listed_mmsis.update(comparison.mmsis[undetected].tolist())
        fields = comparison.scene.fields["ais"] = _describe_scene(comparison, undetected)
        results += [Comparison(vessel.get("ais_length_m", math.nan)) for vessel in fields["undetected"]]
    return results


def _describe_scene(comparison: SceneComparison, undetected_indices: list[int]) -> dict[str, Any]:
    is_matched = np.isin(comparison.mmsis, [record.get("mmsi", 0) for record in comparison.scene.detections])
    indices = [*np.flatnonzero(is_matched), *undetected_indices]
    fields = {
        "time_offset_s": comparison.match.time_offset,
        "time_offset_range_s": list(comparison.match.plausible_offsets),
        "tracks": [comparison.get_track_fields(index, bool(is_matched[index])) for index in indices],
        "undetected": [comparison.get_undetected_fields(index) for index in undetected_indices],
        "warning": comparison.find_coverage_warning(),
    }
    return omit_unknown(fields)


def _summarize_files(files: Sequence[FileSummary]) -> str:
    skipped_counts = sum((file.skipped_counts for file in files), Counter[str]())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped_counts.items()))
    skipped = f"skipped {skipped_counts.total():,} rows" + (f" ({reasons})" if reasons else "")
    return f"AIS: read {sum(file.report_count for file in files):,} reports, and {skipped}"


def _summarize_accuracy(row: Mapping[str, Any]) -> str:
    text = f"AIS: detected {row['detected_count']} of the {row['vessel_count']} vessels in the searched area"
    formats = {"length_error_percent": "{}% in length", "heading_error_deg": "{}° in heading"}
    errors = " and ".join(template.format(row[key]) for key, template in formats.items() if key in row)
    return f"{text}, with a median error of {errors}" if errors else text


def _log_warnings(scenes: Sequence[RunScene]) -> None:
    warned_scenes = [scene for scene in scenes if "warning" in scene.fields["ais"]]
    for scene in warned_scenes[:_MAX_LOGGED_WARNING_COUNT]:
        logger.warning("%s: %s", scene.name, scene.fields["ais"]["warning"])
    if (remaining_count := len(warned_scenes) - _MAX_LOGGED_WARNING_COUNT) > 0:
        logger.warning("%d more scenes have no AIS coverage; see `ais.warning` in their JSON files", remaining_count)


def _log_suspected_time_error(scenes: Sequence[RunScene], comparisons: Sequence[Comparison]) -> None:
    """Warn if the matches look as if the clocks differ. A whole day's file in local time still covers the scene."""
    large_vessels = [each for each in comparisons if each.ais_length >= _MIN_CONSPICUOUS_LENGTH_METERS]
    missed_count = sum(not each.is_detected for each in large_vessels)
    dark_ids = {
        get_target_id(each) for scene in scenes for each in scene.detections if each.get("ais_status") == "dark"
    }
    if min(missed_count, len(dark_ids)) >= _MIN_MISMATCH_COUNT and 2 * missed_count > len(large_vessels):
        logger.warning(
            f"{missed_count} of the {len(large_vessels)} AIS vessels of {_MIN_CONSPICUOUS_LENGTH_METERS} m or more "
            f"have no detection, while {len(dark_ids)} detections are dark; check that the times in the AIS files and "
            "of the scenes are in UTC, or have their offset"
        )

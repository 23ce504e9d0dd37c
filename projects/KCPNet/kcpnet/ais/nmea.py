"""Decoding timestamped NMEA sentences to tables."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timezone
from pathlib import Path
from typing import Any

from pyais.exceptions import AISBaseException
from pyais.stream import IterMessages

from ..errors import AisError
from ..imagery.acquisition_time import parse_time

# The keys of pyais's messages, by the name of the column that they are written to.
POSITION_KEYS = {"longitude": "lon", "latitude": "lat", "speed": "speed", "course": "course", "heading": "heading"}
STATIC_KEYS = {"shipname": "shipname", "shiptype": "ship_type"} | {
    key: key for key in ("to_bow", "to_stern", "to_port", "to_starboard")
}
POSITION_HEADER = ("mmsi", "time", "station_type", *POSITION_KEYS)
STATIC_HEADER = ("mmsi", *STATIC_KEYS)

_VESSEL_POSITION_TYPES = (1, 2, 3, 18, 19, 27)
_STATIC_TYPES = (5, 19, 21, 24)
_AID_TO_NAVIGATION_TYPE = 21
_LONG_RANGE_TYPE, _LONG_RANGE_SPEED_UNAVAILABLE = 27, 63
_SENTENCE_PATTERN = re.compile(rb"[!$][A-Z]{2}(?:VD[MO]|HP),[^*]*\*[0-9A-F]{2}", re.I)
# In seconds or milliseconds: a tag block's `c:` parameter, or a field before or after the sentence.
_UNIX_TIME_PATTERN = re.compile(rb"(?:(?<=c:)|(?<![\w:.]))(\d{13}|\d{10}(?:\.\d+)?)(?![\w.])")


class _SentenceStream:
    """Iterates over the sentences in `lines`, and keeps the Unix time of the latest line, which may be None."""

    def __init__(self, lines: Iterable[bytes], skipped_counts: Counter[str]) -> None:
        self._lines, self._skipped_counts = lines, skipped_counts
        self.time: float | None = None

    def __iter__(self) -> Iterator[bytes]:
        for line in self._lines:
            if sentence := _SENTENCE_PATTERN.search(line):
                self.time = _parse_line_time(line[: sentence.start()] + b" " + line[sentence.end() :])
                yield sentence[0]
            elif line.strip():
                self._skipped_counts["malformed"] += 1


def _parse_line_time(text: bytes) -> float | None:
    if match := _UNIX_TIME_PATTERN.search(text):
        return float(match[1]) / (1000 if len(match[1]) == 13 and match[1].isdigit() else 1)
    time = parse_time(text.decode("ascii", "replace"))
    return time.timestamp() if time else None


def _iter_messages(lines: Iterable[bytes], skipped_counts: Counter[str]) -> Iterator[tuple[Any, float | None]]:
    """Yield each decoded message, and the Unix time at which it was received."""
    sentences = _SentenceStream(lines, skipped_counts)
    for sentence in IterMessages(sentences):
        try:
            message = sentence.decode() if sentence.is_valid else None
        except (AISBaseException, ValueError):
            message = None
        if message is None:
            skipped_counts["malformed"] += 1
        elif sentence.wrapper_msg:
            yield message, sentence.wrapper_msg.timestamp.replace(tzinfo=timezone.utc).timestamp()
        else:
            yield message, sentences.time


def convert_nmea(name: str, source: Path, positions_path: Path, static_path: Path) -> Counter[str]:
    """Write the position reports and the static data of an NMEA log as CSV files without a header.

    Args:
        name: names the log in the error message.
        source: the log. A position's time is in a tag block, a Gatehouse wrapper, or text around the sentence.
        positions_path: receives the columns of `POSITION_HEADER`.
        static_path: receives those of `STATIC_HEADER`, with one row for each MMSI.

    Returns:
        The number of skipped lines, by reason.

    Raises:
        AisError: if the log has positions, but none with a time.
    """
    skipped_counts: Counter[str] = Counter()
    static_data: dict[int, dict[str, Any]] = {}
    has_times: set[bool] = set()
    with source.open("rb") as lines, positions_path.open("w", newline="") as file:
        writer = csv.writer(file)
        for message, time in _iter_messages(lines, skipped_counts):
            is_aid = message.msg_type == _AID_TO_NAVIGATION_TYPE
            if message.msg_type in _STATIC_TYPES:
                values = {column: getattr(message, key, None) for column, key in STATIC_KEYS.items()}
                known = {key: value if key == "shipname" else int(value) for key, value in values.items() if value}
                static_data.setdefault(message.mmsi, {"mmsi": message.mmsi}).update(known)
            if message.msg_type in _VESSEL_POSITION_TYPES or (is_aid and not message.virtual_aid):
                values = {column: getattr(message, key, None) for column, key in POSITION_KEYS.items()}
                if message.msg_type == _LONG_RANGE_TYPE and message.speed == _LONG_RANGE_SPEED_UNAVAILABLE:
                    values["speed"] = None
                has_times.add(time is not None)
                writer.writerow([message.mmsi, time, "AtoN" if is_aid else None, *values.values()])
    if has_times == {False}:
        raise AisError(f"{name}: has no timestamp, such as a tag block's c: parameter, on any valid position report")
    with static_path.open("w", newline="", encoding="utf-8") as file:
        csv.DictWriter(file, STATIC_HEADER).writerows(static_data.values())
    return skipped_counts

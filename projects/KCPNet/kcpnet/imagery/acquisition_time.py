"""Parsing acquisition times from metadata, tags and file names. This module must not import NumPy."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, time, timedelta, timezone

_DATE_REGEX = r"(?<!\d)(?P<year>\d{4})[-:]?(?P<month>\d\d)[-:]?(?P<day>\d\d)"
_UTC_OFFSET_REGEX = r"(?P<sign>[+-])(?P<offset_hours>\d\d?)(?:[:_]?(?P<offset_minutes>\d\d))?(?![\d:])"
_TIMESTAMP_REGEX = (
    rf"{_DATE_REGEX}[T ](?P<hour>\d\d):?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    rf"(?: ?(?:UTC|GMT)?{_UTC_OFFSET_REGEX})?"
)
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")

_NAME_CLOCK_REGEX = r"(?P<hour>\d\d)[-_:]?(?P<minute>\d\d)[-_:]?(?P<second>\d\d)"
# In a name, a hyphen is more often a separator, so it starts an offset only in the full form of a western time zone.
_NAME_OFFSET_REGEX = rf"(?=\+|-(?:0\d|1[0-2])[:_]?[03]0(?![a-z\d])){_UTC_OFFSET_REGEX}"
# -05 may be an offset or a tile number, so the time is unknown.
_AMBIGUOUS_OFFSET_REGEX = r"-(?:0\d|1[0-2])(?![a-z\d])"
# The first form that matches is used. Cameras and screenshots use local time, so other forms need a provider's name.
_NAME_REGEXES = (
    rf"_V{_DATE_REGEX}T{_NAME_CLOCK_REGEX}_\d{{8}}T",  # Sentinel-2 before 2017, after the processing time.
    rf"{_DATE_REGEX}T{_NAME_CLOCK_REGEX}(?:\.(?P<fraction>\d+)(?=[Z+])|\d{{3}})?(?:{_NAME_OFFSET_REGEX})?(?!\d)",
    rf"{_DATE_REGEX}T(?P<hour>\d\d)[-_:]?(?P<minute>\d\d)(?:Z|(?=\+){_UTC_OFFSET_REGEX})",
    rf"{_DATE_REGEX}[-_ ]?{_NAME_CLOCK_REGEX}(?:Z|[-_ ]?UTC)(?![a-z+])",
    rf"(?<!\d)(?P<year>\d{{4}})(?P<day_of_year>\d{{3}})T{_NAME_CLOCK_REGEX}",  # HLS.
    rf"^{_DATE_REGEX}_{_NAME_CLOCK_REGEX}_(?:(?:\d\d?_)?[\da-f]{{4}}_[13][AB]_|\d\d_[\da-f]{{4}}|ssc?\d)",  # Planet.
    rf"(?<!\d)(?P<year>\d\d)(?P<month>{'|'.join(_MONTHS)})(?P<day>\d\d){_NAME_CLOCK_REGEX}-[A-Z]\d[A-Z]",  # Maxar.
    rf"(?:^CAPELLA|_PHR1[AB]|_SPOT[67]|_PNEO\d)_\w*?_{_DATE_REGEX}{_NAME_CLOCK_REGEX}",
    rf"^{_DATE_REGEX}-{_NAME_CLOCK_REGEX}_UMBRA",
    # The Copernicus Browser names the search interval, which is an instant only if it is a single minute.
    rf"(?P<start>{_DATE_REGEX}-(?P<hour>\d\d)[_:](?P<minute>\d\d))_(?P=start)_",
)
# Text before a timestamp that makes it a processing time.
_PROCESSING_PREFIX_REGEX = (
    r"(?:(?<![a-z])(?:creat|process|generat|export|download|sav|modifi)(?:ed?|ion|ing)?(?:[-_ ](?:at|on))?[-_ ]?"
    r"|_OPER_\w*_|_MSIL(?:1C|2A)_\d{8}_\w*_)$"
)
# Tag names in uppercase without separators, in order of precedence.
_ACQUISITION_TAGS = (
    *("SENSINGTIME", "ACQUISITIONDATETIME", "ACQUISITIONTIME", "ACQUISITIONSTARTTIME", "ACQUISITIONDATE", "ACQUIRED"),
    *("ZERODOPPLERSTARTTIME", "PRODUCTSTARTTIME", "DATATAKE1DATATAKESENSINGSTART", "DATETIME", "STARTDATETIME"),
)
_EARTH_ENGINE_TAG = "SYSTEMTIMESTART"  # In milliseconds since 1970.
_PLAUSIBLE_YEARS = range(1972, 2100)  # From Landsat 1. Other digit sequences are identifiers.


def parse_time(text: str | None) -> datetime | None:
    """Parse the first ISO 8601 timestamp in `text`, in basic or extended format.

    Returns:
        The time in UTC, which is assumed if there is no offset. None if `text` has no valid date with a time of day.
    """
    match = re.search(_TIMESTAMP_REGEX, text or "", re.I)
    return _convert_match(match) if match else None


def find_acquisition_time(names: Sequence[str], tags: Mapping[str, str], is_georeferenced: bool) -> datetime | None:
    """Find the acquisition time of a scene whose product metadata declares none.

    Args:
        names: the names of the scene's files and of the product that contains them, in order of precedence.
        tags: the raster's metadata tags, which take precedence over `names`.
        is_georeferenced: whether the raster is georeferenced. Otherwise its TIFF DateTime tag is ignored.

    Returns:
        The time in UTC, or None if there is only a date, an interval or a processing time.
    """
    tags = {re.sub(r"[\W_]", "", key).upper(): value for key, value in tags.items()}
    candidates = [parse_time(tags.get(key)) for key in _ACQUISITION_TAGS]
    if re.fullmatch(r"\d{12,13}", milliseconds := tags.get(_EARTH_ENGINE_TAG, "")):
        candidates.append(datetime.fromtimestamp(int(milliseconds) / 1000, timezone.utc))
    candidates += map(_parse_name_time, names)
    # TIFF DateTime is the time of saving if the software that saved the file has signed it.
    if is_georeferenced and "TIFFTAGSOFTWARE" not in tags:
        candidates.append(_parse_tiff_time(tags.get("TIFFTAGDATETIME"), names))
    # Midnight is how a date without a time of day, or the start of a composite, is written.
    return next((candidate for candidate in candidates if candidate and candidate.time() != time.min), None)


def _parse_name_time(name: str) -> datetime | None:
    for regex in _NAME_REGEXES:
        for match in re.finditer(regex, name, re.I):
            is_processing_time = re.search(_PROCESSING_PREFIX_REGEX, name[: match.start()], re.I)
            is_ambiguous = match[0][-1].isdecimal() and re.match(_AMBIGUOUS_OFFSET_REGEX, name[match.end() :], re.I)
            parsed = None if is_processing_time or is_ambiguous else _convert_match(match)
            if parsed and parsed.year in _PLAUSIBLE_YEARS:
                return parsed
    return None


def _parse_tiff_time(text: str | None, names: Sequence[str]) -> datetime | None:
    """Parse a TIFF DateTime tag. Return None if the first date in `names` shows that it is a processing time."""
    parsed, name_date = parse_time(text), re.search(r"(?<!\d)(?:19|20)\d\d-?[01]\d-?[0-3]\d", " ".join(names))
    if parsed and name_date and name_date[0].replace("-", "") != f"{parsed:%Y%m%d}":
        return None
    return parsed


def _convert_match(match: re.Match[str]) -> datetime | None:
    """Return the UTC time that the named groups of `match` describe, or None if a value is out of range."""
    groups = match.groupdict(default="")

    def get_number(name: str) -> int:
        return int(groups.get(name) or 0)

    year = get_number("year") + (2000 if len(groups["year"]) == 2 else 0)
    month = groups.get("month", "1")
    microsecond = int(f"{groups.get('fraction', ''):0<6.6}")
    offset = timedelta(hours=get_number("offset_hours"), minutes=get_number("offset_minutes"))
    try:
        parsed = datetime(
            year,
            int(month) if month.isdecimal() else _MONTHS.index(month.upper()) + 1,
            int(groups.get("day", 1)),
            get_number("hour"),
            get_number("minute"),
            get_number("second"),
            microsecond,
            timezone(-offset if groups.get("sign") == "-" else offset),
        ) + timedelta(days=int(groups.get("day_of_year", 1)) - 1)
        return parsed.astimezone(timezone.utc) if parsed.year == year else None
    except (OverflowError, ValueError):
        return None

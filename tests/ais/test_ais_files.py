"""Tests that every form of an AIS file gives the same match, or a message that names the file and the cause."""

import bz2
import gzip
import lzma
import zipfile
from functools import reduce
from operator import xor

import duckdb
import pytest
import zstandard
from ais_reports import MMSI, TIME, get_outcomes, make_scene, make_track, run_stages, write_reports
from pyais import encode_dict

from kcpnet import KCPNetError

DMA = (
    "# Timestamp,Type of mobile,MMSI,Latitude,Longitude,Navigational status,ROT,SOG,COG,Heading,IMO,Callsign,Name,"
    "Ship type,Cargo type,Width,Length,Type of position fixing device,Draught,Destination,ETA,Data source type,"
    "A,B,C,D\n"
    f"04/03/2026 05:30:04,Class A,{MMSI},55.0,11.0,At anchor,,0.0,,181,Unknown,OX,ANNA,Tanker,,20,100,GPS,,,,AIS,"
    "50,50,10,10\n"
)
OLD_MARINECADASTRE = (
    "MMSI,BaseDateTime,LAT,LON,SOG,COG,Heading,VesselName,IMO,CallSign,VesselType,Status,Length,Width,Draft,Cargo,"
    f"TransceiverClass\n{MMSI},2026-03-04T05:30:04,55.0,11.0,0.0,360.0,181.0,ANNA,,OX,80,1,100,20,,,A\n"
)
NEW_MARINECADASTRE = (
    "mmsi,base_date_time,longitude,latitude,sog,cog,heading,vessel_name,imo,call_sign,vessel_type,status,length,width,"
    f"draft,cargo,transceiver\n{MMSI},2026-03-04 05:30:04,11.0,55.0,0.0,,181,ANNA,,OX,84,1,100,20,,,A\n"
)
UNIX_TIME = int(TIME.timestamp()) + 4
EXPECTED_FIELDS = {"mmsi": MMSI, "ais_name": "ANNA", "ais_type": "Tanker", "ais_length_m": 100}
EXPECTED_FIELDS |= {"ais_distance_m": 0, "ais_time_gap_s": 4, "bow_heading_deg": 180}


def add_checksum(text):
    return f"{text}*{reduce(xor, text.encode()):02X}"


def make_nmea(template):
    """Return a log whose static message, of two sentences, follows the position."""
    position = {"type": 1, "mmsi": MMSI, "lon": 11, "lat": 55, "speed": 0, "course": 360, "heading": 181}
    static = {"type": 5, "mmsi": MMSI, "shipname": "ANNA", "ship_type": 80, "to_bow": 50, "to_stern": 50}
    sentences = [*encode_dict(position), *encode_dict(static)]
    return "".join(template.format(sentence) + "\r\n" for sentence in sentences).encode()


def match_file(path, **arguments):
    run = run_stages([make_scene([(0, 0)])], ais=path, **arguments)
    return run.scenes[0].detections[0], run.summary[0]


CONTENTS = {
    "dma": DMA.encode(),
    "old_marinecadastre": OLD_MARINECADASTRE.encode(),
    "new_marinecadastre_zstd": zstandard.compress(NEW_MARINECADASTRE.encode()),
    "gzip": gzip.compress(DMA.encode()),
    "bzip2": bz2.compress(DMA.encode()),
    "xz": lzma.compress(DMA.encode()),
    "bom_and_crlf": DMA.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16_and_tabs": DMA.replace(",", "\t").encode("utf-16"),
    "decimal_comma": DMA.replace(",", ";").replace(".", ",").encode(),
    "spaces_and_empty_lines": f"\n{DMA.replace(',', ', ')}\n".encode(),
    "latin1": DMA.replace("OX", "ØX").encode("latin-1"),
    "mixed_line_ends": (DMA.replace("\n", "\r\n", 1) + DMA.partition("\n")[2]).encode(),
    "unbalanced_quote": DMA.replace("OX", '"OX').encode(),
    "utc_offset": NEW_MARINECADASTRE.replace(" 05:30:04", "T07:30:04+02:00").encode(),
    "unix_milliseconds": NEW_MARINECADASTRE.replace("2026-03-04 05:30:04", f"{UNIX_TIME}000").encode(),
    "tag_block": make_nmea(f"\\{add_checksum(f's:2190047,c:{UNIX_TIME}')}\\{{}}"),
    "gatehouse_gzip": gzip.compress(make_nmea(f"${add_checksum('PGHP,1,2026,3,4,5,30,4,0,219,,2190047,1,00')}\n{{}}")),
    "time_prefix": make_nmea("2026-03-04 05:30:04 {}"),
    "time_suffix": make_nmea(f"{{}},r003669945,{UNIX_TIME}"),
}


@pytest.mark.parametrize("name", CONTENTS)
def test_text_formats_give_same_match(tmp_path, name):
    (path := tmp_path / "it's [a] day*.gz").write_bytes(CONTENTS[name])
    record, summary = match_file(path)
    assert record.items() >= EXPECTED_FIELDS.items()
    assert summary.endswith("skipped 0 rows")


@pytest.mark.parametrize(
    "selection",
    ["*", "* EXCLUDE (longitude, latitude), format('POINT ({} {})', longitude, latitude)::GEOMETRY geometry"],
)
def test_parquet_in_subdirectory(tmp_path, selection):
    (csv_path := tmp_path / "README.csv").write_text(NEW_MARINECADASTRE)
    (tmp_path / "2026").mkdir()
    duckdb.execute(f"COPY (SELECT {selection} FROM '{csv_path}') TO '{tmp_path}/2026/day.parquet'")
    assert match_file(tmp_path)[0].items() >= EXPECTED_FIELDS.items()


def test_zip_members_are_combined(tmp_path):
    with zipfile.ZipFile(tmp_path / "day.zip", "w") as archive:
        archive.writestr("README.txt", "Columns")
        archive.writestr("positions.csv", f"mmsi,time,lon,lat,heading\n{MMSI},{UNIX_TIME},11,55,181\n")
        archive.writestr("day/earlier.csv.gz", gzip.compress(DMA.replace("05:30:04", "05:10:00").encode()))
    assert match_file(tmp_path / "day.zip")[0].items() >= EXPECTED_FIELDS.items()


def test_column_mapping(tmp_path, caplog):
    (path := tmp_path / "day.csv").write_text(DMA.replace("MMSI", "Vessel ID").replace("Latitude", "y"))
    with pytest.raises(KCPNetError, match=r"day\.csv: has no column for mmsi, latitude .* --ais-columns mmsi=COLUMN"):
        match_file(path)
    record, _ = match_file(path, ais_columns={"mmsi": "vessel_id", "latitude": "Y", "speed": "knots"})
    assert record.items() >= EXPECTED_FIELDS.items()
    assert "no AIS file has a column named 'knots'" in caplog.text
    with pytest.raises(KCPNetError, match="'id' is not one of the fields mmsi, time"):
        match_file(path, ais_columns={"id": "vessel_id"})


def test_unavailable_values_are_unknown_and_invalid_rows_are_counted(tmp_path):
    unavailable = {"sog": 102.3, "cog": 360, "heading": 511, "length": 0, "name": "@@@", "ship_type": 0}
    (row,) = make_track(MMSI, (0, 0), seconds=[-30], **unavailable)
    changes = [{"lon": 181, "lat": 91}, {"lon": 0, "lat": 0}, {"lat": "nan"}, {"mmsi": 0}, {"time": "2026-03-04"}]
    path = write_reports(tmp_path / "day.csv", [row, *(row | change for change in changes)])
    path.write_bytes(path.read_bytes() + b"219000002,2026-03")
    record, summary = match_file(path)
    assert record["ais_distance_m"] == 0
    assert not record.keys() & {"ais_name", "ais_type", "ais_length_m", "bow_heading_deg"}
    assert summary == (
        "AIS: read 1 reports, and skipped 6 rows "
        "(1 malformed, 1 with no valid MMSI, 3 with no valid position, 1 with no valid time)"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"day.csv" + bytes(505) + DMA.encode(), "is not CSV, Parquet or NMEA"),
        (gzip.compress(DMA.encode())[:-20], "is not a readable AIS file"),
        (b"PAR1 truncated", "is not a readable AIS file"),
        (OLD_MARINECADASTRE.replace("2026-03-04T", "03/24/2026 ").encode(), "the time '03/24/2026 05:30:04'"),
        (make_nmea("{}"), "has no timestamp"),
    ],
)
def test_unusable_file_is_named(tmp_path, content, message):
    (path := tmp_path / "day.csv").write_bytes(content)
    with pytest.raises(KCPNetError, match=rf"day\.csv.*{message}"):
        match_file(path)


def test_file_without_rows_covers_nothing(tmp_path):
    (path := tmp_path / "day.csv").write_text(DMA.partition("\n")[0])
    (scene,) = run_stages([make_scene([(0, 0)])], ais=path).scenes
    assert get_outcomes(scene) == ["no_coverage"]
    assert scene.fields["ais"]["warning"].endswith("the files have no valid reports")

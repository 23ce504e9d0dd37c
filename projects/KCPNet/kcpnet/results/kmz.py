"""Serialization of a run's layers as KMZ, for Google Earth."""

import html
import io
import re
import zipfile
from typing import Any

import shapely
from lxml import etree
from lxml.builder import E

from ..utils.export_formats import SEARCHED_AREAS_LAYER, SHIPS_LAYER
from .layers import Layer
from .schema import Row

_NAMESPACE = "http://www.opengis.net/kml/2.2"
_SHIP_COLOR, _AREA_COLOR = "ff00d7ff", "ffffffff"  # Alpha, blue, green and red.
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _to_xml_text(value: object) -> str:
    return _INVALID_XML_PATTERN.sub("\ufffd", str(value))


def _format_balloon(values: dict[str, str]) -> str:
    """Return an HTML table. `$` is escaped too, because Google Earth expands `$[name]` to unescaped text."""
    rows = "".join(f'<tr><th align="left">{key}</th><td>{html.escape(text)}</td></tr>' for key, text in values.items())
    return f"<table>{rows}</table>".replace("$", "&#36;")


def _build_style(layer_name: str) -> Any:
    color = _SHIP_COLOR if layer_name == SHIPS_LAYER else _AREA_COLOR
    return E.Style(
        E.LabelStyle(E.scale("0")),
        E.LineStyle(E.color(color), E.width("2")),
        E.PolyStyle(E.fill("0")),
        E.BalloonStyle(E.text("$[description]")),  # The default balloon would insert the name as HTML.
        id=layer_name,
    )


def _build_polygon(polygon: shapely.Polygon) -> Any:
    shell, *holes = (
        E.LinearRing(E.coordinates(" ".join(f"{x:.7f},{y:.7f}" for x, y in shapely.get_coordinates(ring).tolist())))
        for ring in shapely.get_rings(polygon)
    )
    return E.Polygon(E.tessellate("1"), E.outerBoundaryIs(shell), *map(E.innerBoundaryIs, holes))


def _build_placemark(layer_name: str, layer: Layer, row: Row, geometry: shapely.Geometry | None) -> Any:
    values = {name: _to_xml_text(row[name]) for name, *_ in layer.columns if row.get(name) is not None}
    shapes = list(map(_build_polygon, shapely.get_parts(geometry)))
    if "longitude" in values and "latitude" in values:  # Its icon is visible at any zoom level.
        shapes.append(E.Point(E.coordinates(f"{row['longitude']:.7f},{row['latitude']:.7f}")))
    return E.Placemark(
        E.name(values.get("name") or values.get("ais_name") or values.get("class", "")),
        E.visibility(str(int(layer_name != SEARCHED_AREAS_LAYER))),
        E.description(_format_balloon(values)),
        *([E.TimeStamp(E.when(values["time"]))] if "time" in values else []),
        E.styleUrl(f"#{layer_name}"),
        E.ExtendedData(*(E.Data(E.value(text), name=key) for key, text in values.items())),
        *([E.MultiGeometry(*shapes)] if shapes else []),
    )


def encode_kmz(layers: dict[str, Layer], title: str) -> bytes:
    """Return a KMZ archive with one `Folder` per layer. Each placemark is compressed as soon as it is built."""
    buffer, member = io.BytesIO(), zipfile.ZipInfo("doc.kml")  # Its constant date makes the output reproducible.
    member.compress_type = zipfile.ZIP_DEFLATED
    with (
        zipfile.ZipFile(buffer, "w") as archive,
        archive.open(member, "w") as file,
        etree.xmlfile(file, encoding="UTF-8") as writer,
    ):
        writer.write_declaration()
        with writer.element("kml", xmlns=_NAMESPACE), writer.element("Document"):
            writer.write(E.name(_to_xml_text(title)), *map(_build_style, layers))
            for name, layer in layers.items():
                with writer.element("Folder"):
                    writer.write(E.name(name))
                    for row, geometry in zip(layer.rows, layer.geometries, strict=True):
                        writer.write(_build_placemark(name, layer, row, geometry))
    return buffer.getvalue()

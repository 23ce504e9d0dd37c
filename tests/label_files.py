"""Label file builders, and one rotated ship encoded in each annotation format as that format's tools write it."""

import base64
import io
import json
import math

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

IMAGE_WIDTH = 120
IMAGE_HEIGHT = 90
CENTER_X = 70
CENTER_Y = 40
LENGTH = 60
BEAM = 14
CLOCKWISE_DEGREES = 25
CLOCKWISE_RADIANS = math.radians(CLOCKWISE_DEGREES)
ROTATED_BOX = [CENTER_X, CENTER_Y, LENGTH, BEAM, -CLOCKWISE_DEGREES]  # Detectron2's angles are counterclockwise.
CORNERS = cv2.boxPoints(((CENTER_X, CENTER_Y), (LENGTH, BEAM), CLOCKWISE_DEGREES)).astype(float).round(3)
FLAT_CORNERS = CORNERS.ravel().tolist()
BOUNDING_BOX = [*CORNERS.min(axis=0), *CORNERS.max(axis=0)]
UNROTATED_BOX = [CENTER_X - LENGTH / 2, CENTER_Y - BEAM / 2, CENTER_X + LENGTH / 2, CENTER_Y + BEAM / 2]
YOLO_ROW = "0 0.5 0.5 0.2 0.1\n"  # An axis-aligned box in YOLO format.


def write_file(path, content, encoding="utf-8"):
    """Write a string unchanged, or any other `content` as JSON, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
    return path


def write_image(path, size=(IMAGE_WIDTH, IMAGE_HEIGHT), level=30):
    """Write a grayscale image with the uniform gray `level`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).save(path)
    return path


def make_mask():
    """Return a uint8 mask of shape (IMAGE_HEIGHT, IMAGE_WIDTH) of the pixels whose centers are in `ROTATED_BOX`."""
    y, x = np.mgrid[:IMAGE_HEIGHT, :IMAGE_WIDTH] + 0.5 - np.array([CENTER_Y, CENTER_X])[:, None, None]
    cos, sin = math.cos(CLOCKWISE_RADIANS), math.sin(CLOCKWISE_RADIANS)
    return ((abs(x * cos + y * sin) < LENGTH / 2) & (abs(y * cos - x * sin) < BEAM / 2)).astype(np.uint8)


def make_xml_tags(**values):
    """Return one XML element per keyword argument, in order."""
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def make_bndbox_xml(box):
    x0, y0, x1, y1 = box
    return make_xml_tags(bndbox=make_xml_tags(xmin=x0, ymin=y0, xmax=x1, ymax=y1))


def make_attribute_xml(name, value):
    """Return an object attribute as CVAT writes it in a VOC export."""
    return make_xml_tags(attributes=make_xml_tags(attribute=make_xml_tags(name=name, value=value)))


def make_voc_xml(*shapes, name="ship"):
    """Return a VOC annotation with one object of class `name` for each XML fragment in `shapes`."""
    return make_xml_tags(annotation="".join(make_xml_tags(object=make_xml_tags(name=name) + shape) for shape in shapes))


def make_coco_json(filenames=("a.png",), category="ship", **fields):
    """Return a COCO dict in which each image has one annotation, with `fields` or a default `bbox`."""
    fields = fields or {"bbox": [10, 10, 20, 10]}
    return {
        "categories": [{"id": 7, "name": category}],
        "images": [{"id": 100 + index, "file_name": filename} for index, filename in enumerate(filenames)],
        "annotations": [
            {"id": index, "image_id": 100 + index, "category_id": 7, **fields} for index in range(len(filenames))
        ],
    }


def make_labelme_json(*shapes):
    """Return a LabelMe dict whose `imagePath` is outdated."""
    return {"version": "5.2.1", "shapes": [{"label": "ship", **shape} for shape in shapes], "imagePath": "..\\old.png"}


def _make_cvat_xml(shapes):
    image = f'<image id="0" name="a.png" width="{IMAGE_WIDTH}" height="{IMAGE_HEIGHT}">{shapes}</image>'
    return f"<annotations><version>1.1</version>{image}</annotations>"


def _make_corner_tags(suffixes):
    """Return `CORNERS` as the elements <x{suffix}> and <y{suffix}>."""
    return "".join(
        make_xml_tags(**{f"x{suffix}": x, f"y{suffix}": y}) for suffix, (x, y) in zip(suffixes, CORNERS, strict=True)
    )


def _encode_rle(mask):
    """Return the alternating background and foreground run lengths, in row-major order."""
    return np.diff([0, *np.flatnonzero(np.diff(mask.ravel(), prepend=0)), mask.size]).tolist()


def _make_coco_mask_json(counts):
    return make_coco_json(segmentation={"size": [IMAGE_HEIGHT, IMAGE_WIDTH], "counts": counts})


def _make_airbus_csv():
    offsets = np.cumsum(_encode_rle(make_mask().T))
    runs = " ".join(f"{start + 1} {end - start}" for start, end in zip(offsets[::2], offsets[1::2], strict=False))
    return f"ImageId,EncodedPixels\na.png,{runs}\n"


def _make_cropped_mask():
    left, top, width, height = cv2.boundingRect(make_mask())
    return left, top, make_mask()[top : top + height, left : left + width]


def _make_labelme_mask_json():
    left, top, mask = _make_cropped_mask()
    png = io.BytesIO()
    Image.fromarray(mask).save(png, "PNG")
    points = [[left, top], [left + mask.shape[1] - 1, top + mask.shape[0] - 1]]
    return make_labelme_json(
        {"shape_type": "mask", "points": points, "mask": base64.b64encode(png.getvalue()).decode()}
    )


def _make_cvat_mask_xml():
    left, top, mask = _make_cropped_mask()
    height, width = mask.shape
    rle = ", ".join(map(str, _encode_rle(mask)))
    return _make_cvat_xml(
        f'<mask label="ship" rle="{rle}" left="{left}" top="{top}" width="{width}" height="{height}"/>'
    )


_POINT_STRINGS = [f"{x},{y}" for x, y in CORNERS]
_MBOX_XML = make_xml_tags(mbox_cx=CENTER_X, mbox_cy=CENTER_Y, mbox_w=LENGTH, mbox_h=BEAM, mbox_ang=CLOCKWISE_RADIANS)
_HRSC_OBJECT_XML = make_xml_tags(HRSC_Object=make_xml_tags(Class_ID=100000007) + _MBOX_XML)
_CVAT_POLYGON_ATTRIBUTES = f'label="ship" points="{";".join(_POINT_STRINGS)}"'
_CVAT_BOX_ATTRIBUTES = 'label="ship" xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*UNROTATED_BOX)

# The XML fragment for `ROTATED_BOX` in each VOC extension.
VOC_SHAPES = {
    "roLabelImg": make_xml_tags(
        robndbox=make_xml_tags(cx=CENTER_X, cy=CENTER_Y, w=BEAM, h=LENGTH, angle=CLOCKWISE_RADIANS + math.pi / 2)
    ),
    "RSDD-SAR": make_xml_tags(
        robndbox=make_xml_tags(cx=CENTER_X, cy=CENTER_Y, h=LENGTH, w=BEAM, angle=CLOCKWISE_RADIANS)
    ),
    "SSDD corners": make_xml_tags(rotated_bndbox=_make_corner_tags("1234")),
    "SSDD angle": make_xml_tags(
        rotated_bndbox=make_xml_tags(
            rotated_bbox_cx=CENTER_X,
            rotated_bbox_cy=CENTER_Y,
            rotated_bbox_w=BEAM,
            rotated_bbox_h=LENGTH,
            rotated_bbox_theta=CLOCKWISE_DEGREES + 90,
        )
    ),
    "SSDD polygon": make_xml_tags(
        segm=make_xml_tags(**{f"point{number}": point for number, point in enumerate(_POINT_STRINGS, 1)})
    ),
    "corners in bndbox": make_xml_tags(bndbox=_make_corner_tags("0123")),
    "ShipRSImageNet": make_bndbox_xml(BOUNDING_BOX)
    + make_xml_tags(rotated_box=make_xml_tags(cx=1, cy=1, rot=3), polygon=_make_corner_tags("1234")),
    "DIOR-R": make_xml_tags(
        angle=25, robndbox=_make_corner_tags(["_left_top", "_right_top", "_right_bottom", "_left_bottom"])
    ),
    "FAIR1M": make_xml_tags(
        points="".join(make_xml_tags(point=point) for point in [*_POINT_STRINGS, _POINT_STRINGS[0]])
    ),
    "LabelMe pt": make_xml_tags(polygon="".join(make_xml_tags(pt=make_xml_tags(x=x, y=y)) for x, y in CORNERS)),
    "polygon text": make_bndbox_xml(BOUNDING_BOX) + make_xml_tags(polygon=" ".join(_POINT_STRINGS)),
    "HRSC mbox": _MBOX_XML,
    "CVAT": make_bndbox_xml(UNROTATED_BOX) + make_attribute_xml("rotation", CLOCKWISE_DEGREES),
}

# The (filename, content) of label files that annotate a.png with `ROTATED_BOX`.
ROTATED_LABEL_FILES = {f"VOC: {name}": ("a.xml", make_voc_xml(shape)) for name, shape in VOC_SHAPES.items()} | {
    "VOC uppercase": ("A.XML", make_voc_xml(VOC_SHAPES["roLabelImg"]).upper().replace("SHIP", "ship")),
    "HRSC2016": ("a.xml", make_xml_tags(HRSC_Image=make_xml_tags(HRSC_Objects=_HRSC_OBJECT_XML))),
    "DOTA": ("labelTxt/a.txt", f"imagesource:GoogleEarth\r\ngsd:null\r\n{' '.join(map(str, FLAT_CORNERS))} ship 1\r\n"),
    "DOTA with commas": ("a.txt", f"{', '.join(map(str, FLAT_CORNERS))}, ship"),
    "YOLO-OBB": ("A.TXT", "0 " + " ".join(map(str, (CORNERS / [IMAGE_WIDTH, IMAGE_HEIGHT]).ravel()))),
    "COCO polygon": ("x.json", make_coco_json(segmentation=[FLAT_CORNERS])),
    "COCO multipart polygon": ("x.json", make_coco_json(bbox=[], segmentation=[FLAT_CORNERS[:6], FLAT_CORNERS[2:]])),
    "COCO from CVAT": (
        "x.JSON",
        make_coco_json(bbox=[*UNROTATED_BOX[:2], LENGTH, BEAM], attributes={"rotation": CLOCKWISE_DEGREES}),
    ),
    "COCO XYXY_ABS": ("x.json", make_coco_json(bbox=UNROTATED_BOX, bbox_mode=0, rotation=CLOCKWISE_DEGREES)),
    "LabelMe polygon": ("a.json", make_labelme_json({"points": CORNERS.tolist()})),
    "LabelMe rotated rectangle": ("a.json", make_labelme_json({"shape_type": "rectangle", "points": CORNERS.tolist()})),
    "LabelMe group": (
        "a.json",
        make_labelme_json(*({"points": points.tolist(), "group_id": 0} for points in (CORNERS[:3], CORNERS[1:]))),
    ),
    "CVAT box": ("annotations.xml", _make_cvat_xml(f'<box {_CVAT_BOX_ATTRIBUTES} rotation="{CLOCKWISE_DEGREES}"/>')),
    "CVAT polygon": ("annotations.xml", _make_cvat_xml(f"<polygon {_CVAT_POLYGON_ATTRIBUTES}/>")),
    "CVAT polygon with keypoint": (
        "annotations.xml",
        _make_cvat_xml(f'<polygon {_CVAT_POLYGON_ATTRIBUTES} group_id="1"/><points label="bow" group_id="1"/>'),
    ),
}

# The (filename, content) of label files that annotate a.png with `make_mask()`.
MASK_LABEL_FILES = {
    "COCO RLE": ("x.json", _make_coco_mask_json(_encode_rle(make_mask().T))),
    "COCO compressed RLE": (
        "x.json",
        _make_coco_mask_json(coco_mask.encode(np.asfortranarray(make_mask()))["counts"].decode()),
    ),
    "Airbus": ("ships.CSV", _make_airbus_csv()),
    "LabelMe": ("a.json", _make_labelme_mask_json()),
    "CVAT": ("annotations.xml", _make_cvat_mask_xml()),
}

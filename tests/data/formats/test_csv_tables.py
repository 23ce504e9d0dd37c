"""Tests for box tables and Airbus tables, as spreadsheets, pandas and NumPy save them."""

import pytest
from label_files import write_file, write_image

from kcpnet.data import load_dataset
from kcpnet.data.box_lists import read_box_list, read_boxes
from kcpnet.errors import DatasetError

BOX_TABLES = {
    "BOM and CRLF": "\ufeffx0,y0,x1,y1\r\n1.5,2,20,30\r\n",
    "CR": "x0,y0,x1,y1\r1.5,2,20,30\r",
    "semicolons with decimal commas": "1,5;2,0;20,0;30,0\n",
    "tabs with decimal commas": "x0\ty0\tx1\ty1\n1,5\t2\t20\t30\n",
    "sep line without header": "sep=;\n1,5;2;20;30\n",
    "NumPy header": "# x0 y0 x1 y1\n1.5e+00 2.0e+00 2.0e+01 3.0e+01\n",
    "comment that mentions the columns": "# boxes (x0, y0, x1, y1)\n1.5,2,20,30\n",
    "index column named #": "#,x0,y0,x1,y1\n1,1.5,2,20,30\n",
    "title": "Ships, 2024\n\nx0;y0;x1;y1\n1,5;2;20;30\n",
    "line break in header": 'x0,y0,"ship\nname",x1,y1\n1.5,2,a,20,30\n',
    "padded quoted cells": '"x0" , "y0" , "x1" , "y1"\n"1.5" , "2" , "20" , "30"\n',
}
AIRBUS_TABLES = {
    "BOM and CRLF": "\ufeffImageId,EncodedPixels\r\na.png,1 5 91 5\r\n",
    "sep line": "sep=;\nImageId;EncodedPixels\na.png;1 5 91 5\n;\n",
    "tabs": "encoded_pixels\timage_id\n1 5 91 5\ta.png\n",
    "pipes": "ImageId | EncodedPixels\na.png | 1 5 91 5\n",
    "title and index column": 'Exported 2024 01 05\n"","ImageId","EncodedPixels"\n"1","a.png","1 5 91 5"\n',
}


@pytest.mark.parametrize("variant", BOX_TABLES)
def test_box_table_dialects_yield_identical_boxes(tmp_path, variant):
    assert read_boxes(write_file(tmp_path / "boxes.csv", BOX_TABLES[variant])).tolist() == [[1.5, 2, 20, 30]]


@pytest.mark.parametrize("variant", AIRBUS_TABLES)
def test_airbus_table_dialects_yield_identical_boxes(tmp_path, variant):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "ships.csv", AIRBUS_TABLES[variant])
    assert load_dataset(tmp_path).get_samples("train")[0].boxes.tolist() == [[0, 0, 2, 5]]


def test_row_starting_with_hash_is_not_comment(tmp_path):
    path = write_file(tmp_path / "boxes.csv", "# made in 2024\nid,x0,y0,x1,y1\n#1,1,1,20,20\n#2,5,5,30,30\n")
    assert read_boxes(path).tolist() == [[1, 1, 20, 20], [5, 5, 30, 30]]


def test_whitespace_in_class_names_is_normalized(tmp_path):
    text = 'sep=;\nclass;note;x0;y0;x1;y1\n"harbor\ntug ";;1,5;1;20;20\n rig;;5;5;30;30\n'
    boxes = read_box_list(write_file(tmp_path / "boxes.csv", text)).boxes
    expected = [("harbor tug", [1.5, 1, 20, 20]), ("rig", [5, 5, 30, 30])]
    assert [(box.class_name, box.corners) for box in boxes] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,1,20,20\n#N/A,5,30,30", "line 2 is not x0"),
        ("x,y,width,height\n1,1,20,20", "line 1 is not x0"),
        ("x0 %,y0 %,x1 %,y1 %\n1,1,20,20", "line 1 is not x0"),
        ("id,x0,y0,x1,y1\na,1,1,9,9\nTotal,1,1,9,9", "line 3 is a summary row"),
        ("1,1,5,5\n" * 3 + "3,3,15,15", "line 4 is a summary row"),
        ("1e0,1e0,5e0,5e0\nx0,y0,x1,y1\n1,1,9,9", "line 1 has data above the header"),
        ("x0,y0,x1,y1\n1,5,2,20,30", "line 2 has more cells"),
        ("x0,y0,x1,y1,X0\n1,1,9,9,2", "'x0' more than once"),
        ('x0,y0,x1,y1,class\n1,1,9,9,"tug\n2,2,8,8,rig', "line 2 .*unclosed quote"),
        ('x0,y0,x1,y1,class\n1,1,9,9,"tug\n2,2,8,8,"rig"', "line 2 .*unclosed quote"),
        ("1\t1\t1,200\t50", "thousands"),
    ],
)
def test_read_boxes_rejects_ambiguous_table(tmp_path, text, message):
    with pytest.raises(DatasetError, match=rf"boxes\.csv: .*{message}"):
        read_boxes(write_file(tmp_path / "boxes.csv", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ImageId,EncodedPixels\na.png,1,5", "line 2 has more cells"),
        ("ImageId,EncodedPixels\n,1 5", "line 2 has no ImageId"),
        ("ImageId:EncodedPixels\na.png:1 5", "header must contain"),
        ('ImageId,EncodedPixels\na.png,"1 5', "line 2"),
    ],
)
def test_load_rejects_malformed_airbus_table(tmp_path, text, message):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "ships.csv", text)
    with pytest.raises(DatasetError, match=rf"ships\.csv: .*{message}"):
        load_dataset(tmp_path)

"""Tests that the manual's Python examples run, that its commands are valid, and that its links resolve."""

import json
import re
import shlex
import shutil
import zipfile
from functools import partial

import pytest
import timm
from conftest import ROOT
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer
from PIL import Image
from product_files import write_sentinel2, zip_product
from rasters import make_utm_grid, write_raster
from tiny import make_sea_image

from kcpnet import load_config
from kcpnet.cli import main
from kcpnet.cli.parser import parse_arguments

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("projects/KCPNet/kcpnet/weights/*.md")])


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def example_directory(scenes, tmp_path_factory):
    """A directory with the files that the examples name."""
    directory = tmp_path_factory.mktemp("manual")
    image = make_sea_image(128, 160, [(60, 70)])
    for name in ("image.png", "harbor.png", "foggy.jpg"):
        Image.fromarray(image).convert("RGB").save(directory / name)
    write_raster(directory / "scene.tif", image, **make_utm_grid(15))
    write_raster(directory / "harbor.tif", image.astype("uint16") * 10, ["B08"], **make_utm_grid(10))
    zip_product(write_sentinel2(directory), zipfile.ZIP_STORED).rename(directory / "product.zip")
    write_sentinel2(directory).rename(directory / "S2B_MSIL2A_….SAFE")
    ring = [[0, 30], [30, 30], [30, 60], [0, 60], [0, 30]]
    (directory / "harbor.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    shutil.copytree(scenes, directory / "ISDD")
    assert main(["export", "--out", str(directory / "ships.onnx")]) == 0
    assert main(["export", "--weights", "ship_types", "--out", str(directory / "types.onnx")]) == 0
    return directory


@pytest.mark.slow
@parametrize_pages([page for page in PAGES if read_code_blocks(page, "python")])
def test_python_examples_run(page, example_directory, monkeypatch):
    """A page's examples share their variables. Training loops and downloads are disabled."""
    monkeypatch.chdir(example_directory)
    monkeypatch.setattr(timm, "create_model", partial(create_untrained_model, timm.create_model))
    monkeypatch.setattr(DefaultTrainer, "train", lambda _: None)
    monkeypatch.setattr("kcpnet.cli.main", parse_arguments)
    for catalog in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(catalog, "data", dict(catalog.data))
    variables = {}
    for block in read_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), variables)


def create_untrained_model(create_model, *args, **kwargs):
    return create_model(*args, **kwargs | {"pretrained": False})


def iter_commands(page):
    """Yield the arguments of each `kcpnet` command in the page's shell examples, with variables expanded."""
    for block in read_code_blocks(page, "bash"):
        for name, value in re.findall(r'^(\w+)="(.*?)"$', block, re.M | re.S):
            block = re.sub(rf"\${name}\b", lambda _, value=value: value.replace("\n", " "), block)
        for line in re.findall(r"^ *kcpnet (.*)", block.replace("\\\n", " "), re.M):
            yield shlex.split(line, comments=True)


@parametrize_pages([page for page in PAGES if any(iter_commands(page))])
def test_commands_have_valid_options_and_config_keys(page):
    for arguments in iter_commands(page):
        _, args = parse_arguments(arguments)
        if hasattr(args, "opts"):
            load_config(getattr(args, "config_file", None) or "kcpnet_nano", args.opts)


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

"""Conversion between KCPNet datasets and entries of Detectron2's `DatasetCatalog`."""

from .loading import get_registered_bands, load_catalog
from .registration import register_dataset

__all__ = ["get_registered_bands", "load_catalog", "register_dataset"]

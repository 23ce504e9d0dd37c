"""Radiometric normalization and nodata handling."""

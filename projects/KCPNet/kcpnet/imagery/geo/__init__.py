"""Georeferencing and vector geometry."""

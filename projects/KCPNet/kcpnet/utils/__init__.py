"""Helpers that depend on no other part of the package: output files, progress bars, CSV and the allocator."""

"""Annotation format readers. Each returns a `ParsedDataset`, or None if the directory has no files in its format.

To add a format, write its reader in a new module and add one entry to `registry.ANNOTATION_FORMATS`.
"""

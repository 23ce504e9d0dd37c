"""File access and decoding: rasters, archives, HTTP, EXIF orientation and video."""

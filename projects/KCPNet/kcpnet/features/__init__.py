"""Tables of the native operators' outputs for boxes, datasets and detection results."""

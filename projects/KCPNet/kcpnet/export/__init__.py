"""Export of a model to one end-to-end ONNX file."""

"""The inference runtimes: ONNX Runtime and PyTorch."""

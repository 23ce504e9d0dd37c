"""Benchmarks of the native operators, the training step and detection.

The operator benchmarks depend only on PyTorch and NumPy, and use the reference libraries if those are installed.
"""

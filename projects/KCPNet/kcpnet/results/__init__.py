"""The output files of `kcpnet detect` and `kcpnet explain`."""

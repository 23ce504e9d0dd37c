"""Config keys, loading, validation and migration. It imports no submodule, because most of them import PyTorch."""

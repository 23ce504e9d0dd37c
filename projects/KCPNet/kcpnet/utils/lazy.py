"""Lazily imported package attributes.

`lazy_loader` does the same, but `kcpnet.ops` must be importable where PyTorch is the only installed dependency.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def make_lazy_getattr(package: str, attribute_modules: dict[str, str]) -> Callable[[str], Any]:
    """Create a module-level `__getattr__` that imports each attribute on first access.

    Args:
        package: the package's `__name__`.
        attribute_modules: the relative module that defines each attribute. If it is `.ATTRIBUTE`, the attribute is that
            submodule itself.
    """

    def get_attribute(name: str) -> Any:
        if name not in attribute_modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(attribute_modules[name], package)
        return module if attribute_modules[name] == f".{name}" else getattr(module, name)

    return get_attribute

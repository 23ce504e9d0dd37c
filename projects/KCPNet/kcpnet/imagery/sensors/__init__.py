"""The sensor registry.

Every module in this directory except `base` defines one sensor: a subclass of `base.Sensor` whose `name` is the module
name. Modules are discovered by listing the directory and imported on first use, so `kcpnet --help` can list the sensors
without importing NumPy.
"""

import importlib
import pkgutil
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Sensor


def list_sensor_names() -> tuple[str, ...]:
    """Return the sensor names in alphabetical order, without importing their modules."""
    return tuple(sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"))


@cache
def get_sensors() -> dict[str, "Sensor"]:
    """Return one shared instance of each sensor by name, in alphabetical order."""
    return {name: _load_sensor(name) for name in list_sensor_names()}


def _load_sensor(name: str) -> "Sensor":
    module = importlib.import_module(f"{__name__}.{name}")
    for value in vars(module).values():
        # `vars` excludes inherited names, and so the subclasses for individual instruments.
        if isinstance(value, type) and vars(value).get("name") == name:
            return value()
    raise ImportError(f"{module.__name__} must define a subclass of Sensor with name = {name!r}")

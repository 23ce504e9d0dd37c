"""KCPNet: ship detection in overhead imagery.

Attributes are imported on first use, so `kcpnet.ops` does not need Detectron2 and the command line starts quickly.
"""

from typing import TYPE_CHECKING

from .errors import KCPNetError
from .utils.lazy import make_lazy_getattr
from .utils.telemetry import disable_telemetry

if TYPE_CHECKING:
    from . import model_zoo
    from .data.catalog import register_dataset
    from .inference import Detector
    from .modeling import add_kcpnet_config, load_config

__all__ = ["Detector", "KCPNetError", "add_kcpnet_config", "load_config", "model_zoo", "register_dataset"]

disable_telemetry()  # Before any module of this package can import a dependency.

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "Detector": ".inference",
        # Through `modeling`, whose import registers the components that the config keys name.
        "add_kcpnet_config": ".modeling",
        "load_config": ".modeling",
        "register_dataset": ".data.catalog",
        "data": ".data",
        "model_zoo": ".model_zoo",
        "modeling": ".modeling",
        "ops": ".ops",
        "survey": ".survey",
    },
)

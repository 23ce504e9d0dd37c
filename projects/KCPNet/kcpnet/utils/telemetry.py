"""Disabling the network access that dependencies perform by default."""

import os

# Each library reads its variable once, when it is imported or first used.
_OPT_OUT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime stores a device ID and uploads usage events.
    "HF_HUB_DISABLE_TELEMETRY": "1",  # huggingface_hub adds usage data to timm's requests for pretrained weights.
    "HF_XET_TELEMETRY_ENABLED": "0",  # Its download backend uploads transfer statistics.
}


def disable_telemetry() -> None:
    """Set the opt-out environment variables that the user has not set. Child processes inherit them."""
    for name, value in _OPT_OUT_VARIABLES.items():
        if not os.environ.get(name):
            os.environ[name] = value
    # PROJ's requests for datum grids reveal a scene's location. They are disabled by default, but `conda activate` sets
    # PROJ_NETWORK=ON. PROJ also accepts YES, with which a conda user can enable them.
    if "CONDA_PREFIX" in os.environ and os.environ.get("PROJ_NETWORK") == "ON":
        os.environ["PROJ_NETWORK"] = "OFF"

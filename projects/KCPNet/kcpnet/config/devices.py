"""Selection of the device that a model runs on."""

import torch

from ..errors import ConfigError


def select_device(name: str | torch.device | None = None) -> str:
    """Return the canonical name of an available device.

    Args:
        name: a device such as "cpu", "cuda" or "cuda:1". None selects CUDA if it is available, and else the CPU.

    Raises:
        ConfigError: if `name` is invalid or this machine has no such device.
    """
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"there is no device {name!r}; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= device_count:
        raise ConfigError(f"the device is {name}, but PyTorch sees {device_count or 'no'} GPU of that type")
    return str(device)

"""The `kcpnet` command line.

`parser` defines every command's arguments without importing NumPy or PyTorch. Only the module in `commands` that
implements the requested command is imported.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import KCPNetError, format_error
from ..utils.memory import disable_malloc_trimming
from .parser import parse_arguments

# The dependencies that `pip install` may not provide, by module name.
_INSTALL_HINTS = {
    "detectron2": "Detectron2: conda install -c conda-forge detectron2",
    "cv2": "OpenCV: pip install opencv-python-headless",
}
_INTERRUPTED_EXIT_STATUS = 130


def _format_command_error(command: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (hint := _INSTALL_HINTS.get((error.name or "").partition(".")[0])):
        return f"kcpnet {command} needs {hint}"
    message = f"kcpnet {command}: error: {format_error(error)}"
    if isinstance(error, KCPNetError | OSError):
        return message
    return f"{message}\nCheck the options and input files. For a bug report, run it again with KCPNET_TRACEBACK=1."


def _configure_process() -> None:
    """Apply the process-wide settings that a library call must not make."""
    # Importing PyTorch creates many long-lived objects, which the garbage collector would traverse repeatedly.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    disable_malloc_trimming()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A filename need not be valid UTF-8.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `kcpnet` command.

    Args:
        argv: the command's name and arguments. By default they come from `sys.argv`, and the process is configured for
            running this one command.

    Returns:
        The exit status. Errors are printed to standard error, unless the environment sets KCPNET_TRACEBACK.
    """
    if argv is None:
        _configure_process()
    command, args = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        return import_module(f".commands.{command}", __name__).run_command(args) or 0
    except KeyboardInterrupt:
        if argv is not None:
            raise
        print(f"kcpnet {command}: interrupted", file=sys.stderr)
        return _INTERRUPTED_EXIT_STATUS
    except Exception as error:
        if os.environ.get("KCPNET_TRACEBACK"):
            raise
        print(_format_command_error(command, error), file=sys.stderr)
        return 1

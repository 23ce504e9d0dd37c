"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm


def create_progress_bar(title: str, **tqdm_options: Any) -> tqdm:
    """Create a progress bar that appears after one second, and updates every five seconds outside a terminal."""
    return tqdm(desc=title, leave=False, delay=1, mininterval=0.1 if sys.stderr.isatty() else 5, **tqdm_options)

"""Progress and error reporting for commands that process many files."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from ..errors import KCPNetError

T = TypeVar("T")


def iter_successful_results(
    command: str, results: Iterable[T | KCPNetError], total: int, title: str = "Images"
) -> Iterator[T]:
    """Yield the results that are not errors, and print the errors, so that one bad file does not stop the others.

    Args:
        command: the command's name, for the error messages.
        results: a result or an error for each file.
        total: the number of files. More than one shows a progress bar on a terminal.
        title: the progress bar's label.
    """
    failure_count = 0
    for result in tqdm(results, title, total, disable=None if total > 1 else True):
        if isinstance(result, KCPNetError):
            failure_count += 1
            tqdm.write(f"kcpnet {command}: error: {result}", sys.stderr)
        else:
            yield result
    if failure_count:
        print(f"kcpnet {command}: {failure_count} failed", file=sys.stderr)

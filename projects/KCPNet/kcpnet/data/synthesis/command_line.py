"""The command line that the tools for building training sets share."""

import argparse
from collections.abc import Callable
from pathlib import Path


class DatasetCommands:
    """A parser whose subcommands each write a new directory, `--out`."""

    def __init__(self, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(description=description)
        self._subparsers = self._parser.add_subparsers(required=True)

    def add_command(self, name: str, handler: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        """Add a subcommand whose help is the docstring of `handler`, and return its parser."""
        command = self._subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        command.add_argument("--out", type=Path, required=True, help="the output directory, which must not exist")
        command.set_defaults(handler=handler)
        return command

    def run_command(self) -> None:
        """Parse the command line, and run the selected subcommand."""
        args = self._parser.parse_args()
        if args.out.exists():
            self._parser.error(f"--out: {args.out} already exists")
        args.handler(args)


def add_generator_arguments(parser: argparse.ArgumentParser, default_count: int) -> None:
    """Add `--count`, `--seed` and `--processes`, the arguments of `write_generated_dataset`."""
    parser.add_argument("--count", type=int, default=default_count, help="scenes to generate (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    parser.add_argument("--processes", type=int, help="worker processes (default: one per core)")

"""`kcpnet report`."""

from argparse import Namespace

from ...survey import build_report
from ..run_summary import print_run_summary


def run_command(args: Namespace) -> None:
    """Write the tables and the HTML report of a result directory again."""
    options = {name: getattr(args, name) for name in ("ais", "ais_columns", "infrastructure", "export")}
    print_run_summary(build_report(args.directory, args.run, **options))

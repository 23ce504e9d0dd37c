"""`kcpnet ablate`."""

from argparse import Namespace

from ...jobs.ablation import run_ablation
from ..options import get_config_overrides


def run_command(args: Namespace) -> None:
    """Train each design with each seed, and print the table of results."""
    designs = list(dict.fromkeys(name.strip().lower() for name in args.designs.split(",")))
    overrides = get_config_overrides(args)
    print(run_ablation(args.data, args.config_file, overrides, designs, args.seeds, args.jobs, args.out, args.sensor))

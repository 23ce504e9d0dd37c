"""`kcpnet eval`."""

from argparse import Namespace

from ...engine import Cluster
from ...jobs import evaluate
from ..options import get_cluster_arguments, get_config_overrides


def run_command(args: Namespace) -> None:
    """Evaluate a model, and write the results to OUTPUT_DIR/eval."""
    option_values = {"MODEL.WEIGHTS": args.weights, "DATASETS.TEST": args.split, "OUTPUT_DIR": args.out}
    evaluate(
        args.data,
        args.config_file,
        get_config_overrides(args, option_values),
        sensor=args.sensor,
        features=args.features,
        skip_overlaps=args.skip_overlaps,
        conditions=args.condition or (),
        cluster=Cluster(*get_cluster_arguments(args)),
    )

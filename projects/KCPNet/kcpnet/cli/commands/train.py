"""`kcpnet train`."""

from argparse import Namespace

from ...engine import Cluster
from ...jobs import evaluate, train
from ..options import get_cluster_arguments, get_config_overrides


def run_command(args: Namespace) -> None:
    """Train a model in OUTPUT_DIR, or only evaluate one with --eval-only."""
    cluster = Cluster(*get_cluster_arguments(args))
    if args.eval_only:
        overrides = get_config_overrides(args, {"MODEL.WEIGHTS": args.init})
        evaluate(args.data, args.config_file, overrides, sensor=args.sensor, cluster=cluster)
        return
    train(
        args.data,
        args.config_file,
        get_config_overrides(args, {"DATASETS.BACKGROUND_DIR": args.scenery, "DATASETS.SHIP_FREE": args.ship_free}),
        sensor=args.sensor,
        resume=args.resume,
        init=args.init,
        overwrite=args.overwrite,
        cluster=cluster,
    )

"""`kcpnet explain`."""

from argparse import Namespace

from ...inference.detector import Detector
from ...results.explain import write_explanation
from ..options import get_detector_arguments


def run_command(args: Namespace) -> None:
    """Write the plots for one image, and print their paths."""
    for path in write_explanation(Detector(**get_detector_arguments(args)), args.image, args.out):
        print(path)

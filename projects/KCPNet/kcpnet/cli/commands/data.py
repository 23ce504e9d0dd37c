"""`kcpnet data`."""

from argparse import Namespace

from ...data.audit.contact_sheet import write_contact_sheet
from ...data.audit.leakage import find_split_leakage
from ...data.audit.summary import format_summary_table, plot_statistics
from ...data.loading import load_dataset
from ...utils.files import write_output
from .. import options


def run_command(args: Namespace) -> None:
    """Decode and validate a dataset, and write report.txt, statistics.png and samples.png."""
    dataset = load_dataset(args.dataset, options.get_read_options(args), annotation_format=args.format, decode=True)
    leaked_pairs = find_split_leakage(dataset)
    lines = [format_summary_table(dataset), "", *(f"Note: {note}" for note in dataset.notes)]
    lines.append(f"{len(leaked_pairs)} pairs of images repeat or overlap across splits{':' if leaked_pairs else ''}")
    lines += [
        f"  {pair.splits[1]} {pair.second.path.name} and {pair.splits[0]} {pair.first.path.name}: "
        f"{pair.overlap_fraction:.0%}"
        for pair in leaked_pairs
    ]
    report_path = write_output(args.out / "report.txt", "\n".join(lines) + "\n")
    statistics_path = plot_statistics(dataset, args.out / "statistics.png")
    samples_path = write_contact_sheet(dataset, args.out / "samples.png")
    print(*lines, f"Wrote {report_path}, {statistics_path} and {samples_path}", sep="\n")

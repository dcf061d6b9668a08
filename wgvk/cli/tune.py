"""Time the schedules of a model's products on this adapter, and keep the fastest for later runs."""

import argparse

from wgvk.cli import options
from wgvk.cli.output import print_json
from wgvk.gpu.tunings import tunings_path
from wgvk.terminal import printable
from wgvk.tuning import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--candidates", type=int, default=12, help="for each product (default: 12)")


def run(arguments: argparse.Namespace) -> None:
    model = options.load_model(arguments)
    tuned, path = tune(model, arguments.candidates), str(tunings_path(model.context.adapter))
    if arguments.json:
        print_json({**tuned._asdict(), "file": path})
    else:
        print(f"{tuned.improved} of {tuned.problems} products have a faster schedule.")
        before = f", and took {tuned.default_ms:.3f} ms" if tuned.improved else ""
        print(f"A call takes {tuned.tuned_ms:.3f} ms{before}.")
        print(f"The schedules are in {printable(path)}")

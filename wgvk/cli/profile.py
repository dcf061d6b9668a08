"""Time a model, and each of its kernels. Without inputs, it makes some up."""

import argparse
import json

from wgvk.cli import options
from wgvk.cli.arrays import read_arguments
from wgvk.cli.output import print_json, refuse_overwriting
from wgvk.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    parser.add_argument("--trace", metavar="FILE.json", help="also write a trace for Perfetto")


def run(arguments: argparse.Namespace) -> None:
    refuse_overwriting(arguments, arguments.trace)
    model = options.load_model(arguments)
    profile = model.profile(
        **read_arguments(model.program, arguments.inputs) if arguments.inputs else {}
    )
    if arguments.trace is not None:
        with replacing(arguments.trace) as temporary:
            temporary.write_text(json.dumps(profile.trace()))
    if arguments.json:
        print_json(profile.as_dict())
    else:
        print(profile)

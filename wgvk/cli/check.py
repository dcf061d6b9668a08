"""Test the default adapter against NumPy, measure it, and print a report for a bug report."""

import argparse
import platform
from collections import Counter

import wgvk
from wgvk.cli.output import print_json
from wgvk.gpu.context import get_context
from wgvk.gpu.probe import recall_flops
from wgvk.progress import tracked
from wgvk.self_test.cases import cases
from wgvk.self_test.runs import gigabytes_per_second, gigaflops, run_case
from wgvk.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> bool:
    context = get_context()
    outcomes = [run_case(case, context) for case in tracked(list(cases()), "Testing")]
    counts, info = Counter(x.verdict for x in outcomes), context.adapter.info
    facts = {
        "wgvk": wgvk.__version__,
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "adapter": f"{context.name} ({context.traits.adapter_class})",
        "driver": f"{info['vendor']} {info['description']}",
        "features": ", ".join(sorted(context.traits.features)),
        "peak_gflops": round(recall_flops(context.device, measures_again=True) / 1e9, 1),
        "gemm_gflops": round(gigaflops(context), 1),
        "bandwidth_gb_per_s": round(gigabytes_per_second(context), 1),
    }
    if arguments.json:
        print_json(
            facts | {"passed": not counts["failed"], "cases": [x._asdict() for x in outcomes]}
        )
    else:
        lines = [f"{name:20}{fact}" for name, fact in facts.items()]
        lines += [f"{x.verdict:20}{x.name}: {x.detail}" for x in outcomes if x.verdict != "passed"]
        lines.append(", ".join(f"{counts[x]} {x}" for x in ("passed", "failed", "skipped")))
        print(printable("\n".join(lines)))
    return not counts["failed"]

"""List the Vulkan adapters, with their features and limits."""

import argparse
import json

from rich.console import Console
from rich.table import Table

from wgvk.gpu.adapter import HIDDEN_DRIVERS, class_of, find_adapter, list_adapters

# The others concern drawing; --json has them all.
_FEATURE_WORDS = ("shader-f", "shader-i", "subgroup", "timestamp", "immediates", "mappable")
_LIMIT_WORDS = ("compute", "storage", "buffer-size", "dimension-2d", "dimension-3d")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(arguments: argparse.Namespace) -> None:
    chosen = dict(find_adapter(None).info)
    adapters = list_adapters()
    default = [dict(adapter.info) for adapter in adapters].index(chosen)
    rows = [
        {
            "number": number,
            "name": adapter.info["device"],
            "class": str(class_of(adapter)),
            "driver": f"{adapter.info['vendor']} {adapter.info['description']}",
            "default": number == default,
            "features": sorted(adapter.features),
            "limits": dict(adapter.limits),
        }
        for number, adapter in enumerate(adapters)
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    console = Console(markup=False, highlight=False)
    for row in rows:
        mark = ", the default" if row["default"] else ""
        console.print(f"{row['number']}: {row['name']} ({row['class']}{mark})", style="bold")
        table = Table(box=None, show_header=False)
        table.add_row("driver", row["driver"])
        features = (name for name in row["features"] if name.startswith(_FEATURE_WORDS))
        table.add_row("features", ", ".join(features))
        for name, value in row["limits"].items():
            if any(word in name for word in _LIMIT_WORDS):
                table.add_row(name, f"{value:,}")
        console.print(table)
    if all(row["class"] == "cpu" for row in rows):
        console.print(f"\nThere is no GPU here. {HIDDEN_DRIVERS}")

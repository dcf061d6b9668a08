"""Writes docs/operators.md from the registry: python scripts/operator_table.py"""

from collections import defaultdict
from pathlib import Path

import wgvk

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
HEAD = """# Operators

<!-- Written by scripts/operator_table.py. -->

These are in the registry, under their ATen names, with `aten.` and `.default` left out. A module
may use any other operator that PyTorch can decompose into them. [Limits](limits.md) has the
exceptions, and [adding an operator](adding-an-operator.md) says how to extend the list.

| Family | Operators |
|---|---|
"""


def render():
    families = defaultdict(list)
    for operator in wgvk.list_operators():
        module = getattr(operator.function, "func", operator.function).__module__
        if module.startswith("wgvk."):
            family = module.removeprefix("wgvk.ops.").replace(".", ": ")
            families[family].append(operator.name.removeprefix("aten.").removesuffix(".default"))
    rows = (
        f"| {family} | {', '.join(f'`{name}`' for name in names)} |\n"
        for family, names in sorted(families.items())
    )
    return HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())

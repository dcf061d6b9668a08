"""Writes docs/api.md from the docstrings: python scripts/api_reference.py"""

import enum
import inspect
from pathlib import Path

import wgvk

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEAD = """# API reference

<!-- Written by scripts/api_reference.py. -->

Everything here is importable from `wgvk`. `help()` gives each name's whole docstring.
[The PyTorch device](device.md) lists `wgvk.torch`, and `wgvk --help` the command.
"""


def is_ours(thing):
    return str(getattr(getattr(thing, "fget", thing), "__module__", "")).startswith("wgvk")


def members(owner):
    """The public functions and properties of a class or of the package."""
    names = wgvk.__all__ if owner is wgvk else [name for name in dir(owner) if name[0] != "_"]
    found = ((name, getattr(owner, name)) for name in names)
    return [
        (name, x)
        for name, x in found
        if is_ours(x) and (inspect.isroutine(x) or isinstance(x, property))
    ]


def classes():
    found = (getattr(wgvk, name) for name in wgvk.__all__)
    return [x for x in found if inspect.isclass(x) and is_ours(x)]


def call(name, thing):
    if isinstance(thing, property | enum.EnumType) or thing is wgvk.Error:
        return name
    parameters = (
        p for p in inspect.signature(thing).parameters.values() if p.name not in ("self", "table")
    )
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    texts = (
        marks.get(p.kind, "") + p.name + "=" * (p.default is not p.empty)
        for p in parameters
        if p.name[0] != "_"
    )
    return f"{name}({', '.join(texts)})"


def summary(thing):
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())


def table(owner):
    rows = [f"| `{call(name, x)}` | {summary(x)} |\n" for name, x in members(owner)]
    return "\n| Name | |\n|---|---|\n" + "".join(rows) if rows else ""


def render():
    text = f"{HEAD}\n## Functions\n{table(wgvk)}"
    for kind in classes():
        values = ", ".join(f"`{name}`" for name in getattr(kind, "__members__", ()))
        name = kind.__name__
        text += f"\n## {name}\n\n`{call(name, kind)}`: {summary(kind)} {values}".rstrip()
        text += f"\n{table(kind)}"
    return text


if __name__ == "__main__":
    PAGE.write_text(render())

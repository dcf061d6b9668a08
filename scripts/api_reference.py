"""Writes docs/api.md from the docstrings: python scripts/api_reference.py"""

import enum
import functools
import inspect
import re
from pathlib import Path

import wgvk
from wgvk.fx.verify import Verdict
from wgvk.graph.querypool import QueryPool
from wgvk.model.profile import KernelTime, Profile
from wgvk.text.completion import Completion, Stream
from wgvk.tuning import Tuned

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEAD = """# API reference

<!-- Written by scripts/api_reference.py. -->

The functions and classes are importable from `wgvk`, except for the last five, which only come as
results. [The PyTorch device](device.md) lists `wgvk.torch`, and `wgvk --help` the command.
"""
RESULTS = [Completion, Stream, Profile, KernelTime, Verdict, Tuned, QueryPool]
# Methods through which wgvk's layers reach each other.
INTERNAL = """
    add_described_tensor add_staged_tensor allocations borrowed check_fits checked_for_half
    count_uses fetch_command fit_staging fixed_values instrument keep_spare link_staging mark_part
    note_run of over pipeline place_scratch queue redeclare remember_plan rewritten send_command
    start_compiling transfers unpack unsent_bytes value
"""
PROPERTY = property | functools.cached_property


def is_ours(thing):
    if isinstance(thing, PROPERTY):  # before Python 3.13, a cached one has no module of its own
        thing = thing.fget if isinstance(thing, property) else thing.func
    return str(getattr(thing, "__module__", "")).startswith("wgvk")


def members(owner):
    """The public functions and properties of a class or of the package."""
    names = wgvk.__all__ if owner is wgvk else dir(owner)
    public = (n for n in names if (n[0] != "_" or n == "__call__") and n not in INTERNAL.split())
    found = ((name, getattr(owner, name)) for name in public)
    return [
        (name, x)
        for name, x in found
        if is_ours(x) and (inspect.isroutine(x) or isinstance(x, PROPERTY))
    ]


def classes():
    found = (getattr(wgvk, name) for name in wgvk.__all__)
    return [x for x in found if inspect.isclass(x) and is_ours(x)] + RESULTS


def call(name, thing):
    if isinstance(thing, PROPERTY | enum.EnumType) or thing in (wgvk.Error, wgvk.Program):
        return name
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(thing).parameters.values()
        if p.name not in ("self", "table")
    ]
    return name + re.sub(r"<(\w+\.\w+): \d+>", r"\1", str(inspect.Signature(parameters)))


def summary(thing):
    """A docstring on one line, for a table's cell, with a break before each argument."""
    text = (inspect.getdoc(thing) or "").partition("Example:")[0].replace("|", "\\|")
    text = re.sub(r"(?m)^(Args|Attributes|Returns):$", "", text)
    return " ".join(re.sub(r"(?m)^    (\w+):", r"<br>`\1`:", text).split())


def table(owner):
    rows = [f"| `{call(name, x)}` | {summary(x)} |\n" for name, x in members(owner)]
    return "\n| Name | |\n|---|---|\n" + "".join(rows) if rows else ""


def errors():
    kinds = (x for x in vars(wgvk.errors).values() if inspect.isclass(x))
    kinds = (x for x in kinds if issubclass(x, wgvk.Error) and x is not wgvk.Error)
    rows = (
        f"| `{x.__name__}` | `{next(b for b in x.__mro__ if not is_ours(b)).__name__}` "
        f"| {summary(x)} |\n"
        for x in kinds
    )
    return "\n| In `wgvk.errors` | Also a | |\n|---|---|---|\n" + "".join(rows)


def render():
    text = f"{HEAD}\n## Functions\n{table(wgvk)}"
    for kind in classes():
        values = ", ".join(f"`{name}`" for name in getattr(kind, "__members__", ()))
        name = kind.__name__
        text += f"\n## {name}\n\n`{call(name, kind)}`: {summary(kind)} {values}".rstrip()
        text += f"\n{errors() if kind is wgvk.Error else table(kind)}"
    return text


if __name__ == "__main__":
    PAGE.write_text(render())

"""Keeps lowered Programs in the user's cache folder, so that a second start renders no shader."""

import dataclasses
import json
from enum import Enum
from functools import cache
from pathlib import Path

from wgvk.compiler.lowering import Lowered, lower
from wgvk.compiler.program import Program
from wgvk.compiler.serial import dump_program
from wgvk.disk_cache import recall
from wgvk.errors import Error
from wgvk.files import WGSL_FOLDERS
from wgvk.layout.symbolic import Expr, Symbols
from wgvk.ops.registry import get_operator
from wgvk.ops.tracing import Tracer

_DATA = (tuple, range, Enum, Expr, Error)  # and dataclasses


def lower_or_recall(program: Program, tracer: Tracer, symbols: Symbols) -> Lowered:
    """`lower`, through the cache."""
    if not all(get_operator(op).is_builtin for op in {node.op for node in program.nodes}):
        return lower(program, tracer, symbols)  # a user's function can change unseen
    key = _key(program, tracer, symbols)
    lowered = recall("schedules", key, lambda: lower(program, tracer, symbols), _is_data)
    for dispatch in lowered.schedule.all_dispatches:
        tracer.on_shader(dispatch.shader, dispatch.name)
    return lowered


def _key(program: Program, tracer: Tracer, symbols: Symbols) -> str:
    traits = dataclasses.asdict(tracer.traits) | {"features": sorted(tracer.traits.features)}
    described = dump_program(program, lambda array: array.shape)
    parts = [_source_version(), traits, symbols.values, described]
    return json.dumps(parts)


@cache
def _source_version() -> list[tuple[str, int, int]]:
    """Changes with any of wgvk's files, in a checkout too."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    paths += sorted(path for folder in WGSL_FOLDERS for path in folder.rglob("*.wgsl"))
    return [(str(path), (stat := path.stat()).st_mtime_ns, stat.st_size) for path in paths]


def _is_data(kind: type) -> bool:
    is_ours = kind.__module__.partition(".")[0] in ("wgvk", "builtins")
    return is_ours and (issubclass(kind, _DATA) or dataclasses.is_dataclass(kind))

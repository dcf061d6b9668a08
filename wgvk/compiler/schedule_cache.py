"""Keeps lowered Programs in the user's cache folder, so that a second start renders no shader."""

import contextlib
import dataclasses
import io
import json
import logging
import os
import pickle
import sys
import zlib
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from wgvk.codegen.templates import FOLDERS
from wgvk.compiler.lowering import Lowered, lower
from wgvk.compiler.program import Program
from wgvk.compiler.serial import dump_program
from wgvk.errors import Error
from wgvk.files import cache_folder, replacing
from wgvk.layout.symbolic import Expr, Symbols
from wgvk.ops.registry import get_operator
from wgvk.ops.tracing import Tracer

_KEPT_FILES = 256
_DATA = (tuple, range, Enum, Expr, Error)  # and dataclasses


def lower_or_recall(program: Program, tracer: Tracer, symbols: Symbols) -> Lowered:
    """`lower`. A cache that cannot be read or written costs only time."""
    if not all(get_operator(op).is_builtin for op in {node.op for node in program.nodes}):
        return lower(program, tracer, symbols)  # a user's function can change unseen
    path = cache_folder() / "schedules" / _key(program, tracer, symbols)
    try:
        lowered: Lowered = _Unpickler(io.BytesIO(zlib.decompress(path.read_bytes()))).load()
    except (OSError, zlib.error, pickle.UnpicklingError) as error:
        logging.getLogger("wgvk").debug("no cached schedule: %r", error)
    else:
        for dispatch in lowered.schedule.all_dispatches:
            tracer.on_shader(dispatch.shader, dispatch.name)
        return lowered
    lowered = lower(program, tracer, symbols)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            Path(temporary).write_bytes(zlib.compress(pickle.dumps(lowered), 1))
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_FILES]:
            old.unlink()
    return lowered


def _key(program: Program, tracer: Tracer, symbols: Symbols) -> str:
    traits = dataclasses.asdict(tracer.traits) | {"features": sorted(tracer.traits.features)}
    described = dump_program(program, lambda array: array.shape)
    parts = [_source_version(), traits, symbols.values, described]
    return xxh3_128_hexdigest(json.dumps(parts).encode())


@cache
def _source_version() -> list[tuple[str, int, int]]:
    """Changes with any of wgvk's files, in a checkout too."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    paths += sorted(path for folder in FOLDERS for path in folder.rglob("*.wgsl"))
    return [(str(path), (stat := path.stat()).st_mtime_ns, stat.st_size) for path in paths]


class _Unpickler(pickle.Unpickler):
    """Builds a schedule's plain data, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_ours = module.startswith("wgvk.") or module == "builtins"
        found = getattr(sys.modules.get(module), name, None) if is_ours else None
        if isinstance(found, type) and (
            issubclass(found, _DATA) or dataclasses.is_dataclass(found)
        ):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a schedule")

"""The passes, one per module. Each leaves its Program as it is and returns a new one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from wgvk.compiler.passes.attention import fuse_attention
from wgvk.compiler.passes.batch_norm import expand_batch_norm
from wgvk.compiler.passes.caches import skip_unwritten_keys
from wgvk.compiler.passes.composites import expand_composites
from wgvk.compiler.passes.constants import fold_constants
from wgvk.compiler.passes.dead_code import remove_dead_code
from wgvk.compiler.passes.duplicates import merge_duplicates
from wgvk.compiler.passes.linear_layers import restore_linear_layers
from wgvk.compiler.passes.normed_layers import fuse_normed_layers
from wgvk.compiler.passes.precision import compute_in_float32
from wgvk.compiler.passes.projections import merge_projections
from wgvk.compiler.passes.quantized import pack_weights
from wgvk.compiler.passes.rms_norm import fuse_rms_norm
from wgvk.compiler.passes.scalars import inline_scalars
from wgvk.compiler.passes.ties import tie_weights
from wgvk.compiler.passes.weights import fold_into_weights
from wgvk.compiler.program import Program
from wgvk.gpu.context import Context
from wgvk.trees import map_leaves


def optimise(
    program: Program, context: Context, precision: str | None = None, keeps_schedules: bool = False
) -> Program:
    """Runs the passes. Their result suits any adapter; `context` only evaluates constants."""
    steps: list[Callable[[Program], Program]] = [
        partial(_with_bodies, lambda body: optimise(body, context, precision, keeps_schedules)),
        expand_composites,
        *[compute_in_float32] * (precision is not None),
        restore_linear_layers,
        merge_duplicates,
        inline_scalars,
        pack_weights,
        fuse_attention,
        skip_unwritten_keys,
        fuse_rms_norm,
        partial(fold_constants, context=context, keeps_schedules=keeps_schedules),
        expand_batch_norm,
        partial(fold_into_weights, halves=precision == "fp16"),
        merge_projections,
        tie_weights,
        fuse_normed_layers,
        merge_duplicates,
    ]
    for step in steps:
        program = step(remove_dead_code(program))
    return replace(remove_dead_code(program), precision=precision)


def _with_bodies(rewrite: Callable[[Program], Program], program: Program) -> Program:
    """With those of its branches and loops rewritten."""
    return program.rewritten(
        [
            replace(x, args=map_leaves(rewrite, x.args, Program)) if x.properties.is_control else x
            for x in program.nodes
        ]
    )

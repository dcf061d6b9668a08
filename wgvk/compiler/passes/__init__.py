"""The passes, one per module. Each leaves its Program as it is and returns a new one."""

from wgvk.compiler.passes.batch_norm import expand_batch_norm
from wgvk.compiler.passes.constants import fold_constants
from wgvk.compiler.passes.dead_code import remove_dead_code
from wgvk.compiler.passes.duplicates import merge_duplicates
from wgvk.compiler.passes.weights import fold_into_weights
from wgvk.compiler.program import Program
from wgvk.gpu.context import Context


def optimise(program: Program, context: Context) -> Program:
    """Runs the passes that do not depend on the adapter, which only evaluates constants."""
    program = merge_duplicates(remove_dead_code(program))
    program = expand_batch_norm(fold_constants(program, context))
    return remove_dead_code(fold_into_weights(remove_dead_code(program)))

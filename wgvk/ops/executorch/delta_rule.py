"""The gated delta rule, the recurrence in the linear attention of Gated DeltaNet."""

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.gpu.adapter import LOOP_BUDGET
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.symbolic import ceil_div, round_up
from wgvk.ops.promotion import refuse_float64, require_floats, require_one_dtype
from wgvk.ops.registry import operator
from wgvk.ops.views import require_sizes

_DEEPEST_KEY = 512  # an invocation holds a column of the state in registers


@operator("llama.gated_delta_rule", "llama.channelwise_gated_delta_rule")
def gated_delta_rule(
    query: Operand,
    key: Operand,
    value: Operand,
    decay: Operand,
    beta: Operand,
    initial_state: Operand,
) -> tuple[Operand, Operand]:
    """The outputs and the last state, for tensors [batch, heads, sequence, features].

    For each token, `S = decay * S`, then `S += outer(k, beta * (v - k @ S))`, and the output is
    `q @ S`. `decay` has one factor for each token, or for each feature of its key. Consecutive
    query heads may share a state.
    """
    require_floats(query)
    require_one_dtype(query, key, value, decay, beta, initial_state)
    refuse_float64("the delta rule", query)
    message = f"cannot attend with the query {query}, the key {key} and the value {value}"
    if any(x.rank != 4 for x in (query, key, value)) or 0 in (key.sizes[1], key.sizes[3]):
        raise ArgumentError(message)
    (batch, heads, tokens, _), width = key.sizes, value.sizes[3]
    depth, sharing = int(key.sizes[3]), int(query.sizes[1]) // int(heads)
    require_equal(sharing * heads, query.sizes[1], message)
    require_sizes(query, (batch, sharing * heads, tokens, depth))
    require_sizes(value, (batch, heads, tokens, width))
    require_sizes(decay, key.sizes if decay.rank == 4 else key.sizes[:3])
    require_sizes(beta, key.sizes[:3])
    require_sizes(initial_state, (batch, heads, depth, width))
    limits = f"it takes at most {LOOP_BUDGET} tokens in a call, and keys of {_DEEPEST_KEY} features"
    require_at_most(tokens, LOOP_BUDGET, limits, UnsupportedError)
    require_at_most(depth, _DEEPEST_KEY, limits, UnsupportedError)
    decay = decay if decay.rank == 4 else decay.unsqueeze(3).expand(*key.sizes)

    def emit(builder: Builder, target: Operand) -> None:
        def by_fours(x: Operand) -> KernelArgument:
            return KernelArgument(x.pad(3, 0, round_up(depth, 4) - depth), 3)

        columns, workgroup = (batch, heads, width), 64
        builder.dispatch(
            "attention/delta_rule.wgsl",
            "delta_rule",
            reads={
                "q": by_fours(builder.vectorised(query, 3)),
                "k": by_fours(builder.vectorised(key, 3)),
                "decay": by_fours(decay),
                "first": by_fours(initial_state.permute(0, 1, 3, 2)),
                "v": KernelArgument(value),
                "beta": KernelArgument(beta),
            },
            writes={"y": KernelArgument(target)},
            groups=ceil_div(batch * heads * width, workgroup),
            workgroup=workgroup,
            flops=batch * heads * width * tokens * depth * (5 + 2 * sharing),
            columns=columns,
            tokens=tokens,
            depth=depth,
            vectors=ceil_div(depth, 4),
            sharing=sharing,
        )

    # For each state: its own rows, then the outputs of each head that shares it.
    rows = KernelResult((batch, heads, depth + sharing * tokens, width), ScalarType.Float, emit)
    outputs = rows.narrow(2, depth, sharing * tokens).reshape(*query.sizes[:3], width)
    return outputs.to(query.dtype), rows.narrow(2, 0, depth).to(query.dtype)

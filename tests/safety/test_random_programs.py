"""Each program runs with the passes, and without them in tensors of random storage and layout."""

import math
import re

import pytest
import torch

import wgvk
from tests.safety.random_programs import RandomProgram, Tensor, substitute
from tests.support import (
    BUFFER,
    SMALLEST_LIMITS,
    TEXTURE_2D,
    TEXTURE_3D,
    add_argument,
    assert_matches,
    get_test_context,
    plain,
    spoil_memory,
    spoil_model,
)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.option.programs))


def compiled(source, context, dynamic=None):
    program, values, symbols = wgvk.Program(), {}, {}
    if dynamic:
        symbols[dynamic] = program.symbol("n", dynamic, 1, source.rng.choice([40, math.inf]))
    for at, x in enumerate(source.inputs):
        values[x] = program.input(f"x{at}", [symbols.get(n, n) for n in x.sizes], x.dtype)
    for op, args, results in source.steps:
        arguments = substitute(args, lambda x: x.value if x.is_weight else values[x])
        found = program.call(op, *map(plain, arguments))
        values.update(
            zip(results, found if isinstance(found, list | tuple) else [found], strict=True)
        )
    program.output([values[y] for y in source.outputs])
    model = wgvk.compile(program, context=context)
    spoil_model(model)
    return model(*(x.value for x in source.inputs))


def with_a_dynamic_size(source, context):
    try:
        return compiled(source, context, source.rng.choice(source.tensors[0].sizes))
    except wgvk.Error as error:  # as in torch.export, a dynamic size of 1 does not broadcast
        if not re.search("dynamic|broadcast|the result has sizes", str(error)):
            raise
        return compiled(source, context)


def one_by_one(source, context):
    graph, rng, refs = wgvk.ComputeGraph(context=context), source.rng, {}

    def ref(x):
        if x.is_weight:
            return graph.add_tensorref(x.sizes, x.dtype, x.value)
        if x not in refs:
            fits = (
                x.rank <= 4 and wgvk.convert_dtype(x.dtype).texel_format and max([0, *x.sizes]) < 45
            )
            storage = (
                rng.choice([BUFFER, TEXTURE_3D, TEXTURE_2D][: 2 + (x.rank < 3)]) if fits else BUFFER
            )
            refs[x] = graph.add_tensor(
                x.sizes, x.dtype, storage, rng.choice(list(wgvk.GPUMemoryLayout))
            )
        return refs[x]

    inputs = [graph.set_input_tensor(ref(x)) for x in source.inputs]
    for op, args, results in source.steps:
        graph.add_op(op, [add_argument(graph, arg, ref, Tensor) for arg in (*args, results)])
    outputs = [graph.set_output_tensor(ref(y)) for y in source.outputs]
    graph.prepare()
    spoil_memory(graph)
    graph.prepack()
    for staging, x in zip(inputs, source.inputs, strict=True):
        graph.copy_into_staging(staging, x.value)
    graph.execute()
    return [graph.copy_from_staging(staging) for staging in outputs]


@pytest.mark.parametrize("run", [compiled, with_a_dynamic_size, one_by_one])
def test_agrees_with_pytorch(seed, run):
    source = RandomProgram(seed)
    print(source)
    context = get_test_context(("cpu", "discrete")[seed % 2], **SMALLEST_LIMITS if seed % 3 else {})
    for got, want in zip(run(source, context), source.outputs, strict=True):
        if want.scale:
            assert_matches(got, want.value, floor=want.scale)
        else:
            torch.testing.assert_close(torch.as_tensor(got), want.value, rtol=0, atol=0)

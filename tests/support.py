"""Runs one operator on the GPU, and compares it with PyTorch on the CPU."""

import numpy as np
import torch
import wgpu
from torch.utils import _pytree as pytree

import wgvk
from tests.contexts import (  # noqa: F401 (tests that use torch import all from here)
    BASE,
    BUFFER,
    CHANNELS,
    HEIGHT,
    PLACEMENTS,
    SMALLEST_LIMITS,
    TEXTURE_2D,
    TEXTURE_3D,
    WIDTH,
    get_test_context,
    python,
    smallest_context,
)
from wgvk.compiler.stages import has_stages
from wgvk.layout.symbolic import Symbols

# Relative tolerances: a few roundings of each type, and WGSL's few ULP for exp, log and division.
TOLERANCES = {
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float64: 1e-12,
}


def spoil(context, resources):
    """Sets every bit of some buffers and textures, padding included: NaN in each float type."""
    context.synchronize()
    queue = context.device.queue
    for resource in resources:
        if isinstance(resource, wgpu.GPUBuffer):
            queue.write_buffer(resource, 0, b"\xff" * resource.size)
        else:
            x, y, z = resource.size
            row = x * int(resource.format[4:6].rstrip("usf")) // 2
            layout = {"bytes_per_row": row, "rows_per_image": y}
            queue.write_texture({"texture": resource}, b"\xff" * (row * y * z), layout, (x, y, z))
    queue.submit([])


def spoil_memory(graph):
    """Leaves NaN wherever a graph's kernels should write before they read."""
    graph.commands()  # which creates the scratch memory
    spoil(graph.context, [x.resource for x in (*graph.allocations, *graph.allocator.blocks)])


def compiled_of(model):
    return model._bundle.runner(model.method).compiled


def lowered_of(model):
    return compiled_of(model).variants[0].lowered


def activations_of(model):
    """The GPU memory of a model, apart from its weights and states."""
    if has_stages(model.program):  # it takes its memory during a call
        return []
    compiled = compiled_of(model)
    with model.context.queue.lock:
        compiled.variants[0].executable.reserve(compiled.examples)
    return [
        *(allocation.block for allocation in compiled.staged),
        *compiled.memory.allocator.blocks,
    ]


def weight_bytes(model):
    return sum(memory.nbytes for memory in compiled_of(model).memory.weights.values())


def spoil_model(model):
    """`spoil_memory` for a Model."""
    spoil(model.context, [block.resource for block in activations_of(model)])


def commands_of(model, size=None):
    """The launches of a call at the example's sizes, or with `size` for each dynamic one."""
    compiled = compiled_of(model)
    memory = [*compiled.staged, *(state.allocation for state in compiled.states)]
    sizes = Symbols({name: size or x for name, x in compiled.examples.values.items()})
    with model.context.queue.lock:
        return compiled.variants[0].executable.record(memory, sizes).commands


def randn(*sizes, dtype=torch.float32, seed=0):
    """Seeded values that differ from shape to shape."""
    generator = torch.Generator().manual_seed(hash((seed, sizes)) % 2**31)
    values = torch.randn(sizes, generator=generator)
    if dtype is torch.bool:
        return values > 0
    return values.to(dtype) if dtype.is_floating_point else (values * 50).long().to(dtype)


def aten_op(name):
    _, base, *overload = name.split(".")
    return getattr(getattr(torch.ops.aten, base), *overload or ["default"])


def assert_matches(got, want, floor=None):
    """Exact for integers. Floats match elementwise, NaN and infinity included.

    Terms may cancel, so a value also gets the tolerance of `floor`: by default the largest one.
    """
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = torch.as_tensor(ours), theirs.detach()
        if theirs.dtype is torch.bfloat16:
            ours = ours.to(torch.bfloat16)
        rtol = atol = TOLERANCES.get(theirs.dtype, 0)
        if rtol and theirs.numel():
            largest = theirs.double().nan_to_num(0, 0, 0).abs().max().item()
            atol *= largest if floor is None else floor
        torch.testing.assert_close(
            ours, theirs, rtol=rtol, atol=atol, equal_nan=True, check_stride=False
        )


def plain(argument):
    if isinstance(argument, torch.dtype):
        return wgvk.convert_dtype(argument)
    is_placement = isinstance(argument, torch.device | torch.layout | torch.memory_format)
    return None if is_placement else argument


def run_program(name, *args, context=None, constants=()):
    """An operator through `wgvk.compile`. The tensors at the positions `constants` are weights."""
    program, inputs = wgvk.Program(), []

    def declare(tensor):
        inputs.append(tensor)
        return program.input(f"x{len(inputs)}", tensor.shape, tensor.dtype)

    arguments = [
        arg if at in constants else pytree.tree_map_only(torch.Tensor, declare, arg)
        for at, arg in enumerate(pytree.tree_map(plain, args))
    ]
    program.output(program.call(name, *arguments))
    model = wgvk.compile(program, context=context or get_test_context())
    spoil_model(model)
    return model(*inputs)


def add_argument(graph, arg, add_tensor, tensor_type=torch.Tensor):
    if isinstance(arg, tensor_type):
        return add_tensor(arg)
    if isinstance(arg, list | tuple):
        return graph.add_value_list([add_argument(graph, x, add_tensor, tensor_type) for x in arg])
    if isinstance(arg, str):
        return graph.add_string(arg)
    return graph.add_none() if plain(arg) is None else graph.add_scalar(plain(arg))


def run_graph(name, *args, like, storage, layout, context=None):
    """An operator in a ComputeGraph whose tensors all have this storage and layout, if they can."""
    graph, staged = wgvk.ComputeGraph(context=context or get_test_context()), []

    def add_tensor(tensor):
        fits = tensor.ndim <= 4 and wgvk.convert_dtype(tensor.dtype).texel_format
        return graph.add_tensor(tensor.shape, tensor.dtype, storage if fits else BUFFER, layout)

    def add_input(tensor):
        ref = add_tensor(tensor)
        staged.append((graph.set_input_tensor(ref), tensor))
        return ref

    arguments = [add_argument(graph, arg, add_input) for arg in args]
    outputs = list(map(add_tensor, pytree.tree_leaves(like)))
    graph.add_op(name, [*arguments, graph.add_value_list(outputs)])
    results = [graph.set_output_tensor(output) for output in outputs]
    graph.prepare()
    spoil_memory(graph)
    for staging, tensor in staged:
        graph.copy_into_staging(staging, tensor)
    graph.execute()
    return [graph.copy_from_staging(staging) for staging in results]


def check_op(name, *args, context=None, constants=(), floor=None):
    """Through the compiler, which picks storage and layout."""
    got = run_program(name, *args, context=context, constants=constants)
    assert_matches(got, aten_op(name)(*args), floor)


def check_op_everywhere(name, *args, placements=PLACEMENTS, context=None, floor=None):
    """In a ComputeGraph, on buffers and textures of each layout."""
    want = aten_op(name)(*args)
    for storage, layout in placements:
        got = run_graph(name, *args, like=want, storage=storage, layout=layout, context=context)
        assert_matches(got, want, floor)


def relative_error(got, want):
    got, want = (np.asarray(torch.as_tensor(x).detach().double()) for x in (got, want))
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


class Function(torch.nn.Module):
    """A module for a plain function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def launches(model, size=None):
    """The names of the kernels that a call runs."""
    return [command.name for command in commands_of(model, size) if hasattr(command, "name")]

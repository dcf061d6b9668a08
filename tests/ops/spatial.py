"""Checks that the tests of spatial operators share."""

import wgvk
from tests.support import assert_matches, aten_op, get_test_context, randn


def compile_dynamic(build, sizes, example, dtype="float32", context=None):
    """`build(program, x)`, for an input each of whose sizes that are strings is a symbol."""
    program = wgvk.Program()
    declared = [
        program.symbol(size, value) if isinstance(size, str) else size
        for size, value in zip(sizes, example, strict=True)
    ]
    program.output(build(program, program.input("x", declared, dtype)))
    return wgvk.compile(program, context=context or get_test_context())


def check_dynamic(name, sizes, shapes, *args, context=None):
    """One model is right for each of `shapes`, and compiles nothing after the first."""
    context = context or get_test_context()
    model = compile_dynamic(lambda p, x: p.call(name, x, *args), sizes, shapes[0], context=context)
    compiled = None
    for shape in shapes:
        x = randn(*shape)
        assert_matches(model(x), aten_op(name)(x, *args))
        compiled = compiled or context.compiled_shaders
        assert context.compiled_shaders == compiled

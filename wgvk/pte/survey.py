"""What a method calls, in the file's own terms."""

from collections import Counter
from typing import Any

from wgvk.compiler.program import Value
from wgvk.pte import schema
from wgvk.pte.container import VULKAN, Container
from wgvk.pte.method import input_names, instructions, unsupported
from wgvk.pte.tables import item
from wgvk.pte.xnnpack.blob import XNNPACK, Blob


def declared(container: Container, name: str) -> tuple[dict[str, Value], list[Value]]:
    """A method's input and output tensors at their largest sizes, even if wgvk cannot run it."""
    plan = container.methods[name]

    def tensors(numbers: list[int]) -> list[Value | None]:
        entries = (item(plan.values, number, "value").content for number in numbers)
        return [
            Value(tuple(x.sizes), x.dtype) if isinstance(x, schema.Tensor) else None
            for x in entries
        ]

    inputs = zip(input_names(plan), tensors(plan.inputs), strict=True)
    return {name: x for name, x in inputs if x}, list(filter(None, tensors(plan.outputs)))


def survey(container: Container, name: str) -> dict[str, Any]:
    """How often it calls each backend, and each operator on Vulkan, XNNPACK and the CPU."""
    plan = container.methods[name]
    backends, vulkan, xnnpack, kernels = (Counter[str]() for _ in range(4))
    for call in instructions(plan):
        if isinstance(call, schema.KernelCall):
            operator = item(plan.operators, call.operator, "operator")
            kernels[f"{operator.name}.{operator.overload}".rstrip(".")] += 1
        elif isinstance(call, schema.DelegateCall):
            delegate = item(plan.delegates, call.delegate, "delegate")
            backends[delegate.backend] += 1
            if delegate.backend == VULKAN:
                vulkan.update(inner.name for inner in container.blob(delegate).graph.calls)
            elif delegate.backend == XNNPACK:
                xnnpack.update(node.kind for node in Blob(container, delegate).graph.nodes)
    counts = {
        "delegates": backends,
        "operators": vulkan,
        "xnnpack_operators": xnnpack,
        "cpu_operators": kernels,
    }
    return {
        **{key: dict(counter.most_common()) for key, counter in counts.items()},
        "unsupported": unsupported(container, plan),
    }

"""What a method calls, in the file's own terms."""

from collections import Counter
from typing import Any

from wgvk.pte import schema
from wgvk.pte.container import VULKAN, Container
from wgvk.pte.method import instructions, unsupported
from wgvk.pte.tables import item


def survey(container: Container, name: str) -> dict[str, Any]:
    """How often it calls each backend, each operator in a Vulkan delegate, and each CPU kernel."""
    plan, backends, delegated, kernels = (
        container.methods[name],
        *(Counter[str]() for _ in range(3)),
    )
    for call in instructions(plan):
        if isinstance(call, schema.KernelCall):
            operator = item(plan.operators, call.operator, "operator")
            kernels[f"{operator.name}.{operator.overload}".rstrip(".")] += 1
        elif isinstance(call, schema.DelegateCall):
            delegate = item(plan.delegates, call.delegate, "delegate")
            backends[delegate.backend] += 1
            if delegate.backend == VULKAN:
                delegated.update(inner.name for inner in container.blob(delegate).graph.calls)
    counts = {"delegates": backends, "operators": delegated, "cpu_operators": kernels}
    return {
        **{key: dict(counter.most_common()) for key, counter in counts.items()},
        "unsupported": unsupported(container, plan),
    }

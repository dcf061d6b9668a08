"""Draws a Program in Graphviz's language."""

from wgvk.cli.arrays import named_leaves
from wgvk.codegen.placement import buffer_for
from wgvk.compiler.fusion import Fused, fuse
from wgvk.compiler.program import Placement, Program, Value
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.terminal import printable
from wgvk.trees import leaves

_COLOURS = {
    StorageType.BUFFER: "#fde9c8",
    StorageType.TEXTURE_3D: "#d3e7f7",
    StorageType.TEXTURE_2D: "#d9f0d3",
}


def draw(program: Program, name: str) -> str:
    """A box for each operator, coloured by its result's storage. One that is fused is white."""
    placements = _on_a_gpu(program) if program.placements is None else program.placements
    boxes, lines = dict[Value, int](), list[str]()

    def describe(value: Value) -> str:
        if value not in placements:
            return str(value)
        storage, layout = placements[value]
        if layout < len(GPUMemoryLayout):
            packing = GPUMemoryLayout(layout).name.removeprefix("TENSOR_")
        else:
            packing = f"int8 blocks {layout}" if program.placements else f"dim {-1 - layout} packed"
        return f"{value} {StorageType(storage).name} {packing}"

    def add(texts: list[str], shape: str, made: list[Value], read: list[Value]) -> None:
        number, placed = len(lines), [placements[x].storage for x in made if x in placements]
        label = "\\n".join(map(_quoted, [*texts, *map(describe, made)]))
        colour = _COLOURS[StorageType(placed[0])] if placed else "white"
        lines.append(f'  n{number} [label="{label}", shape={shape}, fillcolor="{colour}"];')
        lines.extend(f"  n{boxes[value]} -> n{number};" for value in dict.fromkeys(read))
        boxes.update(dict.fromkeys(made, number))

    for label, value in named_leaves(program.parameters):
        add([label], "ellipse", list(leaves(value, Value)), [])
    for kind, values in (("constant", program.constants), ("state", program.states)):
        for value in values:
            add([kind], "note", [value], [])
    for node in program.nodes:
        add([node.op], "box", list(node.outputs), node.inputs)
    for label, value in named_leaves(program.result):
        add([label], "ellipse", [], list(leaves(value, Value)))
    lines += [f"  n{boxes[y]} -> n{boxes[x]} [style=dashed];" for x, y in program.updates.items()]
    return "\n".join([f'digraph "{_quoted(name)}" {{', "  node [style=filled];", *lines, "}"])


def _on_a_gpu(program: Program) -> dict[Value, Placement]:
    """Where the compiler will put the results that it stores."""
    metas = {value: value.meta for value in (*program.inputs, *program.outputs)}
    for group in fuse(program):
        known = (metas.get(x, x.meta) for x in group.inputs)
        results = Fused.of(group, ())(*group.operands(known, program).values())
        for value, result in zip(group.outputs, results, strict=True):
            metas.setdefault(value, buffer_for(value.sizes, value.dtype, result.lanes))
    return {value: Placement(meta.storage, meta.packed_dim) for value, meta in metas.items()}


def _quoted(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

"""Draws a Program in Graphviz's language."""

from wgvk.cli.arrays import named_leaves
from wgvk.compiler.program import Program, Value
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.terminal import printable

_COLOURS = {
    StorageType.BUFFER: "#fde9c8",
    StorageType.TEXTURE_3D: "#d3e7f7",
    StorageType.TEXTURE_2D: "#d9f0d3",
}


def draw(program: Program, name: str) -> str:
    """A box for each operator, coloured by its result's storage where the file gives one."""
    placements, boxes, lines = program.placements or {}, dict[Value, int](), list[str]()

    def describe(value: Value) -> str:
        if value not in placements:
            return str(value)
        storage, layout = placements[value]
        known = layout < len(GPUMemoryLayout)
        packing = (
            GPUMemoryLayout(layout).name.removeprefix("TENSOR_")
            if known
            else f"int8 blocks {layout}"
        )
        return f"{value} {StorageType(storage).name} {packing}"

    def add(texts: list[str], shape: str, made: list[Value], read: list[Value]) -> None:
        number, placed = len(lines), [placements[x].storage for x in made if x in placements]
        label = "\\n".join(map(_quoted, [*texts, *map(describe, made)]))
        colour = _COLOURS[StorageType(placed[0])] if placed else "white"
        lines.append(f'  n{number} [label="{label}", shape={shape}, fillcolor="{colour}"];')
        lines.extend(f"  n{boxes[value]} -> n{number};" for value in dict.fromkeys(read))
        boxes.update(dict.fromkeys(made, number))

    for label, value in named_leaves(program.parameters):
        add([label], "ellipse", [value] * isinstance(value, Value), [])
    for kind, values in (("constant", program.constants), ("state", program.states)):
        for value in values:
            add([kind], "note", [value], [])
    for node in program.nodes:
        add([node.op], "box", list(node.outputs), node.inputs)
    for label, value in named_leaves(program.result):
        add([label], "ellipse", [], [value] * isinstance(value, Value))
    lines += [f"  n{boxes[y]} -> n{boxes[x]} [style=dashed];" for x, y in program.updates.items()]
    return "\n".join([f'digraph "{_quoted(name)}" {{', "  node [style=filled];", *lines, "}"])


def _quoted(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

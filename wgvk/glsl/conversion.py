"""Turns SPIR-V into WGSL with naga, after rewriting what that would change or refuse."""

import re
from collections.abc import Collection
from pathlib import Path

from wgvk.codegen import templates
from wgvk.errors import ShaderError
from wgvk.glsl.arithmetic import spell_out_arithmetic
from wgvk.glsl.blocks import flatten_blocks, read_blocks
from wgvk.glsl.constants import hide_constants
from wgvk.glsl.small_integers import widen_small_integers
from wgvk.glsl.spirv import CONTROL_FLOW, Instruction, Module, Op
from wgvk.glsl.tools import run_tool

_HANDLES = (Op.TypePointer, Op.TypeImage, Op.TypeSampler, Op.TypeSampledImage)
_FRAME = (*CONTROL_FLOW, Op.Function, Op.FunctionParameter, Op.FunctionEnd, Op.Phi)


def to_wgsl(spirv: bytes, folder: Path) -> str:
    """Each block is declared as it stands, unless WGSL would lay it out differently."""
    blocks = read_blocks(Module(spirv))
    flat = {number for number, block in blocks.items() if block.has_small_integers}
    try:
        wgsl = _convert(spirv, flat, folder)
        found = read_blocks(Module((folder / "back.spv").read_bytes()))
        changed = {n for n in found.keys() - flat if found[n].fields != blocks[n].fields}
    except ShaderError:  # a layout may be to blame
        if flat == blocks.keys():
            raise
        changed = set(blocks)
    if changed:
        wgsl = _convert(spirv, flat | changed, folder)
    for number in (number for number, block in blocks.items() if block.is_read_only):
        wgsl = re.sub(rf"(@binding\({number}\)\s*var<storage), read_write>", r"\1, read>", wgsl)
    return _with_rounded_half_stores(wgsl)


def _with_rounded_half_stores(wgsl: str) -> str:
    """Drivers may truncate as they store to an fp16 texture, and wgvk's own kernels round."""
    textures = re.findall(r"var (\w+): texture_storage_([23])d<rgba16float, ?\w*write>", wgsl)
    for name, _ in textures:
        wgsl = wgsl.replace(f"textureStore({name}, ", f"wgvk_store_{name}(")
    stores = templates.load("custom/half_stores.wgsl").render(textures=textures)
    return wgsl + stores if textures else wgsl


def _convert(spirv: bytes, flat: Collection[int], folder: Path) -> str:
    module = Module(spirv)
    spell_out_arithmetic(module)
    flatten_blocks(module, [block for n, block in read_blocks(module).items() if n in flat])
    widen_small_integers(module)
    hide_constants(module)
    (folder / "plain.spv").write_bytes(module.to_bytes())
    run_tool("naga", "plain.spv", "shader.wgsl", folder=folder)
    run_tool("naga", "shader.wgsl", "back.spv", folder=folder)  # naga can write what it cannot read
    return (folder / "shader.wgsl").read_text(encoding="utf-8")


def lines_in(spirv: bytes) -> list[int]:
    """The numbers of the source lines that its code comes from."""
    return sorted({x.operands[1] for x in Module(spirv).code if x.op == Op.Line})


def cut_after(spirv: bytes, last_line: int) -> bytes:
    """The module with no computation from a later line. Its control flow stays."""
    module, line = Module(spirv), 0

    def cut(instruction: Instruction) -> int | None:
        nonlocal line
        op, type, _, operands = instruction
        if op == Op.Line:
            line = operands[1]
            return 0
        kind = module.definitions[type].op if type else Op.TypeVoid
        if line <= last_line or op in _FRAME or kind in _HANDLES:
            return None
        return 0 if kind == Op.TypeVoid else module.declare(Op.ConstantNull, type)

    module.rewrite(cut)
    module.declarations = [x for x in module.declarations if x.op != Op.Line]
    return module.to_bytes()

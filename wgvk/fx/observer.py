"""Notices, while a module is traced, what torch.export leaves out of its graph."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental import symbolic_shapes
from torch.overrides import TorchFunctionMode

from wgvk.errors import UnsupportedError
from wgvk.fx.snapshots import Snapshot

# Whether these give a view or a copy depends on strides.
_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}
_READ_STRIDES = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "resize_"}
_READ_STRIDES |= {"stride", "is_contiguous", "storage_offset", "dim_order"}
_WRITES = re.compile(r"[a-z]\w*[^_]_|__i(add|sub|mul|\w*div|mod|pow|and|x?or)__|__setitem__")
_DATA = torch._C.TensorBase.__dict__["data"]


class Observer(TorchFunctionMode):
    """What one forward pass has done besides its arithmetic.

    Attributes:
        changes_module: Whether it has assigned to the module, or to anything that it holds.
        conditions: What its Python code has found to be true of dynamic sizes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.changes_module = False
        self.conditions: dict[Any, None] = {}
        self._calls: list[Snapshot] = []  # the module at the start of the call in progress
        self._reads_strides = False
        self._versions: list[tuple[torch.Tensor, int]] = []

    @property
    def writes_to_maybe_copies(self) -> bool:
        """Whether it has written to a tensor that strides made a view or a copy, or to its base."""
        return any(x._version != version for x, version in self._versions)

    @property
    def may_depend_on_strides(self) -> bool:
        """Whether it has done that, or has asked for strides."""
        return self._reads_strides or self.writes_to_maybe_copies

    @contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator[None]:
        """Observes the module's calls. Export has put stand-ins for its tensors in it by then."""
        snapshots, to_bool = self._calls, torch.SymBool.__bool__

        def compare(*_: Any) -> None:
            self.changes_module |= snapshots.pop().has_changed()

        def branch(condition: torch.SymBool) -> bool:
            holds, expression = to_bool(condition), condition.node.expr
            if expression.free_symbols and _is_models_code(sys._getframe(1)):
                self.conditions[expression if holds else sympy.Not(expression)] = None
            return holds

        start = module.register_forward_pre_hook(
            lambda *_: snapshots.append(Snapshot(module)), prepend=True
        )
        # PyTorch looks at the caller's frame to learn that a test of data is only an `assert`.
        files = symbolic_shapes.uninteresting_files() | {__file__}
        unseen = patch.object(symbolic_shapes, "uninteresting_files", lambda: files)
        with start, module.register_forward_hook(compare), unseen, self:
            try:
                torch.SymBool.__bool__ = branch  # type: ignore[method-assign, assignment]
                yield
            finally:
                torch.SymBool.__bool__ = to_bool  # type: ignore[method-assign]

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(call, "__name__", "").partition(".")[0]
        if name in ("__get__", "__set__") and call.__self__ is _DATA:
            if name == "__get__":
                return args[0].detach()  # which, unlike .data, export can follow
            if not _is_same(*args):
                raise UnsupportedError(
                    "it assigns to a tensor's .data, which a trace leaves out; use copy_()"
                )
        if self._calls and _WRITES.fullmatch(name) and any(map(_is_folded, args[:1])):
            raise UnsupportedError(
                "it changes a tensor that is no buffer; register that with register_buffer"
            )
        result = call(*args, **kwargs or {})
        if name in _READ_STRIDES and _is_models_code(sys._getframe(1)):
            self._reads_strides = True
        if name in _MAY_COPY and (name != "to" or "memory_format" in (kwargs or ())):
            pair = (
                x
                for x in (*args[:1], result)
                if isinstance(x, torch.Tensor) and not x.is_inference()
            )
            self._versions += [(x, x._version) for x in pair]
        return result


def _is_folded(value: Any) -> bool:
    """Whether it is a real tensor of one element, on which export computes at once."""
    return type(value) is torch.Tensor and value.numel() == 1


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    views = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (a, b)]
    return a.untyped_storage() is b.untyped_storage() and views[0] == views[1]


def _is_models_code(frame: FrameType | None) -> bool:
    """Whether a frame, or the first outside PyTorch's plumbing, is a layer's and not a tracer's."""
    while frame and (
        frame.f_globals.get("__name__") in ("torch", "torch.overrides", "torch._tensor")
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    name = str(frame and frame.f_globals.get("__name__"))
    return not name.startswith(("torch.", "wgvk.")) or name.startswith("torch.nn.")

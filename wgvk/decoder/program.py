"""Writes a Decoder as a Program. It is fused by hand, and needs no passes."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from wgvk.compiler.passes.dead_code import remove_dead_code
from wgvk.compiler.program import Program, Value
from wgvk.decoder.description import Decoder, Layer, refuse_unknown
from wgvk.decoder.rope import Rope
from wgvk.errors import FileError
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.layout.symbolic import Size

Float = ScalarType.Float
type Kind = Literal["step", "prompt", "logits"]


class Job(NamedTuple):
    """What a Program is for. It takes int32 `ids` and `positions`, both [batch, tokens].

    Attributes:
        kind: A "step" gives the logits for one token of each sequence. A "prompt" only fills the
            cache, and "logits" gives those of all tokens; both take from 2 to `chunk`.
        is_long: Whether the sequences are longer than a rope's original length.
    """

    kind: Kind
    batch: int
    chunk: int
    is_long: bool = False


def new_caches(decoder: Decoder, rows: int, halves: bool) -> list[Array]:
    """Each layer's first state: a row of keys and values for each position of each sequence."""
    zeros = np.zeros((rows, 2 * decoder.kv_heads * decoder.head_size), "e" if halves else "f")
    return [zeros.view() for _ in decoder.layers]


def write_program(decoder: Decoder, job: Job, caches: Sequence[Array]) -> Program:
    return _Writer(decoder, job, len(caches[0]) // job.batch).write(caches)


class _Writer:
    def __init__(self, decoder: Decoder, job: Job, length: int) -> None:
        self._decoder, self._job, self._length, self._program = decoder, job, length, Program()
        self._call, self._unused = self._program.call, set(decoder.weights)
        self._tokens: Size = 1
        if job.kind != "step":
            self._tokens = self._program.symbol("tokens", job.chunk, min=2, max=job.chunk)
        self._ids, self._positions = (
            self._program.input(name, (job.batch, self._tokens), "int32")
            for name in ("ids", "positions")
        )
        self._constant, self._turns = cache(self._new_constant), cache(self._new_turns)
        self._mask = cache(self._new_mask)
        starts = np.arange(job.batch, dtype=np.int32)[:, None] * length
        rows = self._call("aten.add.Tensor", self._positions, starts) if job.batch > 1 else None
        self._places = self._view(rows or self._positions, -1)  # in the cache

    def write(self, caches: Sequence[Array]) -> Program:
        decoder, call, program = self._decoder, self._call, self._program
        is_tied = "output.weight" not in decoder.weights
        table = self._matrix("token_embd")
        x = call("aten.embedding", call("wgvk.tied_weight", table) if is_tied else table, self._ids)
        if decoder.embedding_scale != 1:
            x = call("aten.mul.Tensor", x, decoder.embedding_scale)
        for number, (layer, first) in enumerate(zip(decoder.layers, caches, strict=True)):
            name = f"blk.{number}."
            attended = self._attend(x, name, layer, first)
            x = call(
                "aten.add.Tensor", x, self._norm_if_any(attended, name + "post_attention_norm")
            )
            fed = self._feed_forward(x, name)
            x = call("aten.add.Tensor", x, self._norm_if_any(fed, name + "post_ffw_norm"))

        (logits,) = self._project(x, "output_norm", "token_embd" if is_tied else "output")
        if cap := decoder.logit_cap:
            logits = call(
                "aten.mul.Tensor", call("aten.tanh", call("aten.div.Tensor", logits, cap)), cap
            )
        if logits.sizes[-1] != decoder.vocabulary:
            raise FileError(f"{decoder.vocabulary} tokens go in, and {logits.sizes[-1]} come out")
        refuse_unknown("tensor", self._unused)
        program.output(() if self._job.kind == "prompt" else logits)
        return remove_dead_code(program)

    def _attend(self, x: Value, name: str, layer: Layer, first: Array) -> Any:
        decoder, call, batch, tokens = self._decoder, self._call, self._job.batch, self._tokens
        kv_heads, size, sharing = (
            decoder.kv_heads,
            decoder.head_size,
            decoder.heads // decoder.kv_heads,
        )
        projected = self._project(x, name + "attn_norm", *(f"{name}attn_{part}" for part in "qkv"))
        q, k, v = (
            self._view(y, batch, tokens, heads, size)
            for y, heads in zip(projected, (decoder.heads, kv_heads, kv_heads), strict=True)
        )
        q = self._turned(self._norm_if_any(q, name + "attn_q_norm"), layer.rope)
        k = self._turned(self._norm_if_any(k, name + "attn_k_norm"), layer.rope)
        keys, values = self._remember(first, k, v)

        # The heads that share keys are more rows, so that the keys are read once for all of them.
        q = call("aten.transpose.int", self._view(q, batch, tokens, kv_heads, sharing, size), 1, 2)
        q = self._view(q, batch, kv_heads, tokens * sharing, size)
        bias, counts = self._mask(
            layer.window if (layer.window or math.inf) < self._length else None
        )
        y = call(
            "wgvk.attention", q, keys, values, bias, decoder.attention_scale, False, False, counts
        )
        y = call("aten.transpose.int", self._view(y, batch, kv_heads, tokens, sharing, size), 1, 2)
        return self._linear(self._view(y, batch, tokens, -1), name + "attn_output")

    def _remember(self, first: Array, k: Value, v: Value) -> Any:
        """Writes the cache, and gives its keys and values as [batch, heads, length, features]."""
        call, (batch, tokens, heads, size) = self._call, k.sizes
        dtype = ScalarType.Half if first.dtype == np.float16 else Float
        state = self._program.borrowed(first, dtype, is_state=True)
        rows = call("aten.cat", [self._view(y, batch * tokens, heads * size) for y in (k, v)], 1)
        written = call(
            "aten.index_copy", state, 0, self._places, call("aten._to_copy", rows, dtype)
        )
        self._program.update(state, written)
        both = self._view(call("aten._to_copy", written, Float), batch, -1, 2 * heads, size)
        return call("aten.split_with_sizes", call("aten.transpose.int", both, 1, 2), [heads] * 2, 1)

    def _new_mask(self, window: int | None) -> tuple[Value | None, Value]:
        """The bias and the counts of keys for `wgvk.attention`."""
        call, batch, tokens = self._call, self._job.batch, self._tokens
        sizes = batch, tokens, self._decoder.heads // self._decoder.kv_heads
        by_row = call("aten.expand", self._view(self._positions, batch, tokens, 1), sizes)
        counts = call("aten.add.Tensor", self._view(by_row, batch, 1, -1), 1)
        if window is None:
            return None, counts
        first = call("aten.sub.Tensor", self._view(counts, batch, 1, -1, 1), window)
        is_seen = call("aten.ge.Tensor", self._range(self._length), first)
        return call("aten.where.self", is_seen, 0.0, -math.inf), counts

    def _turned(self, x: Value, rope: Rope | None) -> Value:
        if rope is None:
            return x
        call, features, size = self._call, 2 * len(rope.frequencies), self._decoder.head_size
        own, rest = (
            call("aten.slice.Tensor", x, 3, *ends) for ends in ((0, features), (features, size))
        )
        pairs, dim = ((-1, 2), 4) if self._decoder.pairs_neighbours else ((2, -1), 3)
        partners = self._view(
            call("aten.flip", self._view(own, *x.sizes[:3], *pairs), [dim]), *own.sizes
        )
        terms = (
            call("aten.mul.Tensor", *two)
            for two in zip((own, partners), self._turns(rope), strict=True)
        )
        turned: Value = call("aten.add.Tensor", *terms)
        return turned if features == size else call("aten.cat", [turned, rest], 3)

    def _new_turns(self, rope: Rope) -> list[Value]:
        """What a feature and its partner are multiplied by, at each token."""
        call, frequencies = self._call, rope.frequencies
        if self._job.is_long and rope.long_frequencies is not None:
            frequencies = rope.long_frequencies
        # The first of a pair gets its partner times -sin(a), which is sin(-a).
        signed = np.stack([-frequencies, frequencies], int(self._decoder.pairs_neighbours)).ravel()
        positions = self._view(self._positions, *self._positions.sizes, 1, 1)
        angles = call("aten.mul.Tensor", positions, signed.astype(np.float32))
        return [
            call("aten.mul.Tensor", call(op, angles), rope.magnitude)
            for op in ("aten.cos", "aten.sin")
        ]

    def _feed_forward(self, x: Value, name: str) -> Any:
        if self._has(name + "ffn_gate_inp"):
            return self._mix_experts(x, name)
        return self._gated(x, name, "")

    def _gated(self, x: Value, name: str, suffix: str) -> Any:
        gate, up = self._project(
            x, name + "ffn_norm", f"{name}ffn_gate{suffix}", f"{name}ffn_up{suffix}"
        )
        return self._linear(self._activated(gate, up), f"{name}ffn_down{suffix}")

    def _activated(self, gate: Value, up: Value) -> Any:
        call = self._call
        gate = (
            call("aten.gelu", gate, "tanh") if self._decoder.uses_gelu else call("aten.silu", gate)
        )
        return call("aten.mul.Tensor", gate, up)

    def _mix_experts(self, x: Value, name: str) -> Value:
        call, normed = self._call, self._norm_if_any(x, name + "ffn_norm")
        scores = call("aten._softmax", self._linear(normed, name + "ffn_gate_inp"), -1)
        shares, chosen = call("aten.topk", scores, self._decoder.chosen_experts)
        if self._decoder.normalises_experts:
            shares = call(
                "aten.div.Tensor", shares, call("aten.sum.dim_IntList", shares, [-1], True)
            )

        def by_expert(y: Value, part: str) -> Any:
            matrix = self._matrix(f"{name}ffn_{part}_exps")
            stack = self._view(matrix, scores.sizes[-1], -1, matrix.sizes[1])
            return call("wgvk.expert_linear", y, stack, chosen)

        shared = call("aten.unsqueeze", normed, 2)
        results = by_expert(
            self._activated(by_expert(shared, "gate"), by_expert(shared, "up")), "down"
        )
        weighed = call("aten.mul.Tensor", results, call("aten.unsqueeze", shares, 3))
        y: Value = call("aten.sum.dim_IntList", weighed, [2])
        if self._has(name + "ffn_gate_inp_shexp"):
            share = call("aten.sigmoid", self._linear(normed, name + "ffn_gate_inp_shexp"))
            y = call(
                "aten.add.Tensor", y, call("aten.mul.Tensor", self._gated(x, name, "_shexp"), share)
            )
        return y

    def _project(self, x: Value, norm: str, *names: str) -> list[Value]:
        """Linear layers on the same normed input. Neighbours of one format are one product."""
        results, gain = list[Value](), self._vector(norm + ".weight")
        for _, group in groupby(names, lambda name: self._decoder.weight(name + ".weight").format):
            alike = list(group)
            weight, bias = self._matrix(*alike), self._bias(*alike)
            whole = self._call("wgvk.normed_linear", x, gain, self._decoder.eps, weight, bias)
            rows = [self._constant(name + ".weight").sizes[0] for name in alike]
            results += (
                self._call("aten.split_with_sizes", whole, rows, -1) if alike[1:] else [whole]
            )
        return results

    def _linear(self, x: Value, name: str) -> Any:
        return self._call("aten.linear", x, self._matrix(name), self._bias(name))

    def _norm_if_any(self, x: Value, name: str) -> Any:
        if not self._has(name):
            return x
        gain = self._vector(name + ".weight")
        return self._call("aten.rms_norm", x, gain.sizes, gain, self._decoder.eps)

    def _matrix(self, *names: str) -> Any:
        parts = [self._constant(name + ".weight") for name in names]
        data = self._call("aten.cat", parts) if parts[1:] else parts[0]
        if len(data.sizes) == 1:
            data = self._view(data, 1, -1)
        return self._call(
            "wgvk.dequantize_blocks", data, self._decoder.weight(names[0] + ".weight").format
        )

    def _bias(self, *names: str) -> Value | None:
        has_any = any(name + ".bias" in self._decoder.weights for name in names)
        return self._vector(*(name + ".bias" for name in names)) if has_any else None

    def _vector(self, *names: str) -> Value:
        self._unused -= set(names)
        parts = [self._decoder.weight(name).as_floats() for name in names]
        return self._program.constant(np.concatenate(parts))

    def _new_constant(self, name: str) -> Value:
        self._unused.discard(name)
        weight = self._decoder.weight(name)
        return self._program.borrowed(weight.data, weight.dtype)

    def _has(self, name: str) -> bool:
        return name + ".weight" in self._decoder.weights

    def _view(self, x: Value, *sizes: Size) -> Any:
        return self._call("aten.view", x, sizes)

    def _range(self, count: Size) -> Any:
        return self._call("aten.arange", count, ScalarType.Int)

"""Writes in place, attention that stops early, and ExecuTorch's fused operators."""

import pytest
import torch
import torch.nn.functional as F

import wgvk
from tests.support import PLACEMENTS, assert_matches, aten_op, launches, randn, run_program

WRITES = {
    "rows": ("aten.index_copy", 1, torch.tensor([4, 0, 4]), randn(2, 3, 7)),
    "columns": ("aten.index_copy", 2, torch.tensor([6, 1]), randn(2, 5, 2)),
    "two_indices": (
        "aten.index_put",
        [torch.tensor([1, -2]), None, torch.tensor([[3], [-1]])],
        randn(5),
    ),
    "slice": ("aten.slice_scatter", randn(2, 2, 7), 1, 1, 5, 2),
    "select": ("aten.select_scatter", randn(2, 5), 2, -3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_a_state_is_written_in_place(write, dtype, either_class):
    name, *args = WRITES[write]
    args = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    program, first = wgvk.Program(), randn(2, 5, 7, dtype=dtype)
    state = program.state(first)
    program.update(state, program.call(name, state, *args))
    program.output(program.call("aten.neg", program.updates[state]))
    model = wgvk.compile(program, context=either_class)
    for _ in range(2):
        assert_matches(model(), -aten_op(name)(first, *args))
    covers_texels = write in ("rows", "slice") or not either_class.traits.is_cpu
    assert ("put" in launches(model)) == covers_texels


def test_a_state_that_is_read_after_its_write_or_by_it(either_class):
    program, rows = wgvk.Program(), randn(4, 4)
    early, late = program.state(rows), program.state(rows)
    at = program.input("at", [2], "int64")
    for state in (early, late):
        shifted = program.call("aten.slice.Tensor", state, 0, 0, 2)
        program.update(state, program.call("aten.index_copy", state, 0, at, shifted))
    program.output(
        (program.updates[early], program.call("aten.sub.Tensor", program.updates[late], late))
    )
    model = wgvk.compile(program, context=either_class)
    for places in torch.tensor([[1, 2], [3, 0], [1, 1]]):
        with pytest.raises(IndexError):
            model(torch.tensor([0, 4]))
        rows, before = rows.index_copy(0, places, rows[:2]), rows
        assert_matches(model(places), (rows, rows - before))


@pytest.mark.parametrize(("storage", "layout"), PLACEMENTS)
def test_update_cache_in_a_graph(storage, layout, context):
    graph, want = wgvk.ComputeGraph(context=context), torch.zeros(1, 6, 3, 5)
    value = graph.add_input_tensor([1, 2, 3, 5], "float32", storage, layout)
    cache, start = graph.add_tensor(want.shape, "float32", storage, layout), graph.add_symint(0)
    graph.add_op("llama.update_cache", [value.value, cache, start, cache])
    result = graph.set_output_tensor(cache)
    graph.prepare()
    for row in (3, 0, 4):
        want[:, row : row + 2] = randn(1, 2, 3, 5, seed=row)
        graph.set_symint(start, row)
        graph.copy_into_staging(value.staging, want[:, row : row + 2])
        graph.execute()
        assert_matches(graph.copy_from_staging(result), want)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(("start", "count", "depth"), [(0, 1, 8), (130, 9, 6), (3, 2, 260)])
def test_unwritten_rows_are_not_read(start, count, depth, is_causal, either_class):
    q, k, v = randn(2, count, 4, depth), *(randn(2, 600, 2, depth, seed=seed) for seed in (1, 2))
    end = start + count
    mask = (torch.arange(end) <= torch.arange(start, end)[:, None]) | (not is_causal)
    heads_first = (x[:, :end].transpose(1, 2) for x in (q, k, v))
    want = F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
    k[:, end:] = torch.nan
    v[:, end:] = torch.nan if depth <= 256 else 0
    args = q, k, v, torch.tensor([start]), None, 0.0, is_causal
    assert_matches(run_program("llama.custom_sdpa", *args, context=either_class), want)


def test_interleaved_rotary_embedding():
    x, angles = randn(2, 5, 6), randn(5, 3)
    turns = torch.polar(torch.ones(5, 3), angles)
    want = torch.view_as_real(torch.view_as_complex(x.view(2, 5, 3, 2)) * turns).flatten(2)
    assert_matches(
        run_program("et_vk.apply_rotary_emb_interleaved", x, torch.view_as_real(turns)), want
    )


def test_a_partial_rotary_embedding_leaves_the_other_features():
    q, k, angles = randn(1, 2, 3, 10), randn(1, 2, 1, 10), randn(9, 3)
    turns = torch.polar(torch.ones(2, 1, 3), angles[4:6, None])
    turned = [torch.complex(x[..., :3], x[..., 3:6]) * turns for x in (q, k)]
    want = [
        torch.cat([z.real, z.imag, x[..., 6:]], -1) for z, x in zip(turned, (q, k), strict=True)
    ]
    tables = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    assert_matches(run_program("et_vk.apply_rotary_emb_hf", q, k, *tables, 4), want)


def test_sdpa_and_grid_priors():
    q, k, v, mask = randn(2, 3, 5, 8), randn(2, 3, 7, 8), randn(2, 3, 7, 4), randn(5, 7)
    for args in ((), (mask, 0.3)):
        want = F.scaled_dot_product_attention(q, k, v, *args[:1], scale=0.3 if args else None)
        assert_matches(run_program("et_vk.sdpa", q, k, v, *args), want)
    centres = [[4.0, 4], [12, 4], [20, 4], [4, 12], [12, 12], [20, 12]]
    assert_matches(
        run_program("et_vk.grid_priors", randn(1, 5, 2, 3), 8, 0.5), torch.tensor(centres)
    )

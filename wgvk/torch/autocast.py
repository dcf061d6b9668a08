"""`torch.autocast("wgvk")`, which treats each operator as PyTorch documents for CUDA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from wgvk.tensor.torch_device import is_on_device
from wgvk.torch.dispatch import overloads
from wgvk.torch.tensors import NAME
from wgvk.trees import leaves, map_leaves

KEY = "AutocastPrivateUse1"
_IN_16_BITS = """addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot
    linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention"""
_IN_FLOAT32 = """acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm gru
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_vector_norm log log10 log1p
    log2 log_softmax logsumexp lstm margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss nll_loss nll_loss2d norm pdist poisson_nll_loss pow prod reciprocal
    renorm rms_norm rnn_relu rnn_tanh rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus
    sum tan triplet_margin_loss"""
_IN_THE_WIDEST = """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add
    tensordot vdot"""
_NOT_AGAIN = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))

type _Rule = Callable[[Sequence[torch.dtype]], torch.dtype]


def register(library: torch.library.Library) -> None:
    rules: dict[str, _Rule] = {
        _IN_16_BITS: lambda _: torch.get_autocast_dtype(NAME),
        _IN_FLOAT32: lambda _: torch.float32,
        _IN_THE_WIDEST: lambda dtypes: dtypes[0] if len(set(dtypes)) == 1 else torch.float32,
    }
    for names, rule in rules.items():
        for op in (op for name in names.split() for op in overloads(name)):
            if not op._schema.is_mutable:
                library.impl(op, partial(_cast_and_call, op, rule), KEY)


def _cast_and_call(op: Any, rule: _Rule, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_NOT_AGAIN):
        if dtypes := [x.dtype for x in leaves((args, kwargs), torch.Tensor) if _is_eligible(x)]:
            dtype = rule(dtypes)
            args, kwargs = map_leaves(
                lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs), torch.Tensor
            )
        return op(*args, **kwargs)


def _is_eligible(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.dtype is not torch.float64 and is_on_device(x)

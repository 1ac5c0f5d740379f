"""From a user's arguments to the operator: autocast, and every check that shapes allow."""

from typing import Any

import torch
from torch import Tensor

from longattn.ops._autocast import autocast
from longattn.ops._tracing import recheck
from longattn.ops.block_product import block_product

_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
Parts = tuple[Tensor, Tensor, Tensor, tuple[int, ...]]  # Blocks, pointers, columns and (out, in).


def checked_product(x: Tensor, bias: Tensor | None, weight: Parts) -> Tensor:
    """Return `x @ weight.T + bias`."""
    blocks, pointers, columns, weight_shape = weight
    if not isinstance(x, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        name, value = ("bias", bias) if isinstance(x, Tensor) else ("x", x)
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Use torch.tensor().")
    if x.is_nested and x.layout == torch.strided and x.dim() > 2:
        return _nested(x, bias, weight)
    if x.layout == torch.jagged and x.dim() > 2:
        return _jagged(x, bias, weight)
    x, blocks, bias = autocast(x, blocks, bias)
    _check_shapes(x.shape, bias, weight)
    _check_operand("x", x, blocks)
    if bias is not None:
        _check_operand("bias", bias, blocks)
    if torch.jit.is_tracing():
        recheck(x.size(-1) == weight_shape[1], "x must have one value for each input feature")
        if bias is not None:
            recheck(bias.size(0) == weight_shape[0], "bias must have one value for each output")
    return block_product(x, blocks, pointers, columns, bias, False)


def _nested(x: Tensor, bias: Tensor | None, weight: Parts) -> Tensor:
    """`nn.TransformerEncoder` packs a padded batch like this if its first layer is dense."""
    samples = x.unbind()
    out = checked_product(torch.cat(samples), bias, weight).split([len(each) for each in samples])
    return torch.nested.as_nested_tensor(list(out))


def _jagged(x: Any, bias: Tensor | None, weight: Parts) -> Tensor:
    """The result shares the input's offsets, without which torch would not add the two."""
    _check_shapes(x.shape, bias, weight)
    if x.lengths() is not None:  # What the holes hold would reach the weight's gradient.
        raise ValueError("x is a jagged tensor with holes. Call x.contiguous() first.")
    return torch.nested.nested_tensor_from_jagged(
        checked_product(x.values(), bias, weight),
        x.offsets(),
        jagged_dim=x._ragged_idx,
        min_seqlen=x._maybe_min_seqlen,
        max_seqlen=x._maybe_max_seqlen,
    )


def check_weight(weight: Tensor) -> None:
    """Refuse anything but one floating-point BSR matrix."""
    if not isinstance(weight, Tensor) or weight.layout != torch.sparse_bsr:
        found = weight.layout if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(
            f"weight must be a tensor with the layout torch.sparse_bsr, got {found}. "
            "Convert a dense one with .to_sparse_bsr(block_size)."
        )
    if weight.dim() != 2:
        raise ValueError(
            f"weight must have the shape (out, in), got {tuple(weight.shape)}. "
            "Multiply by one matrix at a time."
        )
    if weight.dtype not in _DTYPES:
        raise TypeError(
            f"weight must be float16, bfloat16, float32 or float64, got {weight.dtype}. "
            "Convert it with .float()."
        )


def _check_shapes(shape: torch.Size, bias: Tensor | None, weight: Parts) -> None:
    blocks, pointers, columns, weight_shape = weight
    out_features, in_features = weight_shape
    if not shape or shape[-1] != in_features:
        raise ValueError(
            f"x must have the shape (..., {in_features}) for a weight of {tuple(weight_shape)}, "
            f"got {tuple(shape)}. The weight is (out, in), as in nn.Linear."
        )
    if bias is not None and bias.shape != (out_features,):
        raise ValueError(
            f"bias must have the shape ({out_features},), got {tuple(bias.shape)}. "
            "Give one value for each row of the weight."
        )
    # torch does not check these when it makes a sparse tensor, unless it is asked to.
    sizes = blocks.shape
    if not (
        len(sizes) == 3
        and sizes[1] > 0
        and sizes[2] > 0
        and out_features % sizes[1] == in_features % sizes[2] == 0
        and pointers.shape == (out_features // sizes[1] + 1,)
        and columns.shape == (sizes[0],)
    ):
        raise ValueError(
            "a weight needs blocks that tile it, one col_indices entry for each block, and one "
            f"more crow_indices entry than it has block rows, got the shape {tuple(weight_shape)} "
            f"with blocks {tuple(sizes)}, col_indices {tuple(columns.shape)} and crow_indices "
            f"{tuple(pointers.shape)}. Build it with .to_sparse_bsr(block_size)."
        )


def _check_operand(name: str, tensor: Tensor, blocks: Tensor) -> None:
    if tensor.dtype != blocks.dtype or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be dense and {blocks.dtype}, like the weight's blocks, got "
            f"{tensor.dtype} with layout {tensor.layout}. Convert it with .to_dense().to(dtype)."
        )
    if tensor.device != blocks.device:
        raise ValueError(
            f"{name} must be on the weight's device, {blocks.device}, got {tensor.device}. "
            "Move it with .to()."
        )

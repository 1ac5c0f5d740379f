"""A linear layer whose weight is stored as blocks."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from longattn.ops._autocast import autocast
from longattn.ops._dispatch import can_bypass
from longattn.ops.block_product import block_product, multiply

_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def block_sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, with gradients for `x`, the stored blocks and `bias`.

    Args:
        x: (..., in), with any strides.
        weight: (out, in) in the layout `torch.sparse_bsr`, with blocks of any shape.
        bias: (out,).
    """
    if torch.compiler.is_dynamo_compiling():
        # It cannot trace a sparse tensor, and crashes on the parts of one.
        return torch.compiler.disable(block_sparse_linear)(x, weight, bias)
    _check_weight(weight)
    is_trained_leaf = weight.requires_grad and weight.is_leaf
    blocks = _LeafBlocks.apply(weight) if is_trained_leaf else weight.values()
    return _linear(x, blocks, weight.crow_indices(), weight.col_indices(), bias, weight.shape)


class BlockSparseLinear(nn.Module):
    """`nn.Linear` that stores and trains only some blocks of its weight.

    The blocks are the dense parameter `blocks`, of shape (count, height, width), so that any
    optimizer works. The buffers `crow_indices` and `col_indices` place them.

    Args:
        weight: (out, in) in the layout `torch.sparse_bsr`. It is copied.
        bias: (out,). It is copied.
    """

    crow_indices: Tensor
    col_indices: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        _check_weight(weight)
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(
                f"bias must be a tensor or None, got {type(bias).__name__}. "
                "Pass torch.zeros(out) for a new one."
            )
        weight = weight.detach()
        self.out_features, self.in_features = weight.shape
        self.blocks = nn.Parameter(weight.values().clone(memory_format=torch.contiguous_format))
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone())
        self.register_buffer("crow_indices", weight.crow_indices().to(torch.int64, copy=True))
        self.register_buffer("col_indices", weight.col_indices().to(torch.int64, copy=True))
        # Nothing else in a state dict gives the number of input features.
        self.register_buffer("weight_shape", torch.tensor(weight.shape, device=weight.device))

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, block_size: int | tuple[int, int]
    ) -> "BlockSparseLinear":
        """Copy a pruned layer, and keep the blocks that are not all zero.

        `block_size` is an int or (height, width). Masks of `torch.nn.utils.prune` are applied.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(
                f"linear must be an nn.Linear, got {type(linear).__name__}. "
                "To start from a weight, use BlockSparseLinear(weight.to_sparse_bsr(block_size))."
            )
        weight, bias = _pruned(linear, "weight"), _pruned(linear, "bias")
        layer = cls(weight.detach().to_sparse_bsr(_block_shape(block_size, weight.shape)), bias)
        layer.blocks.requires_grad_(getattr(linear, "weight_orig", weight).requires_grad)
        if layer.bias is not None:
            layer.bias.requires_grad_(getattr(linear, "bias_orig", bias).requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """The weight as a `torch.sparse_bsr` tensor that shares this layer's memory."""
        shape = self.out_features, self.in_features
        parts = self.crow_indices, self.col_indices, self.blocks
        return torch.sparse_bsr_tensor(*parts, shape, check_invariants=True)

    def forward(self, x: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        return _linear(x, self.blocks, self.crow_indices, self.col_indices, self.bias, shape)

    def extra_repr(self) -> str:
        density = self.blocks.numel() / max(self.in_features * self.out_features, 1)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block_size={tuple(self.blocks.shape[1:])}, "
            f"density={density:.3g}"
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take the checkpoint's count of blocks: a model is rebuilt before it is pruned."""
        stored, own = state_dict.get(prefix + "weight_shape"), [self.out_features, self.in_features]
        if isinstance(stored, Tensor) and not stored.is_meta and stored.tolist() != own:
            errors = rest[-1]
            errors.append(
                f"size mismatch for {prefix}weight: the checkpoint's is {tuple(stored.tolist())}, "
                f"and this layer's is {tuple(own)}. Build the layer with the same features."
            )
            return
        blocks, columns = (state_dict.get(prefix + name) for name in ("blocks", "col_indices"))
        if isinstance(blocks, Tensor) and isinstance(columns, Tensor):
            shape = (columns.numel(), *self.blocks.shape[1:])
            if blocks.shape == shape != self.blocks.shape:
                self.blocks.data, self.blocks.grad = self.blocks.new_empty(shape), None
                self.col_indices = self.col_indices.new_empty(shape[0])
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _LeafBlocks(torch.autograd.Function):
    """`weight.values()` with a dense gradient, since torch cannot store a BSR one in `.grad`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return weight.values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (weight,) = ctx.saved_tensors
        parts = weight.crow_indices(), weight.col_indices(), grad
        return torch.sparse_bsr_tensor(*parts, weight.shape, check_invariants=False).to_dense()


def _linear(
    x: Tensor,
    blocks: Tensor,
    pointers: Tensor,
    columns: Tensor,
    bias: Tensor | None,
    weight_shape: tuple[int, ...],
) -> Tensor:
    if not isinstance(x, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        name, value = ("bias", bias) if isinstance(x, Tensor) else ("x", x)
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Use torch.tensor().")
    x, blocks, bias = autocast(x, blocks, bias)
    shape = x.shape
    _check_shapes(shape, blocks, pointers, columns, bias, weight_shape)
    _check_operand("x", x, blocks)
    if bias is not None:
        _check_operand("bias", bias, blocks)
    product = multiply if can_bypass(x, blocks, bias) else block_product
    if len(shape) == 2:
        return product(x, blocks, pointers, columns, bias, False)
    rows = x.reshape(math.prod(shape[:-1]), shape[-1])
    out = product(rows, blocks, pointers, columns, bias, False)
    return out.view(*shape[:-1], weight_shape[0])


def _check_weight(weight: Tensor) -> None:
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


def _check_shapes(
    shape: torch.Size,
    blocks: Tensor,
    pointers: Tensor,
    columns: Tensor,
    bias: Tensor | None,
    weight_shape: tuple[int, ...],
) -> None:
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


def _pruned(linear: nn.Linear, name: str) -> Any:
    """Return a parameter as the next forward would see it: pruning updates it only then."""
    if hasattr(linear, f"{name}_orig") and hasattr(linear, f"{name}_mask"):
        return getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
    return getattr(linear, name)


def _block_shape(block_size: int | tuple[int, int], shape: torch.Size) -> tuple[int, int]:
    sizes = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size,) * 2
    if len(sizes) != 2 or not all(isinstance(size, int) for size in sizes):
        raise TypeError(f"block_size must be an int or (height, width), got {block_size!r}.")
    if min(sizes) < 1 or shape[0] % sizes[0] or shape[1] % sizes[1]:
        raise ValueError(
            f"block_size must be positive and divide the weight's shape {tuple(shape)}, got "
            f"{block_size}. Choose a divisor of each axis."
        )
    return sizes[0], sizes[1]

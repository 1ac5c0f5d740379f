"""A linear layer whose weight is stored as blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from longattn._linear import quick
from longattn._linear.product import check_weight, checked_product
from longattn._linear.weight import LayerWeight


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
        check_weight(weight)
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
        self.register_forward_pre_hook(_prevent_fusion)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _prevent_fusion not in self._forward_pre_hooks.values():  # Older pickles lack it.
            self.register_forward_pre_hook(_prevent_fusion)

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
        with torch.enable_grad():  # A computed weight then tells whether it is trained.
            weight, bias = _current(linear, "weight"), _current(linear, "bias")
        layer = cls(weight.detach().to_sparse_bsr(_block_shape(block_size, weight.shape)), bias)
        layer.blocks.requires_grad_(getattr(linear, "weight_orig", weight).requires_grad)
        if layer.bias is not None:
            layer.bias.requires_grad_(getattr(linear, "bias_orig", bias).requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """The weight as a `torch.sparse_bsr` tensor that shares this layer's memory.

        It is a copy if a row's `col_indices` are unsorted or repeat, which torch does not allow.
        """
        shape = self.out_features, self.in_features
        return LayerWeight.of(self.blocks, self.crow_indices, self.col_indices, shape)

    def forward(self, x: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        arguments = x, self.bias, (self.blocks, self.crow_indices, self.col_indices, shape)
        out = quick.with_parts(*arguments)
        return checked_product(*arguments) if out is None else out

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
        errors = rest[-1]
        if isinstance(stored, Tensor) and not stored.is_meta and stored.tolist() != own:
            errors.append(
                f"size mismatch for {prefix}weight: the checkpoint's is {tuple(stored.tolist())}, "
                f"and this layer's is {tuple(own)}. Build the layer with the same features."
            )
            return
        blocks, columns = (state_dict.get(prefix + name) for name in ("blocks", "col_indices"))
        if isinstance(blocks, Tensor) and isinstance(columns, Tensor):
            shape = (columns.numel(), *self.blocks.shape[1:])
            if blocks.shape == shape != self.blocks.shape:
                if hasattr(self.blocks, "placements"):
                    errors.append(
                        f"size mismatch for {prefix}blocks: the checkpoint has {shape[0]}, and "
                        f"this layer is sharded with {len(self.blocks)}. Load before you shard."
                    )
                    return
                self._resize(shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _resize(self, shape: tuple[int, ...]) -> None:
        """Keep the same parameter, which hooks and optimizers may hold."""
        blocks = self.blocks
        with torch.inference_mode(blocks.is_inference()):
            resized = blocks.new_empty(shape)
            # While an earlier loss lives, autograd expects gradients of the old shape. Only a
            # change of dtype or device makes it forget.
            blocks.grad, blocks.data = None, blocks.new_empty(0, dtype=torch.complex64)
            blocks.data = resized
            self.col_indices = self.col_indices.new_empty(shape[0])


def _prevent_fusion(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Do nothing: `nn.TransformerEncoderLayer` calls a child with a hook, and fuses the others.

    It then never builds our `weight`, which would wait for the device and break a compiled graph.
    """


def _current(linear: nn.Linear, name: str) -> Any:
    """Return a parameter as the next forward would see it: hooks update it only then."""
    for hook in linear._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(linear)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(linear, do_power_iteration=False)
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

"""`BlockSparseLinear.weight`, for users and for the modules that read it in place of a call."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, multi_head_attention_forward
from torch.utils._pytree import tree_map_only

from longattn._linear.product import Parts, checked_product
from longattn.ops._backends.blocks import check_indices
from longattn.ops._compressed import starts

_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


class LayerWeight(Tensor):
    """A BSR tensor that `F.linear` multiplies with our kernels. All else acts on `plain`.

    torch's fused transformer code cannot take a sparse weight, and steps aside for a subclass.
    """

    plain: Tensor
    parts: Parts | None  # Dense, and in the layer's autograd graph. A detached weight has none.

    @classmethod
    def of(
        cls, blocks: Tensor, pointers: Tensor, columns: Tensor, shape: tuple[int, int]
    ) -> "LayerWeight":
        def build(parts: tuple[Tensor, Tensor, Tensor], check: bool) -> LayerWeight:
            plain = torch.sparse_bsr_tensor(*parts, shape, check_invariants=check)
            return cls._around(plain, (parts[2], parts[0], parts[1], shape))

        if columns.is_cpu:  # torch's check is the quicker, but its failure would be fatal on CUDA.
            with contextlib.suppress(RuntimeError):
                return build((pointers, columns, blocks), check=True)
        block_columns = shape[1] // blocks.shape[2]
        return build(_canonical(pointers, columns, blocks, block_columns), check=False)

    @classmethod
    def _around(cls, plain: Tensor, parts: Parts | None) -> "LayerWeight":
        weight = Tensor._make_subclass(cls, plain)
        weight.plain, weight.parts = plain, parts
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func == _SET_DATA and isinstance(args[0], cls) and args[0].parts:
            raise RuntimeError(
                "Assigning to weight.data would not change a BlockSparseLinear, which makes its "
                "weight anew each time. Write to layer.blocks, or build a new layer."
            )
        if func is linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if isinstance(weight := named["weight"], cls) and weight.parts:
                return checked_product(named["input"], named.get("bias"), weight.parts)
        # That function hides its call of `linear` from us, and torch's cannot train a BSR weight.
        convert = cls._dense if func is multi_head_attention_forward else lambda each: each.plain
        args, kwargs = tree_map_only(cls, convert, (args, kwargs))
        result = func(*args, **kwargs)
        # `nn.Parameter` insists that these two keep the class.
        keeps_class = func is Tensor.detach or func is Tensor.requires_grad_
        return cls._around(result, None) if keeps_class else result

    def _dense(self) -> Tensor:
        return self.plain.to_dense() if self.parts is None else densified(self.parts)


def densified(weight: Parts) -> Tensor:
    """Unlike `to_dense`, this also passes a gradient to the blocks that hold only zeros."""
    blocks, pointers, columns, shape = weight
    _, height, width = blocks.shape
    grid = blocks.new_zeros(shape[0] // height, shape[1] // width, height, width)
    placed = grid.index_put((_block_rows(pointers, columns), columns), blocks, accumulate=True)
    return placed.transpose(1, 2).reshape(shape)


def block_places(pointers: Tensor, columns: Tensor, block_columns: int) -> Tensor:
    """Number the blocks row by row."""
    return _block_rows(pointers, columns) * block_columns + columns


def is_canonical(places: Tensor) -> bool:
    """Say whether each row is sorted and free of repeats, as torch requires."""
    return bool((places.diff() > 0).all())


def _canonical(
    pointers: Tensor, columns: Tensor, blocks: Tensor, block_columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each row and add up its repeats. Our kernels need neither."""
    if columns.is_meta:
        return pointers, columns, blocks
    check_indices(pointers, columns, block_columns)
    places = block_places(pointers, columns, block_columns)
    if is_canonical(places):
        return pointers, columns, blocks
    places, merged = places.unique(return_inverse=True)
    sums = blocks.new_zeros(len(places), *blocks.shape[1:]).index_add(0, merged, blocks)
    return starts(places // block_columns, len(pointers) - 1), places % block_columns, sums


def _block_rows(pointers: Tensor, columns: Tensor) -> Tensor:
    return torch.repeat_interleave(pointers.diff(), output_size=len(columns))

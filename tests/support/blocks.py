"""Block-sparse weights for tests, and their dense form."""

import torch
from support.products import random


def block_mask(grid, block, density=0.4):
    """Return a mask of whole blocks, whose second block row and column are empty."""
    kept = torch.rand(grid, generator=torch.Generator().manual_seed(0)) < density
    kept[:1, :1] = density > 0
    kept[1:2], kept[:, 1:2] = False, False
    return kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def sparse_weight(grid=(3, 4), block=(2, 3), density=0.4, **options):
    mask = block_mask(grid, block, density)
    dense = random(*mask.shape, **options)
    return (dense * mask.to(dense.device)).to_sparse_bsr(block)


def bsr(pointers, columns, blocks, shape):
    return torch.sparse_bsr_tensor(pointers, columns, blocks, shape, check_invariants=False)


def densify(pointers, columns, blocks, shape):
    """Place the blocks with ordinary differentiable operations. Repeated ones add up."""
    _, height, width = blocks.shape
    rows = torch.repeat_interleave(pointers.cpu().long().diff())
    grid = blocks.new_zeros(shape[0] // height, shape[1] // width, height, width)
    placed = grid.index_put((rows, columns.cpu().long()), blocks, accumulate=True)
    return placed.transpose(1, 2).reshape(shape)

"""The linear map of a block-sparse weight. Older pickles name the layer by this path."""

from longattn._linear.function import block_sparse_linear
from longattn._linear.layer import BlockSparseLinear

__all__ = ["BlockSparseLinear", "block_sparse_linear"]

"""The arguments of the slot products and of the block-sparse products.

`ops._backends.slots` and `ops.block_product` say what they mean.
"""

from longattn._spec.signatures import Argument, Signature, tensor

_FILL = Argument("fill", "float64")
_SCORES = (
    tensor("queries", "batch length heads size"),
    tensor("keys", "batch key_length heads size"),
    tensor("out", "batch length heads slots", layout="rows"),
    _FILL,
)
_SUM = (
    tensor("weights", "batch query_length heads slots"),
    tensor("values", "batch source_length heads size"),
    tensor("out", "batch length heads size", layout="rows"),
    Argument("transposed"),
    _FILL,
)
_BAND = tensor("dilations", "heads", "int32"), Argument("left")
BAND_SCORES = Signature("band_scores", *_SCORES, *_BAND)
BAND_SUM = Signature("band_sum", *_SUM, *_BAND)
TABLE_SCORES = Signature("table_scores", *_SCORES, tensor("table", "length slots", "int32"))
TABLE_SUM = Signature(
    "table_sum",
    *_SUM,
    tensor("pointers", "bounds", "int32"),
    tensor("sources", "terms", "int32"),
    tensor("term_slots", "terms", "int32"),
)

_INDICES = tensor("pointers", "bounds", "int64"), tensor("columns", "count", "int64")
BLOCK_PRODUCT = Signature(
    "block_product",
    tensor("x", "length inputs"),
    tensor("blocks", "count height width"),
    *_INDICES,
    tensor("bias", "outputs", optional=True),
    tensor("out", "length outputs"),
    Argument("threads"),  # Of the CPU.
)
BLOCK_OUTER_PRODUCT = Signature(
    "block_outer_product",
    tensor("y", "outputs length"),
    tensor("x", "inputs length"),
    *_INDICES,
    tensor("out", "count height width"),
)

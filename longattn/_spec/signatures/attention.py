"""The arguments of the attention kernels. `ops._backends.interface` says what they mean."""

from longattn._spec.signatures import ELEMENT, Argument, Signature, tensor

LABEL, FIRST, END = range(3)  # The fields of a segment.
TOP, TOTAL = range(2)  # The fields of a carried softmax.
#: The tiled CUDA kernels pad a head to the next of these sizes.
CUDA_TILED_SIZES = (32, 64, 96, 128, 256)
#: Decoding shares the keys among tasks in splits of this many.
DECODE_SPLIT = 1024

_QUERIES, _KEYS = "batch heads queries", "batch key_heads keys"


def _rows(name: str, shape: str, dtype: str = ELEMENT) -> Argument:
    return tensor(name, shape, dtype, "rows")


def _table(name: str, shape: str, dtype: str = "int32", optional: bool = True) -> Argument:
    return tensor(name, shape, dtype, "contiguous", optional)


_COMMON = (
    _rows("query", f"{_QUERIES} size"),
    _rows("key", f"{_KEYS} size"),
    _rows("value", f"{_KEYS} value_size"),
    _table("key_mask", "batch keys", "bool"),
    _table("query_segments", "batch queries 3"),
    _table("key_segments", "batch keys 3"),
    _table("seed", "seeds", "int64"),
    Argument("threshold", "int64"),
    *(Argument(name, "float32") for name in ("boost", "scale", "softcap")),
)
_BAND = Argument("left"), Argument("right"), Argument("q_offset")
_LISTS = _table("pointers", "bounds"), _table("indices", "entries")
_TRANSPOSED_LISTS = (
    _table("transposed_pointers", "transposed_bounds"),
    _table("transposed_indices", "transposed_entries"),
)
_OUT, _LSE = _rows("out", f"{_QUERIES} value_size"), _table("lse", _QUERIES, "float32", False)
_FORWARD = (
    _OUT,
    _LSE,
    _table("sinks", "heads", "float32"),
    _table("carried_sums", f"{_QUERIES} value_size", "float32"),
    _table("carried_softmax", f"{_QUERIES} 2", "float32"),
    Argument("suspend"),
)
_GRAD_OUT = _rows("grad_out", f"{_QUERIES} value_size")
_RESULTS = _OUT, _LSE, _GRAD_OUT, _table("grad_lse", _QUERIES, "float32")
_DELTA = _table("delta", _QUERIES, "float32", False)


def _grads(dtype: str, keys: str = _KEYS) -> tuple[Argument, ...]:
    return (
        _rows("grad_query", f"{_QUERIES} size", dtype),
        _rows("grad_key", f"{keys} size", dtype),
        _rows("grad_value", f"{keys} value_size", dtype),
    )


_CPU_BAND = *_COMMON, *_BAND, _table("dilations", "steps", optional=False)
_BLOCK_SIZE = Argument("block_size")
_CPU_TILED = *_CPU_BAND, *_LISTS, _BLOCK_SIZE
#: `share` is the most queries that the caller wants in one task.
CPU_TILED_FORWARD = Signature("tiled_forward", *_CPU_TILED, *_FORWARD, Argument("share"))
#: `ops._backends.cpu.schedule.Portion` describes a row of `portions`.
CPU_TILED_BACKWARD = Signature(
    "tiled_backward",
    *_CPU_TILED,
    *_RESULTS,
    *_grads("float32"),
    _table("portions", "count 7", "int64", False),
)
#: `fold` heads of one group, with one dilation, share a task. With one split, it needs no tables.
CPU_DECODE = Signature(
    "decode",
    *_CPU_BAND,
    *_FORWARD,
    Argument("fold"),
    _table("split_sums", f"{_QUERIES} splits value_size", "float32"),
    _table("split_softmax", f"{_QUERIES} splits 2", "float32"),
)
CPU_DECODE_GROUPED = Signature("decode_grouped", *CPU_DECODE.arguments)
GATHER_FORWARD = Signature("gather_forward", *_COMMON, *_LISTS, *_FORWARD)
CPU_GATHER_GROUPED_FORWARD = Signature("gather_grouped_forward", *GATHER_FORWARD.arguments)
CPU_GATHER_BACKWARD = Signature(
    "gather_backward",
    *_COMMON,
    *_LISTS,
    *_TRANSPOSED_LISTS,
    *_RESULTS,
    *_grads("float32"),
    _DELTA,
    Argument("one_pass"),
)

# One launch serves `head_count` result heads from `first_head`, which have the same dilation.
_CUDA_TILED = (
    *_COMMON,
    *_BAND,
    _BLOCK_SIZE,
    *map(Argument, ("dilation", "first_head", "head_count")),
)
_STATISTICS = _table("statistics", f"{_QUERIES} 2", "float32", False)
_CUDA_TILED_BACKWARD = *_CUDA_TILED, _GRAD_OUT, _STATISTICS
_GRAD_QUERY, *_GRADS_BY_KEY = _grads(ELEMENT)
CUDA_TILED_FORWARD = Signature("tiled_forward", *_CUDA_TILED, *_LISTS, *_FORWARD)
CUDA_TILED_STATISTICS = Signature("tiled_statistics", *_RESULTS, _STATISTICS)
CUDA_TILED_BACKWARD_QUERY = Signature(
    "tiled_backward_query", *_CUDA_TILED_BACKWARD, *_LISTS, _GRAD_QUERY
)
CUDA_TILED_BACKWARD_KEY = Signature(
    "tiled_backward_key",
    *_CUDA_TILED_BACKWARD,
    *_TRANSPOSED_LISTS,
    *_grads(ELEMENT, "batch result_heads keys")[1:],
)
CUDA_GATHER_BACKWARD_QUERIES = Signature(
    "gather_backward_queries", *_COMMON, *_LISTS, *_RESULTS, _DELTA, _GRAD_QUERY
)
CUDA_GATHER_BACKWARD_KEYS = Signature(
    "gather_backward_keys", *_COMMON, *_TRANSPOSED_LISTS, _LSE, _GRAD_OUT, _DELTA, *_GRADS_BY_KEY
)

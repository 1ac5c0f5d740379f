"""The arguments of the attention kernels. `ops._backends.interface` says what they mean."""

from longattn._spec.signatures import ELEMENT, FILLED, KEPT, Argument, Signature, tensor

LABEL, FIRST, END = range(3)  # The fields of a segment.
LOW, HIGH, CELL_LOW, CELL_HIGH = range(4)  # The fields of a box.
TOP, TOTAL = range(2)  # The fields of a carried softmax.
BY_KEY, BY_DISTANCE, SLOPE = range(3)  # The kinds of bias.
GOING_ON = 2  # On the CPU, a `suspend` that also resumes.
MARK_SHIFT = 5  # Key `j` is bit `j % 32` of word `j >> MARK_SHIFT` in a row of `marks`.
#: Unless a bias is `BY_KEY`, either end of its table holds so many equal entries.
BIAS_MARGIN = 16
#: The tiled CUDA kernels pad a head to the next of these sizes. Past them, the wide ones serve.
CUDA_TILED_SIZES = (32, 64, 96, 128, 256)
#: On CUDA, so many of a line's rows count as one block's when its columns are split.
CUDA_SPLIT_ROWS = 128
#: Lines with no more rows have a forward kernel of their own, for halves and heads of 128.
CUDA_SHORT_ROWS = 64
#: Past this head size, the wide tiled CPU kernels serve. Their scratch spans twice the pages.
CPU_TILED_SIZE = 256
#: On the CPU, a split has this many keys. Replays need a multiple of the launchers' `KEY_STEP`.
DECODE_SPLIT = 1024

_QUERIES, _KEYS = "batch heads queries", "batch key_heads keys"


def _rows(name: str, shape: str, dtype: str = ELEMENT) -> Argument:
    return tensor(name, shape, dtype, "rows")


def _table(name: str, shape: str, dtype: str = "int32", optional: bool = True) -> Argument:
    return tensor(name, shape, dtype, "contiguous", optional)


def _shared(name: str, shape: str, dtype: str = "int32") -> Argument:
    """An optional table that may repeat along its leading axes."""
    return tensor(name, shape, dtype, "rows", optional=True)


def _filled(argument: Argument) -> Argument:
    return argument._replace(role=FILLED)


def _kept(argument: Argument) -> Argument:
    return argument._replace(role=KEPT)


def _lists(prefix: str = "") -> tuple[Argument, ...]:
    lists = _shared(f"{prefix}lists", f"batch {prefix}list_heads {prefix}list_rows 2")
    return _kept(lists), _kept(_table(f"{prefix}indices", f"{prefix}entries"))


_COMMON = (
    _rows("query", f"{_QUERIES} size"),
    _rows("key", f"{_KEYS} size"),
    _rows("value", f"{_KEYS} value_size"),
    _table("key_mask", "batch keys", "bool"),
    _table("query_segments", "batch queries 3"),
    _table("key_segments", "batch keys 3"),
    _shared("boxes", "batch box_heads queries laps 4"),
    tensor("positions", "batch queries", "int32", optional=True),
    tensor("bias", f"{_QUERIES} bias_size", "float32", optional=True),
    tensor("half_bias", f"{_QUERIES} keys", optional=True),  # It stands in for `bias`'s values.
    _table("seed", "seeds", "int64"),
    Argument("threshold", "int64"),
    *(Argument(name, "float32") for name in ("boost", "scale", "softcap")),
    *map(Argument, ("left", "right", "q_offset", "bias_kind", "origin")),
)
_BLOCKS = Argument("block_size"), Argument("listed_size")
_LISTS = *_lists(), *_BLOCKS
_LINES = _shared("lines", "batch line_count 2"), _table("order", "ordered"), Argument("longest")
_CELLS = _table("cells", "cell_heads keys"), Argument("guards")
_MARKS = _shared("marks", "batch mark_heads queries words")
_FOLD = Argument("fold")  # So many heads, which see the same keys of one key head, share a tile.
_GRAD_BIAS = _table("grad_bias", "batch heads bias_rows grad_bias_size", "float32")
_OUT = _filled(_rows("out", f"{_QUERIES} value_size"))
_LSE = _filled(_table("lse", _QUERIES, "float32", False))
_SOFTMAX = (
    _table("sinks", "heads", "float32"),
    _table("carried_sums", f"{_QUERIES} value_size", "float32"),
    _table("carried_softmax", f"{_QUERIES} 2", "float32"),
    Argument("suspend"),
)
_FORWARD = _OUT, _LSE, *_SOFTMAX
_CPU_FORWARD = _OUT, _LSE._replace(optional=True), *_SOFTMAX
_GRAD_OUT = _rows("grad_out", f"{_QUERIES} value_size")
_RESULTS = _OUT, _LSE, _GRAD_OUT, _table("grad_lse", _QUERIES, "float32")
_DELTA = _filled(_table("delta", _QUERIES, "float32", False))


def _grads(dtype: str, keys: str = _KEYS) -> tuple[Argument, ...]:
    return (
        _filled(_rows("grad_query", f"{_QUERIES} size", dtype)),
        _filled(_rows("grad_key", f"{keys} size", dtype)),
        _filled(_rows("grad_value", f"{keys} value_size", dtype)),
    )


_DILATIONS = _kept(_table("dilations", "steps", optional=False))
_CPU_LINES = *_COMMON, *_LINES, Argument("line_heads"), _DILATIONS
_CPU_TILED = *_CPU_LINES, *_LISTS, *_CELLS, _MARKS
#: These tables have axes for the batch, and for heads that divide the query heads.
HEAD_TABLES = tuple(x.name for x in _CPU_TILED if x.optional and "_heads" in str(x.shape[1:2]))
#: With one split of the keys, neither of these is needed.
_CPU_SPLITS = (
    _filled(_table("split_sums", "batch heads places splits value_size", "float32")),
    _filled(_table("split_softmax", "batch heads places splits 2", "float32")),
)
#: `share_rows` is the most rows that the caller wants in one task.
CPU_TILED_FORWARD = Signature(
    "tiled_forward", *_CPU_TILED, *_CPU_FORWARD, _FOLD, *_CPU_SPLITS, Argument("share_rows")
)
#: `ops._backends.cpu.schedule.Portion` describes a row of `portions`.
CPU_TILED_BACKWARD = Signature(
    "tiled_backward",
    *_CPU_TILED,
    *_RESULTS,
    *_grads("float32"),
    _GRAD_BIAS,
    _FOLD,
    _kept(_table("portions", "count 7", "int64", False)),
)
CPU_DECODE = Signature("decode", *_CPU_LINES, *_CPU_FORWARD, _FOLD, *_CPU_SPLITS)
CPU_DECODE_GROUPED = Signature("decode_grouped", *CPU_DECODE.arguments)
#: A query names about one key in `spacing`.
_ZONES = Argument("spacing"), Argument("share_rows")
CPU_GATHER_FORWARD = Signature("gather_forward", *_COMMON, *_LISTS, *_CPU_FORWARD, _FOLD, *_ZONES)
CPU_GATHER_GROUPED_FORWARD = Signature("gather_grouped_forward", *CPU_GATHER_FORWARD.arguments)
CPU_GATHER_BACKWARD = Signature(
    "gather_backward",
    *_COMMON,
    *_LISTS,
    *_lists("transposed_"),
    *_RESULTS,
    *_grads("float32"),
    _GRAD_BIAS,
    _DELTA,
    Argument("one_pass"),
    *_ZONES,
)
#: Each task has a row of `marks`, which are zero before and after.
CPU_TIDY = Signature(
    "tidy",
    tensor("table", "batch heads rows slots"),
    _table("indices", "batch heads rows slots", optional=False),
    _table("lists", "batch heads rows 2", optional=False),
    _table("marks", "tasks words", "int64", False),
    Argument("limit"),
)
#: The last word of a row takes its empty entries.
CPU_MARK = Signature(
    "mark",
    CPU_TIDY.arguments[0],
    _table("marks", "batch heads rows words", optional=False),
    Argument("limit"),
)

# One launch serves `unit_count` units of `fold` result heads, from `first_head` on, which have the
# same dilation. `kernels.tiled.cuda.grid` says what `spread`, `cuts` and `woven` mean.
_CUDA_LINES = (
    *_LINES,
    _FOLD,
    *map(Argument, ("dilation", "first_head", "unit_count", "spread", "cuts", "woven", "adding")),
)
_CUDA_TILED = *_COMMON, *_LISTS, *_CELLS, _MARKS, *_CUDA_LINES
_SPLIT_SUMS = _filled(_table("split_sums", "slots split_size", "float32"))
_SPLIT_SOFTMAX = _filled(_table("split_softmax", "softmax_slots 2", "float32"))
_STATISTICS = _filled(_table("statistics", f"{_QUERIES} 2", "float32", False))
_CUDA_TILED_BACKWARD = *_CUDA_TILED, _GRAD_OUT, _STATISTICS
_GRAD_QUERY, *_GRADS_BY_KEY = _grads(ELEMENT)
#: `grad_bias` has a row for each query from `first_query` on, as far as it goes.
_WAVE = _GRAD_BIAS, Argument("first_query")
CUDA_TILED_FORWARD = Signature(
    "tiled_forward", *_CUDA_TILED, *_FORWARD, _SPLIT_SUMS, _SPLIT_SOFTMAX
)
CUDA_TILED_STATISTICS = Signature("tiled_statistics", *_RESULTS, _STATISTICS)
CUDA_TILED_BACKWARD_QUERY = Signature(
    "tiled_backward_query", *_CUDA_TILED_BACKWARD, _GRAD_QUERY, _SPLIT_SUMS
)
#: Here lines and lists are the keys'. `hulls` hold all queries whose box of that lap has the key.
CUDA_TILED_BACKWARD_KEY = Signature(
    "tiled_backward_key",
    *_CUDA_TILED_BACKWARD,
    _shared("hulls", "batch hull_heads keys hull_laps 2"),
    *_grads(ELEMENT, "batch result_heads keys")[1:],
    _SPLIT_SUMS,
    _filled(_table("split_value_sums", "slots split_value_size", "float32")),
)
CUDA_TILED_BACKWARD_BIAS = Signature("tiled_backward_bias", *_CUDA_TILED_BACKWARD, *_WAVE)
CUDA_TILED_MERGE = Signature(
    "tiled_merge",
    *_CUDA_LINES,
    _LISTS[0],
    _BLOCKS[0],
    Argument("boost", "float32"),
    _rows("result", "batch heads length size"),
    _table("lse", "batch heads length", "float32"),
    _SPLIT_SUMS,
    _SPLIT_SOFTMAX,
)
CUDA_GATHER_FORWARD = Signature("gather_forward", *_COMMON, *_LISTS, *_FORWARD, _FOLD)
CUDA_GATHER_BACKWARD_QUERIES = Signature(
    "gather_backward_queries", *_COMMON, *_LISTS, *_RESULTS, _DELTA, _GRAD_QUERY, *_WAVE
)
CUDA_GATHER_BACKWARD_KEYS = Signature(
    "gather_backward_keys",
    *_COMMON,
    *_lists("transposed_"),
    *_BLOCKS,
    _LSE,
    _GRAD_OUT,
    _DELTA,
    *_GRADS_BY_KEY,
)

"""What the tiled and the gather attention kernels share: arguments, scoring and softmax."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM
from longattn._spec.limits import MAX_HEAD_SIZE
from longattn.compiler.cpu.functions import exp, log, tanh
from longattn.compiler.cpu.program import Array, Expr, Function, Variable, index, let
from longattn.compiler.cpu.vector import Vectors

#: The length of a head's row in scratch. An odd number of cache lines spreads rows over the
#: cache's sets, and the spare columns let register tiles run past the end.
PITCH = MAX_HEAD_SIZE + 16
#: Where a running maximum starts. It is finite, so that a fully masked step gives no NaN.
LOWEST = -3.4e38
LABEL, FIRST, END = range(3)  # The fields of a segment.

QUERY_ROWS = ("batch", "heads", "queries")
KEY_ROWS = ("batch", "key_heads", "keys")


class Attention:
    """Declares the leading arguments of every attention kernel. An empty tensor means none."""

    def __init__(self, function: Function, v: Vectors, dtype: str) -> None:
        self.v = v
        self.query = function.tensor("query", dtype, (*QUERY_ROWS, "size"))
        self.key = function.tensor("key", dtype, (*KEY_ROWS, "size"))
        self.value = function.tensor("value", dtype, (*KEY_ROWS, "value_size"))
        self.out = function.tensor("out", dtype, (*QUERY_ROWS, "value_size"))
        self.lse = function.tensor("lse", "float32", QUERY_ROWS)
        self.key_mask = function.tensor("key_mask", "bool", ("masks", "masked_keys"))
        self.query_segments = function.tensor("query_segments", "int32", ("packs", "labels", 3))
        self.key_segments = function.tensor("key_segments", "int32", ("packs", "key_labels", 3))
        self.seed = function.tensor("seed", "int64", ("seeds",))
        self.scale = function.scalar("scale", "float32")
        self.softcap = function.scalar("softcap", "float32")
        self.dropout_p = function.scalar("dropout_p", "float64")
        self.pointers = function.tensor("pointers", "int32", ("pointer_count",))
        self.indices = function.tensor("indices", "int32", ("index_count",))
        self.dilations = function.tensor("dilations", "int32", ("dilation_count",))
        self.left, self.right, self.q_offset = map(function.scalar, ("left", "right", "q_offset"))

        self.batch, self.heads, self.queries, self.size = self.query.shape
        _, self.key_heads, self.keys, self.value_size = self.value.shape
        self.masked = self.key_mask.shape[0] > 0
        self.packed = self.key_segments.shape[0] > 0
        self.listed = self.pointers.shape[0] > 0
        self.dropping = self.seed.shape[0] > 0
        self.capped = self.softcap > 0
        self.group = T.truncdiv(self.heads, self.key_heads)

    def check(self, function: Function) -> None:
        """Guard the scratch arrays. Call this once all arguments are declared."""
        fits = T.max(self.size, self.value_size) <= MAX_HEAD_SIZE
        function.require(fits, f"head sizes must not exceed {MAX_HEAD_SIZE}")

    def dilation(self, head: Expr) -> Expr:
        """Return one query head's dilation."""
        return let(index(self.dilations[T.min(head, self.dilations.shape[0] - 1)]))

    def is_real(self, batch: Expr, key: Expr) -> Expr:
        """Return 0 for a padded key, and 1 for any other."""
        return T.if_then_else(self.masked, index(self.key_mask[batch, key] != 0), index(1))

    def cap(self, score: Expr) -> Expr:
        """Apply the soft cap."""
        cap = self.v.splat(self.softcap)
        return tanh(self.v, score / cap) * cap

    def cap_slope(self, capped: Expr) -> Expr:
        """Return the soft cap's derivative, given its result. A masked score gives 0."""
        ratio = let(capped / self.v.splat(self.softcap))
        return T.max(self.v.splat(0), let(self.v.splat(1) - ratio * ratio))


class Dropout:
    """The hash that `longattn._spec` defines, for one head. Hashes are held as int32."""

    def __init__(self, problem: Attention, batch: Expr, head: Expr) -> None:
        self._v = problem.v
        seed = let(T.if_then_else(problem.dropping, problem.seed[0], index(0)))
        stream = T.cast(batch * problem.heads + head, "uint32") * T.uint32(DROPOUT_STREAM)
        self._row = self._mix(self._word(T.cast(seed, "uint32") + stream))
        self._column = self._mix(self._word(T.cast(seed >> index(32), "uint32") + stream))
        self._threshold = let(T.cast(index(problem.dropout_p * T.float64(2**32)), "uint32"))
        self._gain = let(T.cast(T.float64(1) / (T.float64(1) - problem.dropout_p), "float32"))

    def rows(self, queries: Expr) -> Expr:
        """Hash a vector of query positions."""
        return self._signed(self._mix(self._row + self._unsigned(queries)))

    def columns(self, keys: Expr) -> Expr:
        """Hash a vector of key positions."""
        return self._signed(self._mix(self._column + self._unsigned(keys)))

    def factor(self, rows: Expr, columns: Expr) -> Expr:
        """Return what weights are multiplied by: 0 or 1 / (1 - p)."""
        kept = self._mix(self._unsigned(rows ^ columns)) >= self._word(self._threshold)
        return let(T.Select(kept, self._v.splat(self._gain), self._v.splat(0)))

    def _mix(self, x: Expr) -> Expr:
        for shift, multiplier in zip((16, 15), DROPOUT_MIX, strict=True):
            x = let(x)
            x = (x ^ x >> self._word(shift)) * self._word(multiplier)
        x = let(x)
        return let(x ^ x >> self._word(16))

    def _word(self, value: Expr) -> Expr:
        return self._v.splat(value, "uint32")

    def _unsigned(self, x: Expr) -> Expr:
        return T.reinterpret(self._v.of("uint32"), x)

    def _signed(self, x: Expr) -> Expr:
        return T.reinterpret(self._v.of("int32"), x)


def normaliser(v: Vectors, top: Expr, total: Expr) -> tuple[Expr, Expr]:
    """Return what ends an online softmax: the output's factor, and the log-sum-exp."""
    total = let(total)
    factor = T.Select(tirx.EQ(total, v.splat(0)), v.splat(0), v.splat(1) / total)
    return let(factor), let(top + log(v, total))


def weight(v: Vectors, score: Expr, lse: Expr) -> Expr:
    """Recompute a weight. Rounding must not take a huge score past its log-sum-exp."""
    return exp(v, T.min(v.splat(0), let(score - lse)))


class Gradients:
    """Declares the further arguments of a backward kernel."""

    def __init__(self, function: Function, dtype: str, result_dtype: str) -> None:
        self.out = function.tensor("grad_out", dtype, (*QUERY_ROWS, "value_size"))
        self.lse = function.tensor("grad_lse", "float32", ("lse_batch", "lse_heads", "lse_queries"))
        self.query = function.tensor("grad_query", result_dtype, (*QUERY_ROWS, "size"))
        self.key = function.tensor("grad_key", result_dtype, (*KEY_ROWS, "size"))
        self.value = function.tensor("grad_value", result_dtype, (*KEY_ROWS, "value_size"))

    def of_lse(self, *where: Expr) -> Expr:
        """Return the gradient of one query's log-sum-exp."""
        return T.if_then_else(self.lse.shape[0] > 0, self.lse[where], T.float32(0))


def is_off(lse: Expr) -> Expr:
    """Tell whether a query sees no key or was switched off. Its inputs must not be read."""
    return tirx.any(lse == T.float32(math.inf), lse == T.float32(-math.inf))


def append(found: Array, count: Variable, item: Expr, keep: Expr) -> None:
    """Add an item to a list if `keep` is 1, without a branch."""
    found[count.get()] = item
    count.set(count.get() + keep)

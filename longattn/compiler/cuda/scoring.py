"""The arithmetic that every attention kernel shares: exponentials, soft capping and dropout."""

import math

from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)


def exp2(x: Expr) -> Expr:
    """2 ** x in float32, to two units in the last place. -inf gives exactly 0."""
    return cu.ptx_value("ex2.approx.ftz.f32", "float32", x)


def log2(x: Expr) -> Expr:
    return cu.call("float32", "log2f", x)


def tanh(x: Expr) -> Expr:
    """The accurate one: the hardware's has 11 good bits, and the cap multiplies its error."""
    return cu.let(cu.call("float32", "tanhf", x))


def softcap(score: Expr, cap: Expr) -> tuple[Expr, Expr]:
    """Return `cap * tanh(score / cap)` and its derivative, for a positive `cap`."""
    ratio = tanh(score / cap)
    return cap * ratio, 1.0 - ratio * ratio


def _uint(value: Expr) -> Expr:
    return cu.cast(value, "uint32")


def mix(x: Expr) -> Expr:
    """The mixing function of `longattn._spec`."""
    x = cu.let(x)
    x = cu.let((x ^ (x >> _uint(16))) * _uint(DROPOUT_MIX[0]))
    x = cu.let((x ^ (x >> _uint(15))) * _uint(DROPOUT_MIX[1]))
    return cu.let(x ^ (x >> _uint(16)))


class Dropout:
    """The dropout hash of one head. Hash a query and a key once each, then ask `keeps`."""

    def __init__(self, seed: Array, head: Expr, threshold: Expr) -> None:
        """`head` is `batch * query_heads + head`, and `threshold` the int64 `floor(p * 2**32)`.

        With a threshold of 0 everything is kept, and `seed` is not read.
        """
        self._threshold = cu.let(_uint(threshold), "threshold")
        self.active = self._threshold != _uint(0)
        bits = cu.Variable(0, "int64", "seed")
        with cu.when(self.active):
            bits.value = seed[0]
        stream = _uint(head) * _uint(DROPOUT_STREAM)
        self._queries = mix(_uint(bits.value) + stream)
        self._keys = mix(_uint(bits.value >> cu.const(32, "int64")) + stream)

    def query(self, position: Expr) -> Expr:
        return mix(self._queries + _uint(position))

    def key(self, position: Expr) -> Expr:
        return mix(self._keys + _uint(position))

    def keeps(self, query_hash: Expr, key_hash: Expr) -> Expr:
        return mix(query_hash ^ key_hash) >= self._threshold

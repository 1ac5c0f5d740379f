"""What turns the products of queries and keys into weights, and the derivatives of that.

Each formula stands here once, in terms of one query and one key at their real positions. A CUDA
thread applies it to scalars. On the CPU any operand may be a vector, of queries or of keys.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM
from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures import attention as fields
from longattn._spec.signatures.attention import END, FIRST, HIGH, LABEL, LOW, TOP, TOTAL
from longattn.compiler import ir
from longattn.compiler.ir import (
    Array,
    Declared,
    Expr,
    Variable,
    cast,
    given,
    let,
    read,
    select,
    when,
)

#: Where a running maximum starts: the lowest finite float32, so that -inf minus it is no NaN.
LOWEST = -3.4028234663852886e38
NOWHERE = MAX_LENGTH  # Past every position.


class Arithmetic(Protocol):
    """What differs between back ends: `isa.vectors.Vectors`, or the module `isa.scalars`."""

    def get(self, array: Any, where: Any) -> Expr: ...
    def exp(self, x: Expr) -> Expr: ...
    def log(self, x: Expr) -> Expr: ...
    def tanh(self, x: Expr) -> Expr: ...
    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr: ...
    def rounded_product(self, a: Expr, b: Expr) -> Expr: ...


def soft_cap(m: Arithmetic, score: Expr, cap: Expr, inverse: Expr) -> tuple[Expr, Expr]:
    """Return the capped score and its derivative. `inverse` is `1 / cap`."""
    ratio = m.tanh(score * inverse)
    return m.rounded_product(ratio, cap), m.fma(ratio, ratio * -1.0, 1.0)


def weight(m: Arithmetic, score: Expr, top: Expr) -> Expr:
    """Return a score's weight, before it is divided by the total."""
    return m.exp(score - top)


def decay(m: Arithmetic, old_top: Expr, new_top: Expr) -> Expr:
    """Return what sums of weights are multiplied by when their maximum rises, to +inf too."""
    return let(select(old_top >= new_top, 1.0, m.exp(old_top - new_top)), "decay")


def finish(m: Arithmetic, top: Expr, total: Expr, boost: Expr) -> tuple[Expr, Expr]:
    """Return the factor from a query's sums to its output, and its log-sum-exp."""
    total = let(total, "total")
    factor = select(ir.equal(total, 0.0), 0.0, boost / total)
    return let(factor, "factor"), let(top + m.log(total), "lse")


def final_weight(m: Arithmetic, score: Expr, lse: Expr) -> Expr:
    """Recompute a weight. Rounding must not take a huge score past its log-sum-exp."""
    exponent = let(score - lse)
    return m.exp(select(exponent > 0.0, 0.0, exponent))


def score_gradient(weight: Expr, grad_weight: Expr, delta: Expr) -> Expr:
    """The softmax's derivative, with `grad_weight` taken before dropout."""
    return weight * (grad_weight - delta)


def differentiate(
    m: Arithmetic, score: Expr, grad_weight: Expr, lse: Expr, delta: Expr, kept: Expr
) -> tuple[Expr, Expr]:
    """Return a weight after dropout, which multiplies by `kept`, and its score's gradient."""
    weight = final_weight(m, score, lse)
    return weight * kept, let(score_gradient(weight, let(grad_weight * kept), delta))


def is_off(lse: Expr) -> Expr:
    """Tell whether a query sees no key or was switched off. Its inputs must not be used."""
    return ir.any_of(ir.equal(lse, math.inf), ir.equal(lse, -math.inf))


def delta(a: Declared, query: tuple[Expr, ...], dot: Expr) -> Expr:
    """Return what `score_gradient` subtracts for a query, given its `grad_out . out`."""
    return let(dot - read(given(a.grad_lse), lambda: a.grad_lse[query], 0.0), "delta")


def mix(x: Expr) -> Expr:
    """The mixing function of `longattn._spec.dropout`."""
    for shift, multiplier in zip((16, 15), DROPOUT_MIX, strict=True):
        x = let(x)
        x = (x ^ (x >> _word(shift))) * _word(multiplier)
    x = let(x)
    return let(x ^ (x >> _word(16)))


def token_hash(side: Expr, position: Expr) -> Expr:
    """`side` is a `Dropout`'s hash of all `queries`, or of all `keys`."""
    return mix(_word(side) + _word(position))


class Dropout:
    """The dropout hash of one head. Hash a query and a key once each, then ask `keeps`."""

    def __init__(self, seed: Array, head: Expr, threshold: Expr) -> None:
        """`head` is `batch * query_heads + head`, and `threshold` the int64 `floor(p * 2**32)`.

        With a threshold of 0 everything is kept, and `seed` is not read.
        """
        self._threshold = let(_word(threshold), "threshold")
        self.active = self._threshold != _word(0)
        bits = read(self.active, lambda: seed[0], cast(0, "int64"))
        stream = _word(head) * _word(DROPOUT_STREAM)
        self.queries = mix(_word(bits) + stream)
        self.keys = mix(_word(bits >> cast(32, "int64")) + stream)

    def query(self, position: Expr) -> Expr:
        return token_hash(self.queries, position)

    def key(self, position: Expr) -> Expr:
        return token_hash(self.keys, position)

    def keeps(self, query_hash: Expr, key_hash: Expr) -> Expr:
        return mix(query_hash ^ key_hash) >= self._threshold


class Bias:
    """One query's bias. For a key it is its row's entry `index(key)`, times `factor(key)`."""

    def __init__(self, s: "Scoring", query: tuple[Expr, Expr, Expr]) -> None:
        a, self._get = s.a, s.m.get
        self._a, self._query, (batch, _, i) = a, query, query
        self._size = cast(a.bias.shape[3], "int32")
        own = cast(i + a.q_offset, "int32")
        self.position = let(read(given(a.positions), lambda: a.positions[batch, i], own))
        centre = select(ir.equal(a.bias_kind, fields.BY_KEY), 0, self.position)
        self.shift = let(cast(a.origin, "int32") - centre, "shift")

    def index(self, key: Expr, margin: Expr = 0) -> Expr:
        """Threads with different margins stay apart where the distance passes a table's end."""
        index = let(cast(key, "int32") + self.shift)
        if isinstance(margin, int):
            return ir.clamp(index, 0, self._size - 1)
        edge = let(select(ir.equal(self._a.bias_kind, fields.BY_KEY), 0, fields.BIAS_MARGIN))
        high = select(index >= self._size - edge, self._size - 1 - margin, index)
        return let(select(index < edge, margin, high))

    def factor(self, key: Expr) -> Expr:
        sloped = ir.equal(self._a.bias_kind, fields.SLOPE)
        return select(sloped, slope_factor(cast(key, "int32"), self.position), 1.0)

    def reading(self, body: Callable[[Callable[[Expr], Expr]], object]) -> None:
        """Run `body(bias)`, where `bias(key)` is a key's."""

        def read_from(table: Array) -> None:
            row = table.at(*self._query)
            body(lambda key: self._get(row, self.index(key)) * self.factor(key))

        with_table(self._a, read_from)

    def of(self, key: Expr) -> Expr:
        value = Variable(0.0, name="bias")
        self.reading(lambda bias: value.set(bias(key)))
        return value.value


def with_table(a: Declared, body: Callable[[Any], None]) -> None:
    """Run `body` on the tensor that holds the bias's values."""
    if a.half_bias.dtype in ir.HALVES:
        ir.branch(given(a.half_bias), lambda: body(a.half_bias), lambda: body(a.bias))
    else:
        body(a.bias)


def slope_factor(key: Expr, position: Expr) -> Expr:
    """Return what ALiBi multiplies its slope by."""
    return let(cast(ir.minimum(key - position, position - key), "float32"))


def in_cells(cell: Expr, low: Expr, high: Expr, guards: Expr) -> Expr:
    """Compare the fields of three words at once. A field that borrows sets its guard bit."""
    return ir.equal(((cell - low) | (high - cell)) & cast(guards, "int32"), 0)


def mark_of(key: Expr) -> tuple[Expr, Expr]:
    """Return a key's word in a row of `marks`, and its int32 bit there."""
    key = let(cast(key, "int32"))
    return let(key >> fields.MARK_SHIFT), let(cast(1, "int32") << (key & 31))


class Bounds(NamedTuple):
    """A token sees those from `low` to `high`, both included, that have its `label`. All int32."""

    low: Expr
    high: Expr
    label: Expr

    def hold(self, position: Expr, label: Expr) -> Expr:
        """Tell whether another token is seen, without a branch."""
        return self.span(position) & let(ir.equal(self.label, label))

    def span(self, position: Expr) -> Expr:
        """The same, whatever its label."""
        return let(self.low <= position) & let(position <= self.high)


class Scoring:
    """The formulas that depend on a call's options. Make it before the parallel code starts."""

    def __init__(self, arguments: Declared, arithmetic: Arithmetic) -> None:
        self.a, self.m = a, _ = arguments, arithmetic
        self.masked, self.segmented = given(a.key_mask), given(a.key_segments)
        self.boxed, self.biased, self.laps = given(a.boxes), given(a.bias), ir.as_index(a.laps)
        self.capped, self.dropping = a.softcap > 0.0, a.threshold > 0
        self.group = ir.as_index(ir.div(a.heads, ir.maximum(a.key_heads, 1)))
        self._inverse_cap = let(1.0 / a.softcap, "inverse_cap")

    def key_rows(self, batch: Expr, key_head: Expr) -> tuple[Any, Any]:
        """Return the keys and the values of one head. `rows.at(position)` is a token's row."""
        return self.a.key.at(batch).at(key_head), self.a.value.at(batch).at(key_head)

    def of_head(self, table: Any, batch: Expr, head: Expr) -> Any:
        """Return a query head's part of a table whose heads divide the query heads."""
        return table.at(batch, ir.div(head * table.shape[1], self.a.heads))

    def box(self, where: tuple[Expr, Expr, Expr], lap: Expr) -> Any:
        return self.of_head(self.a.boxes, *where[:2]).at(where[2], lap)

    @property
    def celled(self) -> Expr:
        return given(self.a.cells)

    def cells(self, head: Expr) -> Any:
        """Return each key's cell. All heads have the same, or each its own."""
        return self.a.cells.at(ir.minimum(head, self.a.cells.shape[0] - 1))

    @property
    def marked(self) -> Expr:
        return given(self.a.marks)

    def marks(self, where: tuple[Expr, Expr, Expr]) -> Any:
        return self.of_head(self.a.marks, *where[:2]).at(where[2])

    def scale(self, product: Expr) -> Expr:
        """Return a score before the cap, rounded, so that it cancels its maximum exactly."""
        return self.m.rounded_product(product, self.a.scale)

    def cap(self, score: Expr) -> tuple[Expr, Expr]:
        """Return `soft_cap` of a scaled product, where `capped` holds."""
        return soft_cap(self.m, score, self.a.softcap, self._inverse_cap)

    def score(self, product: Expr, bias: Callable[[], Expr]) -> tuple[Expr, Expr]:
        """Return a product's score, and the slope of the cap there, under any options."""
        score = Variable(self.scale(product), name="score")
        slope = Variable(1.0, ir.dtype_of(product), "slope")
        with when(self.capped):
            score.value, slope.value = self.cap(let(score.value))
        with when(self.biased):
            score.value += bias()
        return score.value, slope.value

    def dropout(self, batch: Expr, head: Expr) -> Dropout:
        return Dropout(self.a.seed, cast(batch, "int64") * self.a.heads + head, self.a.threshold)

    def kept(self, dropout: Dropout, query: Expr, key: Expr) -> Expr:
        """Return 0 if a pair's weight is dropped, and otherwise 1. `boost` makes up for those."""
        lanes = ir.dtype_of(query + key).partition("x")[1:]
        factor = Variable(1.0, "".join(("float32", *lanes)), "kept")
        with when(self.dropping):
            factor.value = select(dropout.keeps(dropout.query(query), dropout.key(key)), 1.0, 0.0)
        return factor.value

    def is_real(self, batch: Expr, key: Expr, wanted: Expr = True) -> Expr:
        """Tell whether a key is wanted and is not padding. Nothing is read unless it is wanted."""
        wanted = cast(wanted, "bool")
        asked = ir.all_of(wanted, self.masked)
        return read(asked, lambda: self.a.key_mask[batch, key], cast(wanted, "int32")) != 0

    @property
    def hides(self) -> Expr:
        """Whether a pair in a list may be hidden by more than padding."""
        return ir.any_of(self.segmented, self.boxed, self.a.right < NOWHERE)

    def allows(self, query: tuple[Expr, Expr, Expr], key: Expr, wanted: Expr = True) -> Expr:
        """Tell whether a wanted pair from a list is seen. There is one lap, and no cell."""
        batch, real = query[0], let(self.is_real(query[0], key, wanted))

        def inside() -> Expr:
            label = read(self.segmented, lambda: self.a.key_segments[batch, key, LABEL], 0)
            return self.bounds(query, 1).hold(cast(key, "int32"), label)

        return read(ir.all_of(real, self.hides), inside, cast(real, "int32")) != 0

    def bounds(
        self, where: tuple[Expr, Expr, Expr], dilation: Expr, lap: Expr = 0, of_key: bool = False
    ) -> Bounds:
        """Return what the band, a box and the documents leave of a query's keys, or the reverse.

        `where` is the batch, the query head and the token. A key's hull may hold too many queries.
        """
        a, (batch, head, token) = self.a, where
        offset, before, after, segments, boxes, others = (
            (-a.q_offset, a.right, a.left, a.key_segments, a.hulls, a.queries)
            if of_key
            else (a.q_offset, a.left, a.right, a.query_segments, a.boxes, a.keys)
        )
        centre, step = cast(token + offset, "int64"), cast(dilation, "int64")
        low = Variable(ir.clamp(centre - before * step, 0, NOWHERE), "int32", "low")
        high = Variable(ir.clamp(centre + after * step, -1, others - 1), "int32", "high")
        label = Variable(0, "int32", "label")

        def narrow(first: Expr, last: Expr) -> None:
            low.value, high.value = ir.maximum(low.value, first), ir.minimum(high.value, last)

        with when(self.boxed, token >= 0):
            box = self.of_head(boxes, batch, head).at(token, lap)
            narrow(box[LOW], box[HIGH])
        with when(self.segmented, token >= 0):
            segment = segments.at(batch, token)
            label.value = segment[LABEL]
            narrow(segment[FIRST], segment[END] - 1)
        return Bounds(let(low.value), let(high.value), let(label.value))

    @property
    def resumes(self) -> Expr:
        """Whether the softmax and the sums go on from where another launch left them."""
        return ir.all_of(given(self.a.carried_sums), ir.equal(self.a.suspend, 0))

    def start(self, query: tuple[Expr, Expr, Expr]) -> tuple[Expr, Expr]:
        """Return the maximum and the total weight with which a query's softmax starts."""
        a, top, total = self.a, Variable(LOWEST, name="top"), Variable(0.0, name="total")
        with when(given(a.sinks)):
            sink = let(a.sinks[query[1]], "sink")
            top.value = ir.maximum(sink, LOWEST)
            total.value = select(sink >= LOWEST, 1.0, select(sink < LOWEST, 0.0, sink))  # Or NaN.
        with when(self.resumes):
            top.value, total.value = (a.carried_softmax[(*query, field)] for field in (TOP, TOTAL))
        return top.value, total.value

    def finish(self, top: Expr, total: Expr) -> tuple[Expr, Expr]:
        return finish(self.m, top, total, self.a.boost)


def _word(value: Expr) -> Expr:
    return cast(value, "uint32")

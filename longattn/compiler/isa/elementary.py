"""Elementary functions of float32 vectors. TVM's own call libm once per lane."""

import math
from typing import TYPE_CHECKING

from tvm.tirx.script import builder as T

from longattn.compiler.ir import Expr, cast, let, maximum, select

if TYPE_CHECKING:
    from longattn.compiler.isa.vectors import Vectors

#: (2**f - 1) / f on [-1/2, 1/2], fitted so that 2**f has a relative error below 1e-7.
_EXP2 = (0.6931470037, 0.2402224243, 0.0555073358, 0.0096715130, 0.0013264727)
#: Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
_ROUND = 1.5 * 2**23 + 127


def _polynomial(v: "Vectors", x: Expr, coefficients: tuple[float, ...]) -> Expr:
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = v.fma(result, x, coefficient)
    return result


def _split(v: "Vectors", x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return 2**n, and two factors of exp(x) - 2**n. Below 2**-126.5 all of that is zero."""
    x, factor = let(maximum(v.splat(-88), let(x))), math.log2(math.e)  # This order keeps a NaN.
    rounded = let(v.fma(x, factor, _ROUND))
    part = let(v.fma(x, factor, v.splat(_ROUND) - rounded))
    bits = T.reinterpret(v.of("int32"), rounded) << v.splat(23, "int32")
    power = let(T.reinterpret(v.dtype, bits))
    return power, let(part * power), let(_polynomial(v, part, _EXP2))


def exp(v: "Vectors", x: Expr) -> Expr:
    """Return exp(x) for x <= 0: exactly 1 at 0, and exactly 0 at -inf."""
    power, part, series = _split(v, x)
    return let(v.fma(part, series, power))


def tanh(v: "Vectors", x: Expr) -> Expr:
    """Return tanh(x) by way of expm1, which keeps the relative error small near zero."""
    x = let(x)
    negative = x < v.splat(0)
    power, part, series = _split(v, select(negative, 2.0, -2.0) * x)
    less = let(v.fma(part, series, power - v.splat(1)))
    ratio = let(less / (less + v.splat(2)))
    return let(select(negative, ratio, v.splat(-1) * ratio))


def log(v: "Vectors", x: Expr) -> Expr:
    """Return log(x) for a normal positive x, and -inf for 0."""
    x = let(x)
    bits = let(T.reinterpret(v.of("int32"), x))
    power = let((bits - v.splat(0x3F3504F3, "int32")) >> v.splat(23, "int32"))  # Of x * sqrt(2).
    near_one = let(T.reinterpret(v.dtype, bits - (power << v.splat(23, "int32"))))
    s = let((near_one - v.splat(1)) / (near_one + v.splat(1)))
    series = s * _polynomial(v, let(s * s), tuple(2 / n for n in (1, 3, 5, 7, 9)))
    result = v.fma(cast(power, v.scalar), math.log(2), series)
    return let(select(x > v.splat(0), result, x + v.splat(-math.inf)))

"""A CUDA thread's float32 arithmetic, as `scoring` asks for it."""

import math
import sys
from types import SimpleNamespace
from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.ir import Expr

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)


def get(array: cu.Array, where: Any) -> Expr:
    return array[where]


def exp2(x: Expr) -> Expr:
    """2 ** x, to two units in the last place. -inf gives exactly 0."""
    return cu.ptx_value("ex2.approx.ftz.f32", "float32", x)


def log2(x: Expr) -> Expr:
    return cu.call("float32", "log2f", x)


def exp(x: Expr) -> Expr:
    return exp2(x * LOG2_E)


def fused_exp(x: Expr, factor: Expr, reference: Expr) -> Expr:
    """`exp(x * factor - reference)` in two instructions. Its error grows with `reference`."""
    return exp2(fma(x, factor * LOG2_E, reference * -LOG2_E))


def log(x: Expr) -> Expr:
    return log2(x) * LN_2


def tanh(x: Expr) -> Expr:
    return cu.let(cu.call("float32", "tanhf", x))


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return cu.call("float32", "fmaf", *(cu.cast(x, "float32") for x in (a, b, c)))


def rounded_product(a: Expr, b: Expr) -> Expr:
    """A product that the compiler may not fuse with what follows."""
    return cu.call("float32", "__fmul_rn", a, b)


def for_inputs(dtype: str) -> Any:
    """Return this arithmetic, for half precision with the hardware's tanh and logarithm.

    The tanh's 11 good bits are as many as a float16 score has. The logarithm has 22.
    """
    own = vars(sys.modules[__name__])
    rough = {
        "tanh": lambda x: cu.let(cu.ptx_value("tanh.approx.f32", "float32", x)),
        "log": lambda x: cu.ptx_value("lg2.approx.ftz.f32", "float32", x) * LN_2,
    }
    return SimpleNamespace(**own | (rough if dtype in cu.PTX_HALVES else {}))

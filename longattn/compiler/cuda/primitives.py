"""All that a CUDA kernel is written with, in one import: this folder, and most of `ir`."""

from longattn.compiler import ir
from longattn.compiler.cuda.definition import *  # noqa: F403
from longattn.compiler.cuda.thread import *  # noqa: F403
from longattn.compiler.cuda.warps import *  # noqa: F403
from longattn.compiler.ir import (  # noqa: F401
    Expr,
    Variable,
    all_of,
    any_of,
    branch,
    cast,
    compute_type,
    const,
    div,
    dtype_of,
    let,
    loop,
    maximum,
    minimum,
    mod,
    negate,
    repeat_while,
    select,
    unravel,
    when,
)

ceil_div = ir.steps

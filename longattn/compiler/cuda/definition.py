"""How a CUDA kernel declares its arguments, and is launched."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn._spec.signatures import Signature
from longattn.compiler import ir
from longattn.compiler.cuda.thread import Array, call, flat_view, registers
from longattn.compiler.ir import Expr, cast, const, div, let, maximum, when

MAX_BLOCKS = 2**31 - 1


class _GlobalArray(Array):
    """A tensor argument. Its flat view can only be declared in device code, so each use does."""

    @property
    def buffer(self) -> Any:
        return flat_view(self.flat, ir.storage_type(self.dtype), "global")


class Definition(ir.Function):
    """A CUDA kernel: `with Definition(name) as kernel`, then arguments, `launch` and the body.

    What comes before `launch` runs on the host, and may not read a tensor. After the block,
    `kernel.function` is what a generator returns.
    """

    index_type = "int32"

    @property
    def function(self) -> "tirx.PrimFunc":
        return self.result.with_attr("tirx.noalias", True)

    def launch(
        self, blocks: Expr, threads: int, resident: int = 1, divisors: Sequence[Expr] = ()
    ) -> tuple[Expr, Expr]:
        """Start the device code, and return the int32 indices of the block and the thread.

        The grid has one dimension, as only that one goes past 65,535. The compiler keeps to few
        enough registers for `resident` blocks to share a multiprocessor. A GPU has no integer
        division, so name as `divisors` the int32 variables that `div` and `mod` will meet often.
        """
        self.divisions |= {x: _division_by(x) for x in divisors if isinstance(x, tirx.Var)}
        # Unguarded, TVM would wrap an oversized grid around, and give an empty one a block.
        enter, blocks = self._frames.enter_context, let(cast(blocks, "int64"), "blocks")
        rule = f"A CUDA launch has at most {MAX_BLOCKS:,} blocks"
        self.require(blocks <= MAX_BLOCKS, f"{rule}. Split the batch or the heads over calls.")
        enter(when(blocks > 0))
        block = enter(T.launch_thread("blockIdx.x", cast(blocks, "int32")))
        thread = enter(T.launch_thread("threadIdx.x", threads))
        enter(T.attr({"tirx.launch_bounds_min_blocks_per_sm": resident}))
        return block, thread

    def leave_unless(self, condition: Expr) -> None:
        """Skip the rest of the kernel unless a condition holds."""
        self._frames.enter_context(when(condition))

    def local(self, shape: Sequence[int], dtype: str, name: str) -> Array:
        return registers(shape, dtype, name=name)

    def _argument(
        self, name: str, dtype: str, shape: list[Expr], strides: list[Expr], layout: str
    ) -> Array:
        if layout == "rows":
            strides[-1] = const(1, "int64")
        declared = {"strided": strides, "rows": strides, "contiguous": None}[layout]
        offset = tirx.Var(f"{name}_offset", "int64")
        buffer = T.buffer(shape, dtype, strides=declared, elem_offset=offset, align=1, layout=None)
        strides = declared or ir.dense_strides(shape)
        return _GlobalArray(T.arg(name, buffer), dtype, strides, offset, shape)


def _division_by(divisor: Expr) -> Callable[[Expr], Expr]:
    """The host finds 2**63 / divisor, rounded up. Below 2**31, its error changes no quotient."""
    wide = cast(maximum(divisor, 1), "uint64")
    inverse = let(div(const(2**63 - 1, "uint64"), wide) + const(1, "uint64"), "inverse")

    def divide(dividend: Expr) -> Expr:
        doubled = cast(cast(dividend, "uint32") << const(1, "uint32"), "uint64")
        return cast(call("uint64", "__umul64hi", doubled, inverse), "int32")

    return divide


def generator(signature: Signature) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """Make a generator of `body(kernel, arguments, **tile)`."""

    def generate(body: Callable[..., None], name: str, dtype: str, **tile: int) -> Any:
        with Definition(name) as kernel:
            body(kernel, kernel.declare(signature, dtype), **tile)
        return kernel.function

    return lambda body: functools.partial(generate, body)


def sizes(names: str) -> list[Expr]:
    """Return int64 sizes for shapes. The launcher checks that all uses of one agree."""
    return [tirx.Var(name, "int64") for name in names.split()]


def scalar(name: str, dtype: str = "int32") -> Expr:
    """Declare an argument that takes a Python int or float. Its range is not checked."""
    return ir.current().scalar(name, dtype)


def tensor(name: str, shape: Sequence[Expr], dtype: str, layout: str = "strided") -> Array:
    """Declare a tensor argument, indexed with 64-bit offsets.

    `layout` is "strided" (any strides), "rows" (the last stride is 1) or "contiguous". The
    launcher checks it, with the rank, the sizes, the dtype and the device, but not alignment.
    """
    return ir.current().tensor(name, dtype, shape, layout)

"""What CPU kernels add to `longattn.compiler.ir`: threads, scratch memory and prefetches.

    with Function("fill") as function:
        out = function.tensor("out", "float32", ("rows", "columns"))
        value = function.scalar("value", "float32")
        with tasks(out.shape[0]) as row, loop(out.shape[1]) as column:
            out[row, column] = value
    return function.result

Indices are int64 throughout, and tensors may have any strides and alignment.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn.compiler import ir
from longattn.compiler.ir import Expr, branch, let, loop, steps, unravel, when

__all__ = ["Array", "Expr", "Function", "Variable", "Workspace", "branch", "index", "let"]
__all__ += ["local", "loop", "steps", "tasks", "unravel", "when"]

CACHE_LINE = 64
_WORKSPACE_BYTES = 64 << 20  # Reserved once per thread. Untouched pages cost nothing.


def index(value: Expr) -> Expr:
    """Return an integer as int64."""
    return ir.cast(value, "int64")


def tasks(count: Expr) -> Any:
    """Count on torch's threads. Declare variables and scratch arrays inside."""
    count = let(index(count))
    T.evaluate(T.call_extern("int32", "longattn_announce_loop", count))
    return T.parallel(index(0), count)


class Array(ir.Array):
    """Indexing moves scalars as they are stored. `Vectors` converts half precision."""

    shifted = ir.Array.moved

    @property
    def item_bytes(self) -> int:
        return int("".join(filter(str.isdigit, self.dtype))) // 8

    @property
    def per_line(self) -> int:
        return CACHE_LINE // self.item_bytes

    def prefetch(self, *where: Expr, level: int = 2) -> None:
        """Start to bring a row into the cache of level 1 or 2. No address is an error."""
        row = self.at(*where)
        # The usual row of 64 takes no loop, which would cost more than the prefetches.
        for column in range(0, 64, self.per_line):
            row.prefetch_line(column, level)
        with loop(64 // self.per_line, steps(self.shape[-1], self.per_line)) as line:
            row.prefetch_line(line * self.per_line, level)

    def prefetch_line(self, distance: Expr, level: int = 2) -> None:
        """As `prefetch`, for the cache line that lies so many elements after the start."""
        address = T.address_of(self.flat[index(self.offset) + distance])
        hint = T.int32(0), T.int32(4 - level), T.int32(1)  # To read, locality, data.
        T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, *hint))


def local(shape: Sequence[int], dtype: str) -> Array:
    """Declare a small array on the stack. With constant indices it lives in registers.

    The type may be a vector, such as `Vectors.dtype`.
    """
    flat = T.alloc_buffer(
        (index(math.prod(shape)),),
        ir.storage_type(dtype),
        layout=None,
        annotations={"disable_lower_builtin": True},  # Or TVM asks its runtime for the memory.
    )
    return Array(flat, dtype, shape, ir.dense_strides(shape))


class Variable(ir.Variable):
    """An int64, unless told otherwise."""

    def __init__(self, initial: Expr, dtype: str = "int64") -> None:
        super().__init__(initial, dtype)


class Workspace:
    """A task's uninitialised scratch memory, too large for a thread's stack. One per task."""

    def __init__(self) -> None:
        self._memory = T.alloc_buffer((index(_WORKSPACE_BYTES),), "uint8", layout=None)
        self._used = 0

    def array(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        """Reserve an array of 32-bit or 64-bit scalars that starts on a cache line."""
        size = 8 if dtype.endswith("64") else 4
        offset = self._used // size
        self._used += -(-math.prod(shape) * size // CACHE_LINE) * CACHE_LINE
        if self._used > _WORKSPACE_BYTES:
            raise ValueError(
                f"A task may use {_WORKSPACE_BYTES} bytes of scratch, but this one needs at least "
                f"{self._used}. Choose smaller tiles."
            )
        return Array(_flat(self._memory, dtype), dtype, shape, ir.dense_strides(shape), offset)


def _flat(buffer: Any, dtype: str) -> Any:
    flat = T.buffer((index(2**56),), ir.storage_type(dtype), align=1, layout=None)
    # T.decl_buffer would open a frame, after which no argument can be declared.
    T.add_to_parent(tirx.DeclBuffer(flat, data=buffer.data))
    return flat


class Function(ir.Function):
    """A CPU kernel. It needs a last stride of 1 in just the tensors that it reads by vectors."""

    index_type = "int64"

    def counter(self, value: Expr) -> Expr:
        return index(value)

    def bind(self, value: Expr, name: str) -> Expr:
        if (dtype := ir.dtype_of(value)).startswith("boolx"):
            return value  # TVM cannot bind a vector of booleans.
        bound = T.Bind(value)
        # TVM inlines a binding into every later one to analyse it, which takes exponential time.
        # It does not look through memory, and LLVM removes the detour.
        return bound if dtype == "bool" else T.Bind(ir.Variable(bound, dtype).value)

    def local(self, shape: Sequence[int], dtype: str, name: str) -> Array:
        return local(shape, dtype)

    def _argument(
        self, name: str, dtype: str, shape: list[Expr], strides: list[Expr], layout: str
    ) -> Array:
        buffer = T.arg(name, T.buffer(shape, dtype, strides=strides, align=1, layout=None))
        return Array(_flat(buffer, dtype), dtype, shape, strides)

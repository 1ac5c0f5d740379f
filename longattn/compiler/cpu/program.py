"""Arguments, memory and control flow for CPU kernels, on top of TVM's IR builder.

Python runs at build time, so its loops unroll and its functions inline. `loop`, `when` and
`tasks` run in the kernel. Indices are int64 throughout.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr = Any  # A TVM expression, or a Python number that stands for one.

#: Types that memory holds as plain bits. TVM miscompiles bfloat16 arithmetic on the CPU.
_BITS = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
_CACHE_LINE = 64
_WORKSPACE_BYTES = 16 << 20  # Reserved once per thread. Untouched pages cost nothing.


def index(value: Expr) -> Expr:
    """Return an integer as int64."""
    return T.int64(value) if isinstance(value, int) else T.cast(value, "int64")


def let(value: Expr) -> Expr:
    """Evaluate an expression here and once. TVM cannot do so for a vector of booleans."""
    if isinstance(value, int | float):
        return value
    bound = T.Bind(value)
    if (dtype := str(bound.ty.dtype)) == "bool":
        return bound
    # TVM inlines a binding into every later one to analyse it, which takes exponential time.
    # It does not look through memory, and LLVM removes the detour.
    return T.Bind(Variable(bound, dtype).get())


def steps(count: Expr, size: Expr) -> Expr:
    """Return how many steps of `size` cover `count`, which is not negative."""
    return T.truncdiv(count + (size - 1), size)


def unravel(flat: Expr, *sizes: Expr) -> list[Expr]:
    """Split a flat index into one more index than there are `sizes`, the fastest last."""
    parts = []
    for size in reversed(sizes):
        parts.append(let(T.truncmod(flat, size)))
        flat = let(T.truncdiv(flat, size))
    return [flat, *reversed(parts)]


def loop(start: Expr, stop: Expr | None = None) -> Any:
    """Count like `range`."""
    if stop is None:
        start, stop = 0, start
    return T.serial(index(start), index(stop))


def tasks(count: Expr) -> Any:
    """Count on torch's threads. Declare variables and scratch arrays inside."""
    count = let(index(count))
    T.evaluate(T.call_extern("int32", "longattn_announce_loop", count))
    return T.parallel(index(0), count)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """Run the block if the condition holds."""
    with T.If(condition), T.Then():
        yield


def branch(condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """Run one of two blocks."""
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


@dataclass(frozen=True)
class Array:
    """A strided view of memory. Indexing moves scalars as stored; `Vectors` converts them."""

    flat: Any  # A one-dimensional TVM buffer.
    dtype: str
    shape: Sequence[Expr]
    strides: Sequence[Expr]
    offset: Expr = 0

    def position(self, where: Expr | tuple[Expr, ...]) -> Expr:
        """Return the flat index of an element, or of the start of a sub-array."""
        where = where if isinstance(where, tuple) else (where,)
        total = index(self.offset)
        for at, stride in zip(where, self.strides[: len(where)], strict=True):
            total = total + index(at) * stride
        return total

    def at(self, *where: Expr) -> "Array":
        """Fix the leading indices."""
        rank, offset = len(where), let(self.position(where))
        return Array(self.flat, self.dtype, self.shape[rank:], self.strides[rank:], offset)

    def shifted(self, *by: Expr) -> "Array":
        """Move the origin."""
        return Array(self.flat, self.dtype, self.shape, self.strides, let(self.position(by)))

    def prefetch(self, *where: Expr, level: int = 2) -> None:
        """Start to bring a row into the cache of level 1 or 2. No address is an error."""
        start = let(self.position(where))
        per_line = _CACHE_LINE * 8 // int("".join(filter(str.isdigit, self.dtype)))

        def fetch(column: Expr) -> None:
            address = T.address_of(self.flat[start + column])
            hint = T.int32(0), T.int32(4 - level), T.int32(1)  # To read, locality, data.
            T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, *hint))

        # The usual row of 64 takes no loop, which would cost more than the prefetches.
        for column in range(0, 64, per_line):
            fetch(column)
        with loop(64 // per_line, steps(self.shape[-1], per_line)) as line:
            fetch(line * per_line)

    def __getitem__(self, where: Expr | tuple[Expr, ...]) -> Expr:
        return self.flat[self.position(where)]

    def __setitem__(self, where: Expr | tuple[Expr, ...], value: Expr) -> None:
        stored = _BITS.get(self.dtype, self.dtype)
        if isinstance(value, int | float):
            value = tirx.const(value, stored)
        T.buffer_store(self.flat, T.cast(value, stored), [self.position(where)])


def _dense_strides(shape: Sequence[Expr]) -> list[Expr]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def local(shape: Sequence[int], dtype: str) -> Array:
    """Declare a small array on the stack. With constant indices it lives in registers.

    The type may be a vector, such as `Vectors.dtype`.
    """
    flat = T.alloc_buffer(
        (T.int64(math.prod(shape)),),
        _BITS.get(dtype, dtype),
        layout=None,
        annotations={"disable_lower_builtin": True},  # Or TVM asks its runtime for the memory.
    )
    return Array(flat, dtype, shape, _dense_strides(shape))


class Variable:
    """A value that changes while the kernel runs."""

    def __init__(self, initial: Expr, dtype: str = "int64") -> None:
        self._cell = local((1,), dtype)
        self.set(initial)

    def get(self) -> Expr:
        """Return an expression that reads the value wherever it is used."""
        return self._cell[0]

    def set(self, value: Expr) -> None:
        self._cell[0] = value


class Workspace:
    """A task's uninitialised scratch memory, too large for a thread's stack. One per task."""

    def __init__(self) -> None:
        self._memory = T.alloc_buffer((T.int64(_WORKSPACE_BYTES),), "uint8", layout=None)
        self._used = 0

    def array(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        """Reserve an array of 32-bit or 64-bit scalars that starts on a cache line."""
        size = 8 if dtype.endswith("64") else 4
        offset = self._used // size
        self._used += -(-math.prod(shape) * size // _CACHE_LINE) * _CACHE_LINE
        if self._used > _WORKSPACE_BYTES:
            raise ValueError(
                f"A task may use {_WORKSPACE_BYTES} bytes of scratch, but this one needs at least "
                f"{self._used}. Choose smaller tiles."
            )
        return Array(_view(self._memory, dtype), dtype, shape, _dense_strides(shape), offset)


def _view(buffer: Any, dtype: str) -> Any:
    view = T.buffer((T.int64(2**56),), _BITS.get(dtype, dtype), align=1, layout=None)
    # T.decl_buffer would open a frame, after which no argument can be declared.
    T.add_to_parent(tirx.DeclBuffer(view, data=buffer.data))
    return view


class Function:
    """Builds one exported function. Arguments come in the order of their declaration.

    with Function("fill") as function:
        out = function.tensor("out", "float32", ("rows", "columns"))
        value = function.scalar("value", "float32")
        with tasks(out.shape[0]) as row, loop(out.shape[1]) as column:
            out[row, column] = value
    return function.result
    """

    result: Any

    def __init__(self, name: str) -> None:
        self._name = name
        self._sizes: dict[str, Expr] = {}
        self._builder = IRBuilder()

    def __enter__(self) -> "Function":
        self._builder.__enter__()
        self._frame = T.prim_func()
        self._frame.__enter__()
        T.func_name(self._name)
        T.func_attr({"global_symbol": self._name})
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self._frame.__exit__(*error)
        finally:
            self._builder.__exit__(*error)
        if error[0] is None:
            self.result = self._builder.get()

    def scalar(self, name: str, dtype: str = "int64") -> Expr:
        """Declare a number."""
        return T.arg(name, tirx.Var(name, dtype))

    def tensor(self, name: str, dtype: str, shape: Sequence[str | int]) -> Array:
        """Declare a tensor with any strides and alignment.

        A call fails unless the dtype matches and sizes with the same name are equal.
        """
        sizes = [self._size(size) for size in shape]
        strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(len(shape))]
        buffer = T.arg(name, T.buffer(sizes, dtype, strides=strides, align=1, layout=None))
        return Array(_view(buffer, dtype), dtype, sizes, strides)

    def require(self, condition: Expr, message: str) -> None:
        """Raise ValueError from the call unless the condition holds. Not for use in `tasks`."""
        with T.Assert(condition, message, "ValueError"):
            T.evaluate(0)

    def _size(self, size: str | int) -> Expr:
        if isinstance(size, int):
            return T.int64(size)
        return self._sizes.setdefault(size, tirx.Var(size, "int64"))

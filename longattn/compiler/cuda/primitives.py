"""The language of the CUDA generators: kernels, control flow, memory and warp operations.

Each function adds statements to the kernel that is being built. Python loops and functions run
at generation time; `loop`, `unrolled` and `when` run on the device. An expression is evaluated
where it is used, so bind it with `let` if it reads memory that changes or is used twice.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr = Any  # A TVM expression, or a Python number that stands for a constant.

WARP = 32
MAX_SHARED_BYTES = 99 * 1024  # What sm_86, sm_89 and sm_120 give one block.
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "uint16": 2, "float32": 4, "int32": 4, "uint32": 4}
ITEM_BYTES |= {"float64": 8, "int64": 8}
#: The 16-bit floats, as PTX spells them. They are stored as bits and computed on in float32.
PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}
_STORAGE = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}

const = tirx.const
minimum, maximum = T.min, T.max
all_of, any_of, negate = tirx.all, tirx.any, tirx.Not
# C's division, for operands that are not negative. Python's // and % round down, at a cost.
div, mod = T.truncdiv, T.truncmod


class Definition:
    """A kernel: `with Definition(name) as kernel`, then arguments, `launch` and the body.

    Arguments are passed in the order of their `tensor` and `scalar` calls. After the block,
    `kernel.function` is what a generator returns.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._frames = contextlib.ExitStack()
        self._builder = IRBuilder()

    def __enter__(self) -> "Definition":
        self._frames.enter_context(self._builder)
        self._frames.enter_context(T.prim_func())
        T.func_name(self._name)
        T.func_attr({"global_symbol": self._name, "tirx.noalias": True})
        return self

    def __exit__(self, *error: Any) -> None:
        self._frames.__exit__(*error)

    @property
    def function(self) -> "tirx.PrimFunc":
        return self._builder.get()

    def launch(self, blocks: Expr, threads: int, resident: int = 1) -> tuple[Expr, Expr]:
        """Start the device code, and return the int32 indices of the block and the thread.

        The grid has one dimension, as only that one goes past 65,535. The compiler keeps to few
        enough registers for `resident` blocks to share a multiprocessor.
        """
        enter = self._frames.enter_context
        block = enter(T.launch_thread("blockIdx.x", cast(blocks, "int32")))
        thread = enter(T.launch_thread("threadIdx.x", threads))
        enter(T.attr({"tirx.launch_bounds_min_blocks_per_sm": resident}))
        return block, thread


def sizes(names: str) -> list[Expr]:
    """Return int64 sizes for shapes. The launcher checks that all uses of one agree."""
    return [tirx.Var(name, "int64") for name in names.split()]


def scalar(name: str, dtype: str = "int32") -> Expr:
    """Declare an argument that takes a Python int or float. Its range is not checked."""
    return T.arg(name, tirx.Var(name, dtype))


def compute_type(dtype: str) -> str:
    """Return the type in which elements of `dtype` are loaded and summed."""
    return "float32" if dtype in PTX_HALVES else dtype


def cast(value: Expr, dtype: str) -> Expr:
    if isinstance(value, int | float):
        return const(value, dtype)
    return value if dtype_of(value) == dtype else T.cast(value, dtype)


def dtype_of(value: Expr) -> str:
    if isinstance(value, int | float):
        return "int32" if isinstance(value, int) else "float32"
    return str(value.ty.dtype)


def ceil_div(count: Expr, size: Expr) -> Expr:
    return div(count + (size - 1), size)


def unravel(index: Expr, *inner: Expr) -> list[Expr]:
    """Split a row-major index into int32 coordinates, given every extent but the first."""
    coordinates = []
    for extent in reversed(inner):
        coordinates.append(let(mod(index, cast(extent, "int32"))))
        index = let(div(index, cast(extent, "int32")))
    return [index, *reversed(coordinates)]


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """C's conditional. To skip a load that would be out of bounds, use `when`."""
    dtype = dtype_of(no if isinstance(yes, int | float) else yes)
    return tirx.Select(condition, cast(yes, dtype), cast(no, dtype))


def let(value: Expr, name: str = "v") -> Expr:
    """Evaluate now. The result lives until the enclosing `loop` or `when` ends."""
    return value if isinstance(value, int | float) else IRBuilder.name(name, T.Bind(value))


def call(dtype: str, function: str, *arguments: Expr) -> Expr:
    """Call a function of CUDA's maths library, such as "tanhf"."""
    return T.call_pure_extern(dtype, function, *arguments)


def ptx(instruction: str, *operands: Expr) -> None:
    """Emit one instruction. Results come first, and are elements of `registers`."""
    T.evaluate(T.ptx[instruction](*operands))


def ptx_value(instruction: str, dtype: str, *operands: Expr) -> Expr:
    """Emit an instruction that has one result, and return that."""
    result = registers((1,), dtype, name="result")
    ptx(instruction, result[0], *operands)
    return result[0]


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def branch(condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


def loop(start: Expr, stop: Expr, step: Expr = None, unroll: int | None = None) -> Any:
    """`with loop(start, stop) as i`. With no `unroll` factor, the compiler chooses one."""
    return T.serial(start, stop, step=step, unroll=False if unroll == 1 else unroll)


def unrolled(count: int) -> Any:
    """`with unrolled(count) as i`: a loop whose index may pick from `registers`."""
    return T.unroll(count)


@contextlib.contextmanager
def each(outer: int, inner: int) -> Iterator[tuple[Expr, Expr]]:
    """Two `unrolled` loops, one in the other."""
    with unrolled(outer) as i, unrolled(inner) as j:
        yield i, j


def repeat_while(condition: Expr) -> Any:
    """`with repeat_while(condition)`. The condition may only read variables and memory."""
    return T.While(condition)


class Array:
    """Elements at strided offsets of a buffer: `array[i, j]` loads, `array[i, j] = x` stores.

    Loads give `compute_type(dtype)`, and bool gives uint8. Stores convert to `dtype`.
    """

    def __init__(self, buffer: Any, dtype: str, strides: Sequence[Expr], offset: Expr = 0) -> None:
        self.buffer, self.dtype, self.strides, self.offset = buffer, dtype, tuple(strides), offset

    def __getitem__(self, index: Any) -> Expr:
        return widen(self.buffer[self._position(index)], self.dtype)

    def __setitem__(self, index: Any, value: Expr) -> None:
        T.buffer_store(self.buffer, narrow(value, self.dtype), [self._position(index)])

    def at(self, *index: Expr) -> "Array":
        """Fix the leading indices, evaluating their offset once."""
        offset = let(self._position(index), "offset")
        return Array(self.buffer, self.dtype, self.strides[len(index) :], offset)

    def shifted(self, elements: Expr, strides: Sequence[Expr] | None = None) -> "Array":
        """Start some elements further on in memory."""
        offset = let(self.offset + cast(elements, dtype_of(self.offset)), "offset")
        return Array(self.buffer, self.dtype, strides or self.strides, offset)

    def words(self, *index: Expr) -> "Array":
        """View the memory from an aligned element onwards as uint32, to move it unconverted."""
        return Array(self._view(index, "uint32", 4), "uint32", (1,))

    def bytes(self, *index: Expr) -> "Array":
        """View global memory from an element onwards as bytes, through a pointer found now."""
        view = self._view(index, "uint8", const(2**62, "int64"))
        return Array(view, "uint8", (1,), const(0, "int64"))

    def address(self, *index: Expr) -> Expr:
        return T.address_of(self.buffer[self._position(index)])

    def load_vector(self, index: Any, count: int) -> list[Expr]:
        """Load 2 or 4 neighbours of 4 bytes or more each, aligned to their total size."""
        vector = let(self._view(index, f"{self.dtype}x{count}", 1)[0])
        return [tirx.Shuffle([vector], [lane]) for lane in range(count)]

    def store_vector(self, index: Any, values: Sequence[Expr]) -> None:
        """The reverse of `load_vector`."""
        vector = tirx.Shuffle([let(cast(x, self.dtype)) for x in values], list(range(len(values))))
        T.buffer_store(self._view(index, f"{self.dtype}x{len(values)}", 1), vector, [0])

    def _view(self, index: Any, dtype: str, length: Expr) -> Any:
        # With a vector index instead, TVM would load one by one unless it could prove alignment.
        buffer = self.buffer
        pointer = let(T.address_of(buffer[self._position(index)]), "pointer")
        return T.decl_buffer((length,), dtype, data=pointer, scope=buffer.scope(), layout=None)

    def _position(self, index: Any) -> Expr:
        position, dtype = self.offset, dtype_of(self.offset)
        index = index if isinstance(index, tuple) else (index,)
        for i, stride in zip(index, self.strides[: len(index)], strict=True):
            position = position + cast(i, dtype) * stride
        return position


def tensor(name: str, shape: Sequence[Expr], dtype: str, layout: str = "strided") -> Array:
    """Declare a tensor argument, indexed with 64-bit offsets.

    `layout` is "strided" (any strides), "rows" (the last stride is 1) or "contiguous". The
    launcher checks it, with the rank, the sizes, the dtype and the device, but not alignment.
    """
    shape = [cast(size, "int64") for size in shape]
    strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(len(shape))]
    if layout == "rows":
        strides[-1] = const(1, "int64")
    declared = {"strided": strides, "rows": strides, "contiguous": None}[layout]
    offset = tirx.Var(f"{name}_offset", "int64")
    buffer = T.buffer(shape, dtype, strides=declared, elem_offset=offset, align=1, layout=None)
    argument = T.arg(name, buffer)
    return _Argument(argument, dtype, declared or _row_major(shape), offset)


class _Argument(Array):
    """A tensor argument. Its flat view can only be declared in device code, so each use does."""

    def __init__(self, argument: Any, dtype: str, strides: Sequence[Expr], offset: Expr) -> None:
        self._argument = argument
        self.dtype, self.strides, self.offset = dtype, tuple(strides), offset

    @property
    def buffer(self) -> Any:
        return flat_view(self._argument, _STORAGE.get(self.dtype, self.dtype), "global")


def flat_view(buffer: Any, dtype: str, scope: str) -> Any:
    """View a buffer's memory as one long row of another type."""
    length = const(2**62, "int64") if scope == "global" else 2**30
    return T.decl_buffer((length,), dtype, data=buffer.data, scope=scope, align=1, layout=None)


def _row_major(shape: Sequence[Expr]) -> list[Expr]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _allocate(shape: Sequence[int], dtype: str, scope: str, name: str) -> Array:
    storage = _STORAGE.get(dtype, dtype)
    buffer = T.alloc_buffer((math.prod(shape),), storage, scope=scope, align=16, layout=None)
    return Array(IRBuilder.name(name, buffer), dtype, _row_major(shape))


def registers(shape: Sequence[int], dtype: str, fill: Expr = None, name: str = "r") -> Array:
    """Allocate a thread's own array. Index it only with constants and `unrolled` indices."""
    array = _allocate(shape, dtype, "local", name)
    if fill is not None:
        with unrolled(math.prod(shape)) as i:
            Array(array.buffer, dtype, (1,))[i] = fill
    return array


class Variable:
    """A thread's own mutable scalar: `total.value += x`."""

    def __init__(self, initial: Expr, dtype: str | None = None, name: str = "variable") -> None:
        self._cell = registers((1,), dtype or dtype_of(initial), name=name)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._cell[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._cell[0] = value


def shared(shape: Sequence[int], dtype: str, name: str = "shared") -> Array:
    """Allocate static shared memory, aligned to 16 bytes. A kernel may have 48 KB of it."""
    if dtype not in ITEM_BYTES:
        raise ValueError(f"Shared memory holds one of {sorted(ITEM_BYTES)}, got {dtype!r}.")
    return _allocate(shape, dtype, "shared", name)


def dynamic_shared(*arrays: tuple[Sequence[int], str]) -> list[Array]:
    """Allocate all of a kernel's dynamic shared memory: one array for each (shape, dtype)."""
    starts = [0]
    for shape, dtype in arrays:
        starts.append(starts[-1] + -(-math.prod(shape) * ITEM_BYTES[dtype] // 16) * 16)
    total = starts.pop()
    if total > MAX_SHARED_BYTES:
        raise ValueError(
            f"A block has {MAX_SHARED_BYTES} bytes of shared memory, got a need for {total}. "
            "Choose smaller tiles."
        )
    pool = _allocate((total,), "uint8", "shared.dyn", "pool").buffer
    size = tirx.IntImm("int64", total)
    T.add_to_parent(tirx.AttrStmt(0, "tirx.dyn_smem_bytes", size, tirx.Evaluate(0)))
    return [
        Array(
            flat_view(pool, _STORAGE.get(dtype, dtype), "shared.dyn"),
            dtype,
            _row_major(shape),
            start // ITEM_BYTES[dtype],
        )
        for (shape, dtype), start in zip(arrays, starts, strict=True)
    ]


def widen(stored: Expr, dtype: str) -> Expr:
    """Turn an element as it is stored into `compute_type(dtype)`."""
    if dtype == "bfloat16":
        return call("float32", "__uint_as_float", cast(stored, "uint32") << const(16, "uint32"))
    return ptx_value("cvt.f32.f16", "float32", stored) if dtype == "float16" else stored


def narrow(value: Expr, dtype: str) -> Expr:
    """Round a value to an element as it is stored."""
    if dtype in PTX_HALVES:
        return ptx_value(f"cvt.rn.{PTX_HALVES[dtype]}.f32", "uint16", cast(value, "float32"))
    return cast(value, _STORAGE.get(dtype, dtype))


def barrier() -> None:
    """Wait for every thread of the block, all of which must reach this very call."""
    T.evaluate(T.tvm_storage_sync("shared"))


def warp_barrier() -> None:
    """Order the memory accesses of one warp. All 32 lanes take part in every warp operation."""
    T.evaluate(T.call_extern("void", "__syncwarp"))


def shuffle(value: Expr, lane: Expr) -> Expr:
    """Return `value` as another lane has it."""
    return let(T.call_extern(dtype_of(value), "__shfl_sync", _all_lanes(), value, lane))


def shuffle_xor(value: Expr, bits: Expr) -> Expr:
    return let(T.call_extern(dtype_of(value), "__shfl_xor_sync", _all_lanes(), value, bits))


def ballot(condition: Expr) -> Expr:
    """Return a uint32 whose bit `l` is lane `l`'s condition."""
    return let(T.call_extern("uint32", "__ballot_sync", _all_lanes(), condition))


def warp_any(condition: Expr) -> Expr:
    return ballot(condition) != const(0, "uint32")


def warp_integer(operation: str, value: Expr) -> Expr:
    """The "min" or "max" of a whole warp's int32 values, in one instruction."""
    return let(T.call_extern("int32", f"__reduce_{operation}_sync", _all_lanes(), value))


def warp_reduce(value: Expr, combine: Callable[[Expr, Expr], Expr], width: int = WARP) -> Expr:
    """Combine each group of `width` neighbouring lanes. All of them get the same bits."""
    value = let(value)
    for step in range(width.bit_length() - 1):
        value = let(combine(value, shuffle_xor(value, 1 << step)))
    return value


def warp_sum(value: Expr, width: int = WARP) -> Expr:
    return warp_reduce(value, lambda a, b: a + b, width)


def warp_max(value: Expr, width: int = WARP) -> Expr:
    return warp_reduce(value, maximum, width)


def _all_lanes() -> Expr:
    return const(0xFFFFFFFF, "uint32")

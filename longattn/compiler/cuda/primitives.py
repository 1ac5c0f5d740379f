"""What CUDA kernels add to `longattn.compiler.ir`: the launch, PTX, shared memory and warps.

The common names of `ir` are here too, so that a kernel needs one import.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from longattn._spec.signatures import Signature
from longattn.compiler import ir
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

WARP = 32
MAX_BLOCKS = 2**31 - 1
MAX_SHARED_BYTES = 99 * 1024  # What sm_86, sm_89 and sm_120 give one block.
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "uint16": 2, "float32": 4, "int32": 4, "uint32": 4}
ITEM_BYTES |= {"float64": 8, "int64": 8}
#: The 16-bit floats, as PTX spells them. They are stored as bits and computed on in float32.
PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}

ceil_div = ir.steps


class Array(ir.Array):
    """Loads give `compute_type(dtype)`, and bool gives uint8. Stores convert to `dtype`."""

    def __init__(
        self,
        buffer: Any,
        dtype: str,
        strides: Sequence[Expr],
        offset: Expr = 0,
        shape: Sequence[Expr] = (),
    ) -> None:
        super().__init__(buffer, dtype, shape, tuple(strides), offset)

    @property
    def buffer(self) -> Any:
        return self.flat

    def __getitem__(self, where: ir.Where) -> Expr:
        return widen(self.buffer[self.position(where)], self.dtype)

    def __setitem__(self, where: ir.Where, value: Expr) -> None:
        T.buffer_store(self.buffer, narrow(value, self.dtype), [self.position(where)])

    def shifted(self, elements: Expr, strides: Sequence[Expr] | None = None) -> "Array":
        """Start some elements further on in memory."""
        return self.view(elements, self.shape, strides or self.strides)

    def words(self, *index: Expr) -> "Array":
        """View the memory from an aligned element onwards as uint32, to move it unconverted."""
        return Array(self._pointer(index, "uint32", 4), "uint32", (1,))

    def bytes(self, *index: Expr) -> "Array":
        """View global memory from an element onwards as bytes, through a pointer found now."""
        view = self._pointer(index, "uint8", const(2**62, "int64"))
        return Array(view, "uint8", (1,), const(0, "int64"))

    def address(self, *index: Expr) -> Expr:
        return T.address_of(self.buffer[self.position(index)])

    def load_vector(self, index: Any, count: int) -> list[Expr]:
        """Load 2 or 4 neighbours of 4 bytes or more each, aligned to their total size."""
        vector = let(self._vector(index, count)[0])
        return [tirx.Shuffle([vector], [lane]) for lane in range(count)]

    def store_vector(self, index: Any, values: Sequence[Expr]) -> None:
        """The reverse of `load_vector`."""
        vector = tirx.Shuffle([let(cast(x, self.dtype)) for x in values], list(range(len(values))))
        T.buffer_store(self._vector(index, len(values)), vector, [0])

    def _vector(self, index: Any, count: int) -> Any:
        last = self.strides[-1] if self.strides else count
        if not (isinstance(last, int) and last == count):  # Else each element is a whole vector.
            self.dense_rows()
        return self._pointer(index, f"{self.dtype}x{count}", 1)

    def _pointer(self, index: Any, dtype: str, length: Expr) -> Any:
        # With a vector index instead, TVM would load one by one unless it could prove alignment.
        buffer = self.buffer
        pointer = let(T.address_of(buffer[self.position(index)]), "pointer")
        return T.decl_buffer((length,), dtype, data=pointer, scope=buffer.scope(), layout=None)

    def _like(self, shape: Sequence[Expr], strides: Sequence[Expr], offset: Expr) -> "Array":
        return Array(self.buffer, self.dtype, strides, offset, shape)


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

    def specialise(self, a: ir.Declared, absent: Sequence[str], fixed: Mapping[str, int]) -> None:
        """Refuse some optional tensors, and other values of some scalars. Their code then dies."""
        for name in absent:
            array = getattr(a, name)
            self.require(negate(ir.given(array)), f"This kernel takes no {name}.")
            array.shape = [const(0, "int64"), *array.shape[1:]]
        for name in (name for name in fixed if name in vars(a)):
            vars(a)[name], free = const(fixed[name], dtype_of(vars(a)[name])), vars(a)[name]
            self.require(free == fixed[name], f"This kernel takes a {name} of {fixed[name]}.")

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


def is_fixed(argument: Expr) -> bool:
    """Tell whether `Definition.specialise` has made a constant of a scalar."""
    return isinstance(argument, tirx.IntImm)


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


def unrolled(count: int) -> Any:
    """`with unrolled(count) as i`: a loop whose index may pick from `registers`."""
    return T.unroll(count)


@contextlib.contextmanager
def each(outer: int, inner: int) -> Iterator[tuple[Expr, Expr]]:
    """Two `unrolled` loops, one in the other."""
    with unrolled(outer) as i, unrolled(inner) as j:
        yield i, j


def flat_view(buffer: Any, dtype: str, scope: str) -> Any:
    """View a buffer's memory as one long row of another type."""
    length = const(2**62, "int64") if scope == "global" else 2**30
    return T.decl_buffer((length,), dtype, data=buffer.data, scope=scope, align=1, layout=None)


def _allocate(shape: Sequence[int], dtype: str, scope: str, name: str, align: int = 16) -> Array:
    stored = ir.storage_type(dtype)
    buffer = T.alloc_buffer((math.prod(shape),), stored, scope=scope, align=align, layout=None)
    return Array(IRBuilder.name(name, buffer), dtype, ir.dense_strides(shape), 0, shape)


def registers(shape: Sequence[int], dtype: str, fill: Expr = None, name: str = "r") -> Array:
    """Allocate a thread's own array. Index it only with constants and `unrolled` indices."""
    array = _allocate(shape, dtype, "local", name)
    if fill is not None:
        with unrolled(math.prod(shape)) as i:
            Array(array.buffer, dtype, (1,))[i] = fill
    return array


def shared(shape: Sequence[int], dtype: str, name: str = "shared") -> Array:
    """Allocate static shared memory, aligned to 16 bytes. A kernel may have 48 KB of it."""
    if dtype not in ITEM_BYTES:
        raise ValueError(f"Shared memory holds one of {sorted(ITEM_BYTES)}, got {dtype!r}.")
    return _allocate(shape, dtype, "shared", name)


def shared_starts(*arrays: tuple[Sequence[int], str]) -> list[int]:
    """Return the byte at which `dynamic_shared` starts each array, and then the total."""
    sizes = (-(-math.prod(shape) * ITEM_BYTES[dtype] // 16) * 16 for shape, dtype in arrays)
    return list(itertools.accumulate(sizes, initial=0))


def dynamic_shared(
    *arrays: tuple[Sequence[int], str], limit: int = MAX_SHARED_BYTES, align: int = 16
) -> list[Array]:
    """Allocate all of a kernel's dynamic shared memory: one array for each (shape, dtype)."""
    *starts, total = shared_starts(*arrays)
    if total > limit:
        raise ValueError(
            f"A block has {limit} bytes of shared memory, got a need for {total}. "
            "Choose smaller tiles."
        )
    pool = _allocate((total,), "uint8", "shared.dyn", "pool", align).buffer
    size = tirx.IntImm("int64", total)
    T.add_to_parent(tirx.AttrStmt(0, "tirx.dyn_smem_bytes", size, tirx.Evaluate(0)))
    return [
        Array(
            flat_view(pool, ir.storage_type(dtype), "shared.dyn"),
            dtype,
            ir.dense_strides(shape),
            start // ITEM_BYTES[dtype],
            shape,
        )
        for (shape, dtype), start in zip(arrays, starts, strict=True)
    ]


def shared_address(pointer: Expr) -> Expr:
    """Return the uint32 place in shared memory of an `Array.address`."""
    return T.cuda.cvta_generic_to_shared(pointer)


def widen(stored: Expr, dtype: str) -> Expr:
    """Turn an element as it is stored into `compute_type(dtype)`."""
    if dtype == "bfloat16":
        return call("float32", "__uint_as_float", cast(stored, "uint32") << const(16, "uint32"))
    return ptx_value("cvt.f32.f16", "float32", stored) if dtype == "float16" else stored


def narrow(value: Expr, dtype: str) -> Expr:
    """Round a value to an element as it is stored."""
    if dtype in PTX_HALVES:
        return ptx_value(f"cvt.rn.{PTX_HALVES[dtype]}.f32", "uint16", cast(value, "float32"))
    return cast(value, ir.storage_type(dtype))


def unpack(words: Sequence[Expr], dtype: str) -> list[Expr]:
    """Return the float32 values of the elements that uint32 words hold."""
    if dtype == "float32":
        return [let(call("float32", "__uint_as_float", word)) for word in words]
    halves = [word >> const(shift, "uint32") for word in words for shift in (0, 16)]
    return [let(widen(cast(half, "uint16"), dtype)) for half in halves]


def pack(values: Sequence[Expr], dtype: str) -> list[Expr]:
    """The reverse of `unpack`."""
    if dtype == "float32":
        return [call("uint32", "__float_as_uint", value) for value in values]
    instruction, pairs = f"cvt.rn.{PTX_HALVES[dtype]}x2.f32", range(0, len(values), 2)
    return [ptx_value(instruction, "uint32", values[n + 1], values[n]) for n in pairs]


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
    return let(T.call_extern("int32", "__any_sync", _all_lanes(), condition)) != 0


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

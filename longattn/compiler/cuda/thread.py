"""What one CUDA thread has: arrays in each kind of memory, conversions, and PTX instructions."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from longattn.compiler import ir
from longattn.compiler.ir import Expr, cast, const, let

MAX_SHARED_BYTES = 99 * 1024  # What sm_86, sm_89 and sm_120 give one block.
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "uint16": 2, "float32": 4, "int32": 4, "uint32": 4}
ITEM_BYTES |= {"float64": 8, "int64": 8}
#: The 16-bit floats, as PTX spells them. They are stored as bits and computed on in float32.
PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}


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

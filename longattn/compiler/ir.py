"""The language of all kernels, on top of TVM's IR builder: arguments, memory and control flow.

Each call adds statements to the `Function` that is open, whose class is the back end. Python runs
at build time, so its loops unroll and its functions inline; `loop` and `when` run in the kernel.
An expression is evaluated where it is used: bind it with `let` if it reads memory that changes,
or is used twice. Scalars and vectors mix freely.
"""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import tirx
from tvm.ir import StringImm
from tvm.runtime import convert
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.analysis import undefined_vars
from tvm.tirx.script import builder as T

from longattn._spec.signatures import ELEMENT, INDEX, Signature

Expr = Any  # A TVM expression, or a Python number that stands for a constant.
Where = Expr | tuple[Expr, ...]
_Array = TypeVar("_Array", bound="Array")
_Function = TypeVar("_Function", bound="Function")

HALVES = ("float16", "bfloat16")
#: Types that memory holds as plain bits. TVM miscompiles bfloat16 arithmetic on the CPU.
_STORAGE = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
_open: ContextVar["Function"] = ContextVar("function")

const = tirx.const
minimum, maximum = T.min, T.max
all_of, any_of, negate = tirx.all, tirx.any, tirx.Not


def div(a: Expr, b: Expr, span: Any = None) -> Expr:
    """C's `a / b`, for operands that are not negative. Python's // and % round down, at a cost."""
    if (quick := _quick_division(b)) and dtype_of(a) == "int32":
        return quick(a)
    return T.truncdiv(a, b, span)


def mod(a: Expr, b: Expr, span: Any = None) -> Expr:
    """The remainder of `div`. `span` is TVM's, for a place in the source."""
    return a - div(a, b) * b if _quick_division(b) else T.truncmod(a, b, span)


def _quick_division(divisor: Expr) -> Callable[[Expr], Expr] | None:
    function = _open.get(None)
    return function.divisions.get(divisor) if function and isinstance(divisor, tirx.Var) else None


def storage_type(dtype: str) -> str:
    """Return the type in which memory holds elements of `dtype`."""
    return _STORAGE.get(dtype, dtype)


def compute_type(dtype: str) -> str:
    """Return the type in which elements of `dtype` are summed."""
    return "float32" if dtype in HALVES else dtype


def dtype_of(value: Expr) -> str:
    if isinstance(value, int | float):
        return "int32" if isinstance(value, int) else "float32"
    return str(convert(value).ty.dtype)  # Python's == and != give an object of their own.


def cast(value: Expr, dtype: str) -> Expr:
    """Convert each lane. A vector type, such as "int32x8", repeats a scalar."""
    scalar, _, lanes = dtype.partition("x")
    if isinstance(value, int | float):
        value = const(value, scalar)
    own, times, own_lanes = dtype_of(value).partition("x")
    if own != scalar:
        value = T.cast(value, scalar + times + own_lanes)
    return tirx.Broadcast(value, int(lanes)) if lanes and not own_lanes else value


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """C's conditional, lane by lane. To skip a load that would be out of bounds, use `when`."""
    scalar = dtype_of(no if isinstance(yes, int | float) else yes).partition("x")[0]
    lanes = max(dtype_of(x).partition("x")[2] for x in (condition, yes, no))
    dtype = f"{scalar}x{lanes}" if lanes else scalar
    return tirx.Select(condition, cast(yes, dtype), cast(no, dtype))


def equal(a: Expr, b: Expr) -> Expr:
    """`a == b` as an expression, which Python cannot take for a comparison of two objects."""
    return convert(a == b)


def let(value: Expr, name: str = "v") -> Expr:
    """Evaluate here and once. The result lives until the enclosing `loop` or `when` ends."""
    settled = isinstance(value, int | float | tirx.IntImm | tirx.Var)
    return value if settled else current().bind(value, name)


def as_index(value: Expr) -> Expr:
    """`let` an integer that fits the back end's own type: int64 on the CPU, int32 on CUDA."""
    return let(cast(value, current().index_type))


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """Return the nearest number from `low` to `high`, where `low <= high`."""
    return let(minimum(maximum(value, low), high))


def steps(count: Expr, size: Expr) -> Expr:
    """Return how many steps of `size` cover `count`, which is above `-size`."""
    return div(count + (size - 1), size)


def unravel(flat: Expr, *sizes: Expr) -> list[Expr]:
    """Split a flat index into one more index than there are `sizes`, the fastest last."""
    flat, parts = current().counter(flat), []
    for size in reversed(sizes):
        size = cast(size, dtype_of(flat))
        parts.append(let(mod(flat, size)))
        flat = let(div(flat, size))
    return [flat, *reversed(parts)]


def loop(start: Expr, stop: Expr = None, step: Expr = None, unroll: int | None = None) -> Any:
    """`with loop(n) as i` counts like `range`. With no `unroll` factor, the compiler chooses."""
    bounds = map(current().counter, (0, start) if stop is None else (start, stop))
    return T.serial(*bounds, step=step, unroll=False if unroll == 1 else unroll)


@contextlib.contextmanager
def pieces(start: Expr, stop: Expr, size: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Loop over a range in pieces of at most `size`, giving each one's start and stop."""
    stop = current().counter(stop)
    with loop(let(steps(maximum(stop - start, 0), size))) as step:
        first = let(start + step * size)
        yield first, let(minimum(first + size, stop))


def repeat_while(condition: Expr) -> Any:
    """`with repeat_while(condition)`. The condition may only read variables and memory."""
    return T.While(condition)


@contextlib.contextmanager
def when(condition: Expr, *more: Expr) -> Iterator[None]:
    """Run the block if all conditions hold."""
    with current().testing(all_of(condition, *more) if more else condition), T.Then():
        yield


def branch(condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    """Run one of two blocks."""
    with current().testing(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


def read(condition: Expr, load: Callable[[], Expr], otherwise: Expr) -> Expr:
    """Return `load()` if the condition holds. If not, no memory is touched."""
    result = Variable(otherwise, dtype_of(otherwise))
    with when(condition):
        result.value = load()
    return result.value


def bisect(low: Expr, high: Expr, before: Callable[[Expr], Expr]) -> Expr:
    """Return the first index from `low` on, or else `high`, for which `before` no longer holds."""
    first, end = Variable(low), Variable(high)
    with repeat_while(first.value < end.value):
        middle = let(first.value + ((end.value - first.value) >> 1))
        below = let(before(middle))
        first.value, end.value = (
            select(below, middle + 1, first.value),
            select(below, end.value, middle),
        )
    return first.value


def dense_strides(shape: Sequence[Expr]) -> list[Expr]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@dataclass(eq=False)
class Array:
    """A strided view of memory: `array[i, j]` loads, and `array[i, j] = x` stores."""

    flat: Any  # A one-dimensional TVM buffer.
    dtype: str
    shape: Sequence[Expr]
    strides: Sequence[Expr]
    offset: Expr = 0

    def position(self, where: Where) -> Expr:
        """Return the flat index of an element, or of the start of a sub-array."""
        where = where if isinstance(where, tuple) else (where,)
        if len(where) > len(self.strides):
            raise IndexError(
                f"An array with {len(self.strides)} axes takes as many indices at most, got "
                f"{len(where)}. `at` drops the axes that it fixes."
            )
        total = current().counter(self.offset)
        for at, stride in zip(where, self.strides, strict=False):
            total = total + cast(at, dtype_of(total)) * stride
        return total

    def at(self: _Array, *where: Expr) -> _Array:
        """Fix the leading indices, evaluating their offset once."""
        rank, offset = len(where), let(self.position(where), "offset")
        return self._like(self.shape[rank:], self.strides[rank:], offset)

    def moved(self: _Array, *by: Expr) -> _Array:
        """Move the origin along the leading axes."""
        return self._like(self.shape, self.strides, let(self.position(by), "offset"))

    def view(self: _Array, start: Expr, shape: Sequence[Expr], strides: Sequence[Expr]) -> _Array:
        """View the memory with other sizes and strides, from `start` elements in."""
        offset = current().counter(self.offset)
        offset = let(offset + cast(start, dtype_of(offset)), "offset")
        return self._like(shape, [let(stride) for stride in strides], offset)

    def dense_rows(self: _Array) -> _Array:
        """Return this array with a last stride of 1, which the build or each call then checks."""
        current().require_unit(self.strides[-1])
        return self._like(self.shape, (*self.strides[:-1], 1), self.offset)

    def __getitem__(self, where: Where) -> Expr:
        return self.flat[self.position(where)]

    def __setitem__(self, where: Where, value: Expr) -> None:
        T.buffer_store(self.flat, cast(value, storage_type(self.dtype)), [self.position(where)])

    def _like(self: _Array, shape: Sequence[Expr], strides: Sequence[Expr], offset: Expr) -> _Array:
        return type(self)(self.flat, self.dtype, shape, strides, offset)


class Variable:
    """A thread's own mutable value: `total.value += x`. A read happens where it is used."""

    def __init__(self, initial: Expr, dtype: str | None = None, name: str = "variable") -> None:
        if dtype is None:
            dtype = dtype_of(initial)
            dtype = dtype if "float" in dtype else dtype_of(current().counter(initial))
        self._cell = current().local((1,), dtype, name)
        self.set(initial)

    def get(self) -> Expr:
        return self._cell[0]

    def set(self, value: Expr) -> None:
        self._cell[0] = value

    value = property(get, set)


class Declared:
    """The arguments of a `Signature`, their sizes, and the `dtype` of its elements."""

    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The kernel's signature has no argument or size {name!r}.")

    def specialise(self, absent: Sequence[str], fixed: Mapping[str, int]) -> None:
        """Refuse some optional tensors, and other values of some scalars. Their code then dies."""
        own = vars(self)
        for name in absent:
            require(negate(given(own[name])), f"This kernel takes no {name}.")
            own[name].shape = [const(0, "int64"), *own[name].shape[1:]]
        for name in (name for name in fixed if name in own):
            require(own[name] == fixed[name], f"This kernel takes a {name} of {fixed[name]}.")
            own[name] = const(fixed[name], dtype_of(own[name]))

    def is_fixed(self, name: str) -> bool:
        """Tell whether `specialise` has made a constant of a scalar."""
        return isinstance(vars(self)[name], tirx.IntImm)


def require(condition: Expr, message: str) -> None:
    """Raise ValueError from the call unless the condition holds. Not for parallel code."""
    with T.Assert(condition, message, "ValueError"):
        T.evaluate(0)


def given(optional: Array) -> Expr:
    """Tell whether an optional tensor was passed."""
    return optional.shape[0] > 0


def current() -> "Function":
    """Return the function that is being built."""
    if (function := _open.get(None)) is None:
        raise RuntimeError("No kernel is being built. Call this inside `with Function(name):`.")
    return function


class Function(ABC):
    """Builds one exported function, which is `result` after the `with` block.

    Arguments are passed in the order of their declaration.
    """

    index_type: str  # What a signature's `INDEX` stands for.
    result: Any
    require = staticmethod(require)

    def __init__(self, name: str) -> None:
        self._name, self._builder, self._frames = name, IRBuilder(), contextlib.ExitStack()
        #: How to divide an int32 by each variable for which the back end has a quicker way.
        self.divisions: dict[Expr, Callable[[Expr], Expr]] = {}
        self._sizes: dict[str, Expr] = {}
        self._tests: list[Expr] = []
        self._rules: dict[str, Expr] = {}
        self._strides: dict[Expr, tuple[str, Expr]] = {}  # Each argument's name and its size.

    def __enter__(self: _Function) -> _Function:
        self._frames.callback(_open.reset, _open.set(self))
        self._frames.enter_context(self._builder)
        self._frames.enter_context(T.prim_func())
        T.func_name(self._name)
        T.func_attr({"global_symbol": self._name})
        return self

    def __exit__(self, *error: Any) -> None:
        self._frames.__exit__(*error)
        if error[0] is None:
            function, kind = self._builder.get(), StringImm("ValueError")
            checks = [  # TVM's signature has the first two arguments the wrong way round.
                tirx.AssertStmt(holds, kind, [StringImm(rule)])
                for rule, holds in self._rules.items()
            ]
            self.result = function.with_body(tirx.stmt_seq(*checks, function.body))

    def scalar(self, name: str, dtype: str = "int64") -> Expr:
        """Declare an argument that takes a Python int or float. Its range is not checked."""
        return T.arg(name, tirx.Var(name, dtype))

    def tensor(
        self, name: str, dtype: str, shape: Sequence[str | Expr], layout: str = "strided"
    ) -> Any:
        """Declare a tensor. A call fails unless the dtype matches and equally named sizes agree."""
        sizes = [self._size(size) for size in shape]
        strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(len(shape))]
        self._strides |= {stride: (name, size) for stride, size in zip(strides, sizes, strict=True)}
        return self._argument(name, dtype, sizes, strides, layout)

    def declare(self, signature: Signature, element: str) -> Declared:
        """Declare all arguments of a kernel whose tensors hold `element`."""
        values: dict[str, Any] = {}
        fixed = {size for each in signature.arguments if not each.optional for size in each.shape}
        for name, dtype, shape, layout, optional, _ in signature.arguments:
            dtype = {ELEMENT: element, INDEX: self.index_type}.get(dtype, dtype)
            if not shape:
                values[name] = self.scalar(name, dtype)
                continue
            named = [size for size in shape if isinstance(size, str)]
            own = {size: f"{name}_{size}" for size in named if optional and size in fixed}
            values[name] = self.tensor(name, dtype, [own.get(str(n), n) for n in shape], layout)
            if own:
                agree = (equal(self._size(size), self._size(own[size])) for size in own)
                holds = any_of(negate(given(values[name])), functools.reduce(all_of, agree))
                self._rules[f"{name} must have shape ({', '.join(map(str, shape))})"] = holds
        return Declared(self._sizes | values | {"dtype": element})

    @contextlib.contextmanager
    def testing(self, condition: Expr) -> Iterator[None]:
        """Open the `if` of `when` and `branch`."""
        self._tests.append(cast(condition, dtype_of(condition)))
        with T.If(condition):
            yield
        self._tests.pop()

    def require_unit(self, stride: Expr) -> None:
        """Refuse a vector access along an axis with another stride than 1."""
        if not isinstance(stride, int) and stride in self._strides:
            if any(stride in set(undefined_vars(convert(test))) for test in self._tests):
                return  # The kernel has another way for other strides.
            name, size = self._strides[stride]
            rule = f"{name} is read or written by vectors, so its last stride must be 1"
            self._rules[f"{rule}. Pass it .contiguous()"] = any_of(equal(stride, 1), size <= 1)
        elif not isinstance(stride, int | tirx.IntImm) or int(stride) != 1:
            raise ValueError(
                f"A vector holds neighbours in memory, so the last stride must be 1, got {stride}. "
                "Copy the row to scratch, or access it one element at a time."
            )

    def counter(self, value: Expr) -> Expr:
        """Return an integer in the type that loops and indices have."""
        return value

    def bind(self, value: Expr, name: str) -> Expr:
        """Implement `let`."""
        return IRBuilder.name(name, T.Bind(value))

    @abstractmethod
    def local(self, shape: Sequence[int], dtype: str, name: str) -> Array:
        """Allocate a thread's own small array."""

    @abstractmethod
    def _argument(
        self, name: str, dtype: str, shape: list[Expr], strides: list[Expr], layout: str
    ) -> Array: ...

    def _size(self, size: str | Expr) -> Expr:
        if not isinstance(size, str):
            return cast(size, "int64")
        return self._sizes.setdefault(size, tirx.Var(size, "int64"))

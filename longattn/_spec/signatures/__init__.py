"""The arguments of every kernel, in one table per family.

A generator declares its arguments from a `Signature`, launch code passes them by name through the
same one, and the ABI number is a digest of them all. Adding an argument is one line here.
"""

import operator
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

#: In place of a dtype: the one that the kernel is named for.
ELEMENT = "element"
#: In place of a scalar's dtype: int64 on the CPU, and int32 on CUDA.
INDEX = "index"
#: CUDA kernels move a row in aligned grains of this size.
GRAIN_BYTES = 16
#: What a replay does about a tensor that the caller did not give. A pass allocates a `FILLED` one
#: and leaves it to its kernels. A `KEPT` one follows from a fixed pattern and the sizes alone.
FILLED, KEPT = "filled", "kept"


class Argument(NamedTuple):
    """A scalar, or a tensor if it has a shape. A call fails unless equally named sizes agree.

    Launch code cuts a call along the sizes that are named "batch", or end in "heads".
    """

    name: str
    dtype: str = INDEX
    shape: tuple[str | int, ...] = ()
    layout: str = "strided"  # What CUDA needs: "strided", "rows" (last stride 1) or "contiguous".
    optional: bool = False  # An absent tensor is passed as one whose first size is 0.
    role: str = ""  # A pass that makes a tensor with no role is not replayed.


def tensor(
    name: str, shape: str, dtype: str = ELEMENT, layout: str = "strided", optional: bool = False
) -> Argument:
    """Describe a tensor by its sizes, such as "batch keys 3"."""
    sizes = tuple(int(size) if size.isdigit() else size for size in shape.split())
    return Argument(name, dtype, sizes, layout, optional)


class Signature:
    """The kernels `{name}_{dtype}`. `pack` puts their named arguments in order."""

    def __init__(self, name: str, *arguments: Argument) -> None:
        self.name, self.arguments = name, arguments
        self.pack: Callable[[Mapping[str, Any]], tuple[Any, ...]] = operator.itemgetter(
            *(argument.name for argument in arguments)
        )


def listed(family: ModuleType) -> list[Signature]:
    """Return the signatures of one of the modules beside this."""
    return [each for each in vars(family).values() if isinstance(each, Signature)]

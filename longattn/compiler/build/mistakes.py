"""Turns an error in a user's file into a message that names their line and the remedy."""

import faulthandler
import functools
import re
from collections.abc import Callable
from typing import Any

from longattn._spec import user_files
from longattn.compiler.build.errors import BuildError

_OLD_TVM = 'docs/own-kernels.md has a table of old names and new ones, under "From older TVM".'
#: Remedies, by a pattern of the error's message. The first that matches is given.
_REMEDIES = {
    r"of torch halted|named 'torch": (
        "The build has no torch: import it inside the functions that use it."
    ),
    r"create_schedule": (
        "This TVM has no schedules in TE. Return te.create_prim_func([inputs..., outputs...]) "
        f"from kernels(), which needs no schedule. {_OLD_TVM}"
    ),
    r"module 'tvm[\w.]*' has no attr|named '(tvm\.|topi)|from 'tvm[\w.]*'": _OLD_TVM,
    r"got `?None|NoneType": "Does a function lack its `return`?",
    r"beyond top-level package": "Move that module into the kernel file's folder, or below it.",
    r"Cannot use and / or / not": "Write te.if_then_else(te.all(...), a, b) for Python's `if`.",
    r"Reductions are only allowed at the top": "Give the sum a te.compute of its own.",
}


def explain(error: BaseException) -> str:
    remedies = (to for pattern, to in _REMEDIES.items() if re.search(pattern, str(error)))
    return f"{user_files.describe(error)}\n{next(remedies, '')}".strip()


@functools.cache
def guard_tvm() -> None:
    """Before a user's code runs, make errors of two things that TVM's te.compute lets through.

    It crashes on an element of None, and `create_prim_func` drops a sum's `where` and `init`.
    """
    from tvm import tirx
    from tvm.te import _ffi_api

    make = _ffi_api.ComputeOp

    def compute(*arguments: Any) -> Any:
        for each in arguments[-1]:
            if each is None:
                raise TypeError("te.compute's function must return an element, got None.")
            if isinstance(each, tirx.Reduce) and (
                each.init or getattr(each.condition, "value", 0) != 1
            ):
                raise ValueError(
                    "This TVM would ignore the reduction's `where` or `init`. Choose each term "
                    "with te.if_then_else, and add a start in a te.compute of its own."
                )
        return make(*arguments)

    _ffi_api.ComputeOp = compute
    faulthandler.enable(file=2)  # Any other crash then shows the user's line.


def checked(generator: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `generate`, so that a result of the wrong kind names its line."""

    def generate(name: str, /, *target: Any, **tile: Any) -> Any:
        import tvm

        function = generator(name, *target, **tile)
        if isinstance(function, tvm.IRModule):
            return function
        if function is None:
            problem = "returns nothing. End it with `return function.result`."
        elif not isinstance(function, tvm.tirx.PrimFunc):
            problem = f"must return a PrimFunc, such as `function.result`, got {type(function)}."
        elif isinstance(function.body, tvm.s_tir.SBlockRealize):
            problem = "returns a function that is not lowered. Return it from kernels() instead."
        else:
            return function.with_attr("global_symbol", name)
        code = getattr(generator, "__code__", None)
        text = f"The generator {problem}"
        raise BuildError(
            user_files.at(code.co_filename, code.co_firstlineno, text) if code else text
        )

    return generate

"""Keeps `torch.jit.trace` from reusing a number that held only for its example input."""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("longattn", "FRAGMENT")
# A trace drops a call whose results are unused, unless it has to assume side effects.
_library.define(
    "check_frozen(Tensor value, int traced, str what) -> ()", alias_analysis="CONSERVATIVE"
)
_library.define("check_rule(Tensor holds, str rule) -> ()", alias_analysis="CONSERVATIVE")


def frozen(value: Any, what: str) -> int:
    """Return an int, a size or a one-element tensor as a number that Python may act on.

    `torch.jit.trace` would take the number for a constant, so the trace gets a check that raises
    when it differs. While it traces, sizes and sums of sizes are tensors: pass them as they are.
    `what` is a phrase such as "the number of keys".
    """
    if not isinstance(value, Tensor):
        return value
    number = int(value)
    if torch.jit.is_tracing():
        torch.ops.longattn.check_frozen(value, number, what)
    return number


def frozen_float(value: Any, what: str) -> Any:
    """As `frozen`, for a number that need not be whole."""
    if not isinstance(value, Tensor) or value.requires_grad:
        return value
    rule = f"torch.jit.trace fixed {what} at {float(value)}, got an input for which it differs"
    recheck(value.double() == float(value), rule)
    return float(value)


def recheck(holds: Any, rule: str) -> None:
    """Have a trace repeat a check that Python made on its example, such as one of two sizes."""
    if isinstance(holds, Tensor) and torch.jit.is_tracing():
        torch.ops.longattn.check_rule(holds, rule)


def _check_rule(holds: Tensor, rule: str) -> None:
    if not holds:
        raise ValueError(f"{rule}. Call the function without torch.jit.trace to see the values.")


def _check_frozen(value: Tensor, traced: int, what: str) -> None:
    if int(value) != traced:
        raise ValueError(
            f"torch.jit.trace fixed {what} at {traced}, got an input for which it is "
            f"{int(value)}. Trace again with this input, or use torch.export or torch.compile."
        )


_library.impl("check_frozen", _check_frozen, "CompositeExplicitAutograd")
_library.impl("check_rule", _check_rule, "CompositeExplicitAutograd")

"""Gives `FlopCounterMode` our formulas, without importing it.

Its module imports Triton, or logs a warning. A counter copies the formulas when it is made, which
may be before our first call, so we hand them over when someone else imports the module.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "torch.utils.flop_counter"
_waiting: list[tuple[Any, Callable[..., int]]] = []


def register(operator: Any, count: Callable[..., int]) -> None:
    """Have `count(*arguments)` give the floating-point operations of a call."""
    _waiting.append((operator, lambda *arguments, out_val: count(*arguments)))
    if _MODULE in sys.modules:
        _hand_over(sys.modules[_MODULE])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _hand_over(module: ModuleType) -> None:
    while _waiting:
        operator, formula = _waiting.pop()
        module.register_flop_formula(operator, get_raw=True)(formula)


class _Finder:
    """Finds that one module as Python would, and adds a step to its loading."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)))
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:  # A loader may serve several modules.
                _hand_over(module)

        spec.loader.exec_module = execute_and_register
        return spec

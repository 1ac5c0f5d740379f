"""Runs a built CUDA library in the PTX simulator, on tensors that lie on the CPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from longattn._cli.check.guarded import KernelFault
from longattn.compiler import simulator


def finder(path: Path) -> Callable[[str], Callable[..., Any]]:
    library = simulator.Library(path)

    def call(name: str, *arguments: Any) -> Any:
        try:
            return library.call(name, *arguments, schedule=simulator.SHUFFLED).result
        except simulator.Error as error:
            raise KernelFault(str(error)) from None

    return lambda name: functools.partial(call, name)

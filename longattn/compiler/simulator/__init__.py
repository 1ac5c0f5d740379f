"""Runs built CUDA code on the CPU, and checks every access. docs/cuda.md says what that shows.

    library = Library("libkernels_cuda.so")
    _, launches = library.call("band_scores", x, y, out, outputs=[2])

`Module` and `Call` run PTX that has no launcher. `ptx` reads the text, `assembler` turns a kernel
into words, `instructions` gives each opcode a line of C++, and `engine` compiles those lines with
native/, which executes the words.
"""

from longattn.compiler.simulator.errors import Error, Fault, Unsupported
from longattn.compiler.simulator.library import Library
from longattn.compiler.simulator.memory import View, tensor_map
from longattn.compiler.simulator.module import (
    ASCENDING,
    DESCENDING,
    SCHEDULES,
    SHUFFLED,
    Call,
    Launch,
    Module,
)

__all__ = [
    "ASCENDING",
    "DESCENDING",
    "SCHEDULES",
    "SHUFFLED",
    "Call",
    "Error",
    "Fault",
    "Launch",
    "Library",
    "Module",
    "Unsupported",
    "View",
    "tensor_map",
]

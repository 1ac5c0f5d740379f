"""Turn a generated function into machine code."""

import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm.tirx import transform

from longattn._spec.targets import CpuTarget

#: LLVM would only copy the short loops over a row's tail, at a third of the compile time.
_LLVM_OPTIONS = [
    "-unroll-runtime:bool=false",
    "-vectorize-loops:bool=false",
    "-enable-nontrivial-unswitch:bool=false",
]


def compile_object(function: Any, target: CpuTarget) -> bytes:
    """Return the ELF object for one PrimFunc."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        llvm_module(function, target).write_to_file(str(path))
        return path.read_bytes()


def llvm_module(function: Any, target: CpuTarget) -> Any:
    """Return TVM's LLVM module for one PrimFunc.

    The generators tile, flatten and vectorise by themselves, so only the passes that add the
    calling convention run. They are applied directly, which registers nothing in TVM.
    """
    llvm = tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": f"{target.machine}-linux-gnu",
            "mcpu": target.llvm_cpu,
            "mattr": list(target.llvm_features),
            "cl-opt": _LLVM_OPTIONS,
        }
    )
    module = tvm.IRModule({function.attrs["global_symbol"]: function})
    for step in (
        transform.BindTarget(llvm.with_host(llvm)),
        transform.MakePackedAPI(),
        transform.BF16StorageLegalize(),  # LLVM code generation crashes on bfloat16 arguments.
        transform.LowerTVMBuiltin(),
        transform.LowerIntrin(),
    ):
        module = step(module)
    return tvm.get_global_func("target.build.llvm")(module, llvm)

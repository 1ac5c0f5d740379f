"""`python trial_call.py LIBRARY KERNEL...`: call each kernel, and print how the call ended.

The audit runs this against the stub driver. Arguments are made up from the signature that a
launcher quotes when it gets none, with every free size 1. No memory is ever read.
"""

import ctypes
import json
import re
import sys
from typing import Any

_PARAMETER = re.compile(r"\w+: (?:Tensor\(\[(.*?)\], (\w+)\)|(\w+))")
_DEVICE = 2, 0  # The first of CUDA's.


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rest", ctypes.c_uint64 * 4),  # No strides, offset, context or deleter.
    )


def _capsule(shape: str, dtype: Any, kept: list[object]) -> Any:
    sizes = [_size(x) for x in shape.split(",") if x]
    array = (ctypes.c_int64 * len(sizes))(*sizes)
    tensor = _ManagedTensor(256, _DEVICE, len(sizes), dtype.type_code, dtype.bits, 1, array)
    kept.append(tensor)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(tensor), b"dltensor", None)


def _size(text: str) -> int:
    constant = re.fullmatch(r"\s*(?:T\.int64\()?(\d+)\)?", text)
    return int(constant[1]) if constant else 1


def _outcome(function: Any, *arguments: Any) -> str:
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "it returned"


def main(library: str, *kernels: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would import it, slowly.
    import tvm_ffi

    module = tvm_ffi.load_module(library)
    kept: list[object] = []
    outcomes = {}
    for name in kernels:
        signature = _outcome(module[name]).partition("`")[2]
        arguments = [
            tvm_ffi.from_dlpack(_capsule(shape, tvm_ffi.dtype(dtype), kept)) if dtype else 1
            for shape, dtype, _ in _PARAMETER.findall(signature)
        ]
        outcomes[name] = _outcome(module[name], *arguments)
        arguments.clear()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""From a generator's function to one CUDA C++ translation unit: the kernel and its launcher."""

import contextlib
import os
import re
from collections.abc import Iterator

import tvm
from tvm.backend.cuda import export_cuda_host
from tvm.tirx import transform
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

# TVM's own headers bring in the C++ library and tvm-ffi's C++ API. They would tie the wheel to
# one libstdc++ and take longer to parse than a kernel takes to compile, so these replace them.
# The 16-bit types are opaque: arithmetic on them is a compile error, not a wrong number.
_DEVICE_HEADER = """\
#include <stdint.h>
#include <cuda_runtime.h>
#include <math_constants.h>
#define uint unsigned int
#define uchar unsigned char
#define ushort unsigned short
struct half;
struct nv_bfloat16;
"""
_HOST_HEADER = """\
#include <tvm/ffi/extra/c_env_api.h>
#define TVM_DLL TVM_FFI_DLL_EXPORT
namespace {
struct DeviceGuard {
  int previous = -1;
  cudaError_t enter(int device) {
    int current;
    cudaError_t error = cudaGetDevice(&current);
    if (error != cudaSuccess || current == device) return error;
    previous = current;
    return cudaSetDevice(device);
  }
  ~DeviceGuard() { if (previous >= 0) cudaSetDevice(previous); }
};
}
"""
_ENTER_DEVICE = r"DeviceGuard guard;\n  if (::tvm_cuda_host_check(guard.enter(\1)) != 0) return -1;"
_EDITS = (
    (r"\A.*?  #define ushort unsigned short\n#endif\n", _DEVICE_HEADER),
    (r"#include <tvm/ffi/c_api.h>.*?void\* __tvm_ffi__library_ctx = NULL;\n", _HOST_HEADER),
    (r"  TVM_FFI_SAFE_CALL_BEGIN\(\);\n  try \{\n", ""),
    (r"  \} catch \(\.\.\.\) \{.*?TVM_FFI_SAFE_CALL_END\(\);\n", ""),
    (r"tvm::ffi::CUDADeviceGuard cuda_device_guard\(([^\n]*)\);", _ENTER_DEVICE),
)


def translation_unit(function: "tvm.tirx.PrimFunc | tvm.IRModule") -> str:
    """Return the source that nvcc compiles.

    Nothing is simplified or unrolled here. nvcc does both, and the source stays readable.
    """
    if isinstance(function, tvm.IRModule):
        module = function
    else:
        module = tvm.IRModule({function.attrs["global_symbol"]: function})
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="cuda_host")
    for step in (
        transform.BindTarget(target),
        transform.FlattenBuffer(),
        transform.SplitHostDevice(),
        transform.MakePackedAPI(),
        transform.BF16StorageLegalize(),
    ):
        module = step(module)
    host, devices = split_host_device_mods(module)
    host = transform.LowerIntrin()(transform.LowerTVMBuiltin()(host))
    devices = {key: transform.LowerIntrin()(device) for key, device in devices.items()}
    with _source_only():
        source = export_cuda_host(tir_to_runtime(host, devices, target.host))
    return _without_cpp_library(source)


@contextlib.contextmanager
def _source_only() -> Iterator[None]:
    """Where it finds a libcuda, TVM would otherwise go on to compile the source with NVRTC."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    previous = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


def _without_cpp_library(source: str) -> str:
    for pattern, replacement in _EDITS:
        source, count = re.subn(pattern, replacement, source, flags=re.DOTALL)
        if not count:
            raise RuntimeError(
                f"TVM's CUDA source has nothing that matches {pattern!r}. "
                f"After a change of TVM version, update _EDITS in {__name__}."
            )
    return source

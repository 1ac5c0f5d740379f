"""An emulated kernel, called like a real one but with CPU tensors."""

import ctypes
import functools
import threading

import torch
import tvm_ffi

from emulator import compiler

ASCENDING, DESCENDING, SHUFFLED = SCHEDULES = (0, 1, 2)

_lock = threading.Lock()
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Fault(AssertionError):
    """A kernel did something that is undefined on a GPU."""


@functools.cache
def runtime():
    library = ctypes.CDLL(str(compiler.runtime_library()), ctypes.RTLD_GLOBAL)
    library.emulator_last_stream.restype = ctypes.c_void_p
    library.emulator_add_tensor.restype = ctypes.c_bool
    return library


class Kernel:
    """Compiled on construction. Each call runs under the next of the schedules."""

    def __init__(self, name, source):
        runtime()
        self.name = name
        self.launches = 0
        self._module = tvm_ffi.load_module(str(compiler.kernel_library(source)))

    def __call__(self, *arguments, schedule=None, device_index=0):
        with _lock:
            if schedule is None:
                schedule = SCHEDULES[self.launches % len(SCHEDULES)]
            self.launches += 1
            runtime().emulator_set_schedule(schedule)
            try:
                labelled = [_declare(*pair, device_index) for pair in enumerate(arguments)]
                self._module[self.name](*labelled)
            except RuntimeError as error:
                if "CUDA launch: " not in str(error):
                    raise
                raise Fault(f"{self.name}, schedule {schedule}: {error}") from None
            finally:
                runtime().emulator_forget_tensors()


def _declare(position, argument, device_index):
    """Tell the emulator which memory a tensor holds, and label it as a GPU's for the launcher."""
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.numel():
        integers = ctypes.c_int64 * argument.dim()
        added = runtime().emulator_add_tensor(
            position,
            ctypes.c_void_p(argument.data_ptr()),
            ctypes.c_size_t(argument.element_size()),
            argument.dim(),
            integers(*argument.shape),
            integers(*argument.stride()),
            ctypes.c_bool(argument.is_contiguous()),
        )
        assert added, f"No address space for the emulator to track argument {position}."
    capsule = torch.utils.dlpack.to_dlpack(argument.detach())
    # A DLTensor starts with the data pointer, then the device's type and index.
    device = (ctypes.c_int * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = tvm_ffi.DLDeviceType.kDLCUDA, device_index
    return tvm_ffi.from_dlpack(capsule)

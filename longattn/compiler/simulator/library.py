"""A built CUDA library, whose own launchers launch into the simulator."""

import ctypes
import dataclasses
import tempfile
from collections.abc import Iterable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ffi

from longattn.compiler.build.cuda import audit, link, nvcc
from longattn.compiler.simulator import engine
from longattn.compiler.simulator.errors import Fault, Unsupported
from longattn.compiler.simulator.memory import View
from longattn.compiler.simulator.module import ASCENDING, Call, Launch, Module

_DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel gets more only after cudaFuncSetAttribute.
_MAX_DYNAMIC_SHARED_BYTES = 8  # That function's attribute.
_LAUNCH_FAILURE = 719
_MESSAGE = ctypes.create_string_buffer(b"the simulator stopped the kernel")
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Outcome(NamedTuple):
    result: Any  # What the launcher returned.
    launches: list[Launch]


class _Config(ctypes.Structure):
    """The start of a cudaLaunchConfig_t."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_size_t),
        ("stream", c_size_t),
    )


class _Runtime:
    """Stands in for the CUDA runtime of one library."""

    def __init__(self) -> None:
        self.device = 0
        self.call: Call
        self.launches: list[Launch] = []
        self.error: BaseException | None = None
        self._names: dict[int, str] = {}
        self._shared_limits: dict[tuple[int, int], int] = {}
        self._functions = (  # `Runtime` in build/cuda/redirect.c.
            CFUNCTYPE(None, c_void_p, c_char_p)(self._add_kernel),
            CFUNCTYPE(c_int, POINTER(c_int))(self._get_device),
            CFUNCTYPE(c_int, c_int)(self._set_device),
            CFUNCTYPE(c_int)(lambda: 0),
            CFUNCTYPE(c_void_p, c_int)(lambda error: ctypes.addressof(_MESSAGE)),
            CFUNCTYPE(c_int, c_void_p, c_int, c_int)(self._set_attribute),
            CFUNCTYPE(c_int, POINTER(_Config), c_void_p, POINTER(c_void_p))(self._launch),
        )
        pointers = [ctypes.cast(function, c_void_p) for function in self._functions]
        self.table = (c_void_p * len(pointers))(*pointers)

    def _add_kernel(self, kernel: int, name: bytes) -> None:
        self._names[kernel] = name.decode()

    def _get_device(self, device: Any) -> int:
        device[0] = self.device
        return 0

    def _set_device(self, device: int) -> int:
        self.device = device
        return 0

    def _set_attribute(self, kernel: int, attribute: int, value: int) -> int:
        if attribute == _MAX_DYNAMIC_SHARED_BYTES:
            self._shared_limits[kernel, self.device] = value
        return 0

    def _launch(self, config: Any, kernel: int, arguments: Any) -> int:
        try:  # No exception can pass through the launcher, so `Library.call` raises it.
            self.launches.append(self._run(config[0], kernel, arguments))
        except BaseException as error:
            self.error = error
            return _LAUNCH_FAILURE
        return 0

    def _run(self, config: _Config, kernel: int, arguments: Any) -> Launch:
        name = self._names[kernel]
        program = self.call.module.program(name)
        by_default = _DEFAULT_SHARED_BYTES - sum(program.shared_arrays[1::2])
        if config.shared_bytes > (
            limit := self._shared_limits.get((kernel, self.device), by_default)
        ):
            raise Fault(
                f"{name}: a GPU refuses this launch: the kernel is allowed {limit:,} bytes of "
                f"dynamic shared memory, got {config.shared_bytes:,}."
            )
        sizes = [parameter.size for parameter in program.function.parameters]
        values = [ctypes.string_at(arguments[index], size) for index, size in enumerate(sizes)]
        launch = self.call.launch(name, config.grid, config.block, values, config.shared_bytes)
        return dataclasses.replace(launch, device=self.device, stream=config.stream)


class Library:
    """The file is loaded as a private copy, so that the original can still drive a GPU."""

    def __init__(self, path: str | Path) -> None:
        code = Path(path).read_bytes()
        self._runtime = _Runtime()
        with tempfile.NamedTemporaryFile(prefix="longattn-", suffix=".so") as file:
            file.write(code)
            file.flush()
            self._launchers = tvm_ffi.load_module(file.name)
            redirect = getattr(ctypes.CDLL(file.name), link.REDIRECT, None)
        if redirect is None:
            raise Unsupported(f"{path} is no CUDA library of this version's build. Build it again.")
        redirect(self._runtime.table)
        self.module = Module(audit.dump("-ptx", code, nvcc.find_toolkit()))

    def call(
        self,
        name: str,
        *arguments: Any,
        outputs: Iterable[int] = (),
        schedule: int = ASCENDING,
        count: bool = False,
        device: int = 0,
    ) -> Outcome:
        """Call an exported function with tensors in host memory, as if they were on a GPU.

        Args:
            outputs: The positions of the arguments whose every element must be written.
            schedule: The order of blocks and warps.
            count: Whether to count bank conflicts.
            device: The index of the GPU that the tensors seem to be on.
        """
        tensors = {
            position: tvm_ffi.from_dlpack(argument)
            for position, argument in enumerate(arguments)
            if hasattr(argument, "__dlpack__")
        }
        views = {position: View.of(tensor) for position, tensor in tensors.items()}
        labelled = {position: _on_gpu(tensor, device) for position, tensor in tensors.items()}
        runtime = self._runtime
        with engine.lock:
            runtime.call = Call(self.module, views, schedule, count)
            runtime.launches, runtime.error = [], None
            try:
                launcher = self._launchers[name]
                result = launcher(*(labelled.get(*pair) for pair in enumerate(arguments)))
            except Exception as error:
                raise runtime.error or error from None
            runtime.call.check_written(name, outputs)
            return Outcome(result, runtime.launches)

    @property
    def current_device(self) -> int:
        return self._runtime.device


def _on_gpu(tensor: tvm_ffi.Tensor, index: int) -> tvm_ffi.Tensor:
    capsule = tensor.__dlpack__()
    # A DLTensor starts with the data pointer, then the device's type and index.
    device = (c_int * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = [tvm_ffi.DLDeviceType.kDLCUDA, index]
    return tvm_ffi.from_dlpack(capsule)

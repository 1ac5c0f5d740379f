"""Adds the device to torch, and sends the kernels that are launched on it to the simulator."""

import contextlib
import ctypes
import functools
import tempfile
import types
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from longattn import runtime
from longattn._spec.generations import HOPPER
from longattn._spec.targets import CUDA
from longattn.compiler import simulator
from longattn.compiler.build.cache import Cache, make_key
from longattn.compiler.build.errors import run_tool
from longattn.ops import _backends
from longattn.ops._backends import replay
from longattn.ops._backends.cuda import tiled
from longattn.runtime import _loader

NAME = "simulated"
#: If set, it is called with the `simulator.Launch` of each launch, bank conflicts included.
report = None
_turns = Counter()
_aten = torch.library.Library("aten", "IMPL")


@functools.cache
def install():
    """There is no way back: torch cannot forget a device."""
    torch.utils.rename_privateuse1_backend(NAME)
    forbidden = ctypes.c_bool.in_dll(_native_part(), "waiting_is_forbidden")
    torch._register_device_module(NAME, _device_module())
    _aten.impl("convolution_overrideable", _via_host(torch.convolution), "PrivateUse1")
    _aten.impl("convolution_backward_overrideable", _via_host(_convolution_backward), "PrivateUse1")
    _aten.impl("histc", _via_host(_histogram), "PrivateUse1")
    torch.Tensor.is_cuda = property(lambda x: x.device.type == NAME)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(forbidden, "value", mode == "error")

    find, choose = runtime.kernel, _backends.launcher

    @functools.cache
    def kernel(name, device=None):
        return (
            functools.partial(_call, name) if _is_ours(device) else find.__wrapped__(name, device)
        )

    stand_in = replay.stand_in
    replay.stand_in = lambda kept: kept if _is_ours(kept.device) else stand_in(kept)
    runtime.kernel, tiled.generation = kernel, lambda device: HOPPER
    _backends.launcher = lambda device, *rest: choose(_as_cuda(device), *rest)


@functools.cache
def library():
    folder = _loader.kernel_folder()
    built = _loader.find_library(_loader.read_manifest(folder), CUDA)
    assert built, f"{folder} has no CUDA kernels to simulate. Build with --cuda."
    return simulator.Library(folder / built.file)


def _is_ours(device):
    return device is not None and device.type == NAME


def _as_cuda(device):
    return torch.device("cuda", 0) if _is_ours(device) else device


def _call(name, *arguments):
    """A kernel's calls take turns among the schedules."""
    schedule = simulator.SCHEDULES[_turns[name] % len(simulator.SCHEDULES)]
    _turns[name] += 1
    outcome = library().call(name, *map(_on_host, arguments), schedule=schedule, count=bool(report))
    for launch in outcome.launches if report else ():
        report(launch)
    return outcome.result


def _on_host(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    assert _is_ours(argument.device), f"A function of the device got a tensor on {argument.device}."
    with torch._C._DisableTorchDispatch():
        return torch.ops.simulated.host_view(argument)


def _via_host(function):
    """For the operators that the fallback to the CPU's own does not serve."""

    def on_device(*arguments):
        results = function(*map(_on_host, arguments))
        return tree_map_only(torch.Tensor, lambda x: x.to(NAME), results)

    return on_device


def _convolution_backward(grad, x, weight, *options):
    return torch.ops.aten.convolution_backward(grad, x, weight, grad.shape[1:2], *options)


def _histogram(x, *options):
    """Of integers, too, as on CUDA."""
    return x.double().histc(*options).to(x.dtype)


def _device_module():
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device=lambda device: contextlib.nullcontext(),
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Its random numbers are the CPU's.
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=0: torch.get_rng_state(),
        set_rng_state=lambda state, device=0: torch.set_rng_state(state),
    )
    return module


def _native_part():
    """Compiled with g++, because torch's interface is that of GNU's C++ library."""
    source, root = Path(__file__).with_suffix(".cc"), Path(torch.__file__).parent
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", "-ltorch_cpu", "-lc10"]

    def make():
        with tempfile.TemporaryDirectory() as folder:
            paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}"]
            run_tool(["g++", source, *paths, *flags, "-o", "out"], folder)
            return Path(folder, "out").read_bytes()

    key = make_key(source=source.read_text(), flags=flags, torch=torch.__version__)
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(Cache.default().get_or_make(key, make))
        file.flush()
        return ctypes.CDLL(file.name)

"""Send kernel launches to a library that runs under qemu-user, on any CPU target."""

import contextlib
import importlib.util
import platform
import resource
import shutil
import struct
import subprocess
from pathlib import Path

import torch
from support.guard import intercepted
from support.spans import Copy

from longattn.compiler.build import zig
from longattn.compiler.build.cache import Cache

#: The least processor that each target claims to run on. qemu cannot emulate AVX-512.
PROCESSORS = {
    "neon": "cortex-a53",
    "avx2": "Haswell-noTSX,check=off",
    "sse2": "qemu64,-sse3,-cx16,-lahf-lm",
}
#: Bytes between a buffer and its guard page. Unlike a processor, qemu 7.2 faults on the lanes
#: that an AVX masked load leaves out.
_SLACK = {PROCESSORS["avx2"]: 32}
#: Debian's packages with the C library of a foreign machine.
_LIBC_PACKAGES = {"aarch64": "libc6-arm64-cross", "x86_64": "libc6-amd64-cross"}

_DRIVER = Path(__file__).parents[1] / "integration" / "qemu_driver.c"
# TVM-FFI's type indices, and DLPack's type codes.
_INT, _FLOAT, _TENSOR = 1, 3, 7
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class CrashError(RuntimeError):
    def __init__(self, name, returncode):
        super().__init__(f"{name} ended qemu with exit code {returncode}.")
        self.returncode = returncode


def build_driver(machine, folder):
    headers = Path(importlib.util.find_spec("tvm_ffi").origin).with_name("include")
    arguments = ["-O1", "-rdynamic", f"-I{headers}", str(_DRIVER), "-ldl", "-o", "driver"]
    zig.cc(arguments, machine, folder, Cache.default().folder)
    return folder / "driver"


@contextlib.contextmanager
def emulated(machine, processor, driver, library):
    """Within this context, kernels run in `library` under qemu. Yields the names launched."""
    command = [*_qemu(machine), "-cpu", processor, driver, library, str(_SLACK.get(processor, 0))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        with intercepted(lambda name, arguments: _launch(process, name, arguments)) as launched:
            yield launched


def _qemu(machine):
    program, root = f"qemu-{machine}", Path(f"/usr/{machine}-linux-gnu")
    assert shutil.which(program), f"{program} is missing. Install the qemu-user package."
    if machine == platform.machine():
        return [program]
    assert (root / "lib" / "libc.so.6").exists(), f"Install the {_LIBC_PACKAGES[machine]} package."
    return [program, "-L", root, "-E", f"LD_LIBRARY_PATH={root}/lib"]


def _launch(process, name, arguments):
    symbol = f"__tvm_ffi_{name}".encode()
    request, copies = [_integers(len(symbol)), symbol, _integers(len(arguments))], []
    for each in arguments:
        argument = each if isinstance(each, int | float | torch.Tensor) else torch.from_dlpack(each)
        if torch.is_tensor(argument):
            copies.append(Copy(argument))
            request += [_describe(argument, len(copies[-1].initial)), _to_bytes(copies[-1].initial)]
        elif isinstance(argument, float):
            request.append(struct.pack("<qd", _FLOAT, argument))
        else:
            request.append(_integers(_INT, argument))
    with contextlib.suppress(BrokenPipeError):  # Reading the answer reports it.
        process.stdin.write(b"".join(request))
        process.stdin.flush()
    for copy in copies:
        if size := len(copy.initial):
            answer = bytearray(process.stdout.read(size))
            if len(answer) < size:
                raise CrashError(name, process.wait())
            copy.write_back(torch.frombuffer(answer, dtype=torch.uint8))


def _describe(tensor, size):
    code = _CODES[str(tensor.dtype).removeprefix("torch.").rstrip("0123456789")]
    bits = 8 * tensor.element_size()
    return _integers(_TENSOR, code, bits, tensor.dim(), *tensor.shape, *tensor.stride(), size)


def _to_bytes(tensor):
    data = bytearray(len(tensor))
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return data


def _integers(*values):
    return struct.pack(f"<{len(values)}q", *values)

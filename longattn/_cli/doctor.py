"""`python -m longattn doctor`: what is installed, which kernels run here, and a self-test."""

import argparse
import platform
from importlib import metadata

import torch

import longattn
from longattn._spec.manifest import Manifest
from longattn.runtime import LoadError, _loader

_TOLERANCE = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-cuda", action="store_true", help="fail unless the CUDA kernels run too"
    )


def run(arguments: argparse.Namespace) -> int:
    _show_versions()
    folder = _loader.kernel_folder()
    _show("kernels", str(folder))
    try:
        manifest = _loader.read_manifest(folder)
    except LoadError as error:
        _show("manifest", f"FAILED: {error}")
        return 1
    _show_build(manifest)
    passed = _self_test(torch.device("cpu"), required=True)
    for index in range(max(1, torch.cuda.device_count())):
        passed &= _self_test(torch.device("cuda", index), required=arguments.require_cuda)
    return 0 if passed else 1


def _show(label: str, text: str) -> None:
    print(f"{label:15} {text}".replace("\n", "\n" + " " * 16), flush=True)


def _show_versions() -> None:
    _show("longattn", longattn.__version__)
    _show("python", platform.python_version())
    _show("torch", f"{torch.__version__}, {torch.get_num_threads()} threads")
    try:
        _show("apache-tvm-ffi", metadata.version("apache-tvm-ffi"))
    except metadata.PackageNotFoundError:
        _show("apache-tvm-ffi", "not installed")
    _show("system", " ".join([platform.system(), platform.machine(), *platform.libc_ver()]))


def _show_build(manifest: Manifest) -> None:
    _show("built with", ", ".join(f"{name} {pin}" for name, pin in manifest.toolchain.items()))
    if manifest.tuning:
        _show("tuning records", ", ".join(manifest.tuning))
    for library in manifest.libraries:
        contents = [f"{len(library.kernels)} kernels", *library.architectures]
        _show(f"{library.target} library", ", ".join(contents))
    choice = _loader.choose_cpu_target(manifest)
    _show("CPU target", choice.extension or choice.target or "none")
    for target, reason in choice.rejected.items():
        _show(f"  not {target}", reason)


def _self_test(device: torch.device, required: bool) -> bool:
    """Report on one device. One that has no kernels is a failure only if it is required."""
    try:
        _loader.load(_loader.kernel_folder(), device)
    except LoadError as error:
        _show(str(device), f"{'FAILED' if required else 'unavailable'}: {error}")
        return not required
    try:
        difference = _largest_difference(device)
    except RuntimeError as error:
        _show(str(device), f"self-test FAILED: {error}")
        return False
    passed = difference < _TOLERANCE
    verdict = "passed" if passed else "FAILED"
    _show(str(device), f"self-test {verdict}: {difference:.1e} from dense float64 attention")
    return passed


def _largest_difference(device: torch.device) -> float:
    """Compare a window's output and gradients with those of dense attention."""
    length, window = 150, longattn.Window(20, 9)
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = torch.randn(4, 1, 2, length, 40, generator=generator)

    ours = [tensor.to(device).requires_grad_() for tensor in inputs]
    output = longattn.attention(ours[0], ours[1], ours[2], window)
    actual = [output, *torch.autograd.grad(output, ours, upstream.to(device))]

    query, key, value = (tensor.detach().double().requires_grad_() for tensor in inputs)
    mask = window.to_dense(length, length)
    dense = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)
    expected = [dense, *torch.autograd.grad(dense, (query, key, value), upstream.double())]
    return (torch.stack(actual).cpu() - torch.stack(expected)).abs().max().item()

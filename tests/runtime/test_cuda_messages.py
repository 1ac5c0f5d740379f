"""Each reason why CUDA cannot run has its own message, from a call and from doctor."""

import ctypes
import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from longattn import __main__ as command_line
from longattn import runtime
from longattn.runtime import LoadError, _cuda, _loader
from longattn.runtime._cuda import Gpu

BUILT = ["sm_80", "sm_90", "compute_80"]
H100 = Gpu(driver=(13, 0), capability=(9, 0), name="H100")
CASES = {
    "no driver": (Gpu(), BUILT, "no NVIDIA driver here.*580"),
    "old driver": (H100._replace(driver=(12, 4)), BUILT, "too old: it runs CUDA 12.4.*580"),
    "stub": (Gpu(driver=(0, 0), error=34), BUILT, "is a stub.*LD_LIBRARY_PATH"),
    "old card": (
        H100._replace(capability=(7, 5), name="T4"),
        BUILT,
        r"\(T4\) is sm_75.*built for sm_80, sm_90, compute_80",
    ),
    "no device": (Gpu(driver=(13, 0), error=100), BUILT, "no device cuda:0"),
    "other error": (Gpu(driver=(13, 0), error=999), BUILT, "error 999"),
    "CPU-only wheel": (H100, None, "CPU kernels only"),
}


@pytest.fixture(params=CASES)
def message(request, tmp_path, monkeypatch):
    """Describe a machine and a wheel. The CUDA library is missing, so nothing can be launched."""
    gpu, architectures, expected = CASES[request.param]
    folder = tmp_path / "kernels"
    shutil.copytree(_loader.kernel_folder(), folder, ignore=shutil.ignore_patterns("*cuda*"))
    manifest = json.loads((folder / "manifest.json").read_text())
    libraries = [entry for entry in manifest["libraries"] if entry["target"] != "cuda"]
    if architectures:
        cuda = {"file": "absent.so", "target": "cuda", "architectures": architectures}
        libraries.append(libraries[0] | cuda)
    manifest |= {"libraries": libraries, "toolchain": {"cuda": "13.0.88"}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("LONGATTN_KERNELS", str(folder))
    monkeypatch.setattr(_cuda, "probe", lambda index: gpu)
    runtime.kernel.cache_clear()
    yield expected
    runtime.kernel.cache_clear()


def test_a_call_explains(message):
    with pytest.raises(LoadError, match=message):
        runtime.kernel("tiled_forward_float32_32", torch.device("cuda", 0))


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-cuda"], 1)])
def test_doctor_explains_and_the_cpu_works(message, flags, status, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["longattn", "doctor", *flags])
    with pytest.raises(SystemExit) as caught:
        command_line.main()
    report = capsys.readouterr().out
    assert caught.value.code == status
    assert re.search(message, report) and re.search("cpu +self-test passed", report)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 1)])
def test_ampere_and_newer_cards_are_accepted(capability):
    assert _cuda.obstacle(H100._replace(capability=capability), BUILT, "13.0.88") is None


def test_an_older_minor_driver_runs_machine_code_but_not_ptx():
    old = H100._replace(driver=(12, 2))
    assert _cuda.obstacle(old, BUILT, "12.8.93") is None
    blackwell = old._replace(capability=(10, 0))
    assert "--cuda-arch sm_100" in _cuda.obstacle(blackwell, BUILT, "12.8.93")
    assert _cuda.obstacle(blackwell, [*BUILT, "sm_100"], "12.8.93") is None


def test_the_probe_reads_a_driver(monkeypatch):
    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    def name(buffer, size, device):
        buffer.value = b"L40S"
        return 0

    driver = SimpleNamespace(
        cuDriverGetVersion=lambda out: answer(out, 12080),
        cuInit=lambda flags: 0,
        cuDeviceGet=lambda out, index: answer(out, index) if index < 2 else 101,
        cuDeviceGetAttribute=lambda out, which, device: answer(out, {75: 8, 76: 9}[which]),
        cuDeviceGetName=name,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda library: driver)
    assert _cuda.probe(1) == Gpu(1, (12, 8), 0, (8, 9), "L40S")
    assert _cuda.probe(2) == Gpu(2, (12, 8), 101)


def test_the_probe_survives_a_missing_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(_cuda, "DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    assert _cuda.probe(0) == Gpu()

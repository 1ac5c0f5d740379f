"""The CUDA build: each check of its audit can fail, and its bytes depend on its inputs alone."""

import ctypes
import dataclasses
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from longattn._spec.generations import HOPPER
from longattn._spec.kernel import Kernel
from longattn.compiler.build import sources
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.cuda import audit, link, nvcc, stub, target
from longattn.compiler.build.errors import BuildError
from longattn.compiler.kernels import cuda_catalogue as catalogue

SAMPLES = Path(__file__).parents[1] / "support" / "cuda_samples.py"


def source_of(kernel):
    return target.source(kernel, sources.load_generator(kernel.generator))


@pytest.fixture(scope="module")
def cuda():
    return target.Cuda.find().setup


@pytest.fixture(scope="module")
def source():
    return source_of(Kernel("sums", f"{SAMPLES}:row_sums", {"dtype": "bfloat16"}))


@pytest.fixture(scope="module")
def code(source, cuda):
    return nvcc.compile_object(source, cuda)


def link_and_audit(code, cuda):
    library = link.link({"sums": code}, cuda, Cache.default().folder)
    link.check_library(library, ["sums"], cuda, Cache.default().folder)
    return library


def test_a_sound_library_passes_and_rebuilds_to_the_same_bytes(
    source, code, cuda, tmp_path, monkeypatch
):
    audit.check_kernel("sums", code, cuda.toolkit)
    library = link_and_audit(code, cuda)
    elsewhere = tmp_path / "a folder with spaces"
    elsewhere.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(elsewhere))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    again = nvcc.compile_object(source, cuda)
    assert link.link({"sums": again}, cuda, Cache.default().folder) == library
    assert b"site-packages" not in library and b"tmpxft" not in library


def test_a_process_that_unloads_the_library_ends_cleanly(code, cuda, tmp_path):
    path = tmp_path / "kernels.so"
    path.write_bytes(link.link({"sums": code}, cuda, Cache.default().folder))
    unload = (
        "import sys; sys.modules['torch'] = None; import ctypes, _ctypes, tvm_ffi; "
        "_ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)"
    )
    assert subprocess.run([sys.executable, "-c", unload, path]).returncode == 0


def test_an_extra_architecture_is_built_and_required(source, code, cuda):
    wider = dataclasses.replace(cuda, targets=nvcc.architectures(["12.0"]))
    link_and_audit(nvcc.compile_object(source, wider), wider)
    with pytest.raises(BuildError, match="sums has no device code for sm_120"):
        link_and_audit(code, wider)


def test_a_launcher_with_no_device_code_fails(source, cuda):
    """TVM's stock export does the like: it embeds source, to be compiled at run time."""
    hollow = nvcc.compile_object('extern "C" int __tvm_ffi_sums() { return 0; }', cuda)
    with pytest.raises(BuildError, match="no device code for sm_80, sm_90, compute_80"):
        link_and_audit(hollow, cuda)


def test_half_precision_attention_without_tensor_cores_fails(code, cuda):
    with pytest.raises(BuildError, match=r"no HMMA instruction for sm_80(.|\n)*for sm_90"):
        audit.check_kernel("tiled_forward_bfloat16_64", code, cuda.toolkit)


def test_a_kernel_for_hopper_has_its_code_alone_and_must_use_its_products(cuda):
    name = f"tiled_forward_bfloat16_64_{HOPPER.architecture}"
    source = source_of(Kernel(name, f"{SAMPLES}:row_sums", {"dtype": "bfloat16"}))
    code = nvcc.compile_object(source, cuda, HOPPER.architecture)
    listing = audit.dump("-res-usage", code, cuda.toolkit)
    assert [target for target, _ in audit.sections(listing, "elf")] == ["sm_90a"]
    with pytest.raises(BuildError, match="no HGMMA instruction for sm_90a"):
        audit.check_kernel(name, code, cuda.toolkit)


def test_the_tensor_core_rule_covers_the_catalogue():
    attention = [k for k in catalogue.kernels() if k.name.startswith("tiled") and k.tile]
    halves = [k.name for k in attention if k.options["dtype"] != "float32"]
    assert halves and all(fnmatchcase(name, audit.TENSOR_CORE_KERNELS) for name in halves)


def test_a_spill_fails_and_so_do_tensor_cores_in_float32(cuda, capsys):
    kernel = next(k for k in catalogue.kernels() if k.name == "tiled_forward_float16_32")
    cramped = dataclasses.replace(kernel, tile={**kernel.tile, "columns": 16, "resident": 12})
    code = nvcc.compile_object(source_of(cramped), dataclasses.replace(cuda, targets=(80,)))
    with pytest.raises(BuildError, match=r"spills \d+ bytes(.|\n)*which round float32"):
        audit.check_kernel("tiled_forward_float32_32", code, cuda.toolkit)
    audit.check_kernel(kernel.name, code, dataclasses.replace(cuda.toolkit, version="12.8.93"))
    assert "warning: tiled_forward_float16_32_kernel spills" in capsys.readouterr().err


@pytest.mark.parametrize("symbol", ["cuInit", "TVMBackendAllocWorkspace", "aoti_torch_get_dim"])
def test_a_need_for_another_library_fails(symbol, source, cuda):
    needy = source.replace("DeviceGuard guard;", f"DeviceGuard guard; {symbol}();")
    code = nvcc.compile_object(f'extern "C" void {symbol}();\n{needy}', cuda)
    with pytest.raises(BuildError, match=f"needs the symbol {symbol}"):
        link_and_audit(code, cuda)


@pytest.mark.parametrize(
    ("statement", "report"),
    [("return 0;", "did not reach the driver"), ("TVMFFIAbsent();", "does not load")],
)
def test_a_library_that_does_not_reach_the_stub_fails(statement, report, source, cuda):
    broken = source.replace("DeviceGuard guard;", f"DeviceGuard guard; {statement}")
    code = nvcc.compile_object(f'extern "C" void TVMFFIAbsent();\n{broken}', cuda)
    with pytest.raises(BuildError, match=report):
        link_and_audit(code, cuda)


def test_the_stub_has_all_that_the_runtime_asks_a_driver(cuda, tmp_path):
    driver = ctypes.CDLL(str(stub.write(tmp_path, cuda.toolkit, Cache.default().folder)))
    for name in ("DriverGetVersion", "Init", "DeviceGet", "DeviceGetAttribute", "DeviceGetName"):
        assert getattr(driver, f"cu{name}")() == stub.STUB_ERROR


@pytest.mark.parametrize("name", ["sm_75", "90a", "sm_90; true", "", "hopper"])
def test_a_bad_architecture_is_refused(name):
    with pytest.raises(BuildError, match="sm_80 or later"):
        nvcc.architectures([name])


def test_a_folder_that_is_no_recent_toolkit_is_refused(tmp_path):
    with pytest.raises(BuildError, match="holds bin/nvcc"):
        nvcc.find_toolkit(tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text("#!/bin/sh\necho 'release 11.8, V11.8.89'\n")
    (tmp_path / "bin" / "nvcc").chmod(0o700)
    with pytest.raises(BuildError, match=r"CUDA 12 or later, got 11\.8\.89"):
        nvcc.find_toolkit(tmp_path)

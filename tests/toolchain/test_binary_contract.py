"""The ELF audit refuses each kind of library that would fail on some user's machine."""

import platform

import pytest

from longattn.compiler.build import audit, zig
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.errors import BuildError

MACHINE = platform.machine()
PLAIN = "int entry(void) { return 0; }"


def library(folder, source, *flags):
    (folder / "source.c").write_text(source)
    arguments = ["-O2", "-s", "-shared", "-fPIC", "source.c", *flags, "-o", "library.so"]
    zig.cc(arguments, MACHINE, folder, Cache.default().folder)
    return (folder / "library.so").read_bytes()


def calling(symbol, attribute=""):
    return f"{attribute} int {symbol}(void); int entry(void) {{ return {symbol}(); }}"


def test_glibc_and_the_ffi_are_allowed(tmp_path):
    for symbol in ("getpid", "TVMFFIErrorSetRaised"):
        audit.check_library("test", library(tmp_path, calling(symbol)), MACHINE, ["entry"])


@pytest.mark.parametrize(
    ("source", "flags", "problem"),
    [
        (calling("_ZN3c105Error4whatEv"), [], "needs the symbol _ZN3c10"),
        (calling("cuInit"), [], "needs the symbol cuInit"),
        (calling("TVMBackendParallelLaunch", "__attribute__((weak))"), [], "TVMBackendParallel"),
        (PLAIN + "void *__TVMBackendAllocWorkspace;", [], "exports __TVMBackendAllocWorkspace"),
        ("int other(void) { return 0; }", [], "lacks entry"),
        (PLAIN, ["-Wl,-rpath,/somewhere"], "search path"),
    ],
    ids=["torch", "driver", "weak slot", "open slot", "missing kernel", "search path"],
)
def test_a_breach_is_named(tmp_path, source, flags, problem):
    with pytest.raises(BuildError, match=problem):
        audit.check_library("test", library(tmp_path, source, *flags), MACHINE, ["entry"])


def test_a_dependency_on_the_cuda_runtime_is_refused(tmp_path):
    runtime = library(tmp_path, "int cudaFree(void) { return 0; }", "-Wl,-soname,libcudart.so.13")
    (tmp_path / "runtime.so").write_bytes(runtime)
    data = library(tmp_path, calling("cudaFree"), "runtime.so")
    with pytest.raises(BuildError, match=r"needs libcudart\.so\.13"):
        audit.check_library("test", data, MACHINE, ["entry"])


def test_a_newer_glibc_is_refused(tmp_path, monkeypatch):
    data = library(tmp_path, calling("getrandom"))  # New in glibc 2.25.
    monkeypatch.setattr(audit, "GLIBC", (2, 24))
    with pytest.raises(BuildError, match=r"getrandom from GLIBC_2\.25"):
        audit.check_library("test", data, MACHINE, ["entry"])


def test_another_processor_is_refused(tmp_path):
    other = "aarch64" if MACHINE == "x86_64" else "x86_64"
    with pytest.raises(BuildError, match=f"not {other}"):
        audit.check_library("test", library(tmp_path, PLAIN), other, ["entry"])

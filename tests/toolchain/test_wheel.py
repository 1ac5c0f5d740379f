"""The wheel that the build stage made, which `scripts/dev test` names in LONGATTN_WHEEL."""

import base64
import getpass
import io
import os
import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from packaging.metadata import Metadata
from support.project import CHECKOUT

from longattn._spec.manifest import Manifest
from longattn._spec.targets import CPU_TARGETS, CUDA
from longattn.compiler import pins
from longattn.compiler.build import backend, metadata
from longattn.compiler.build.cache import sha256
from longattn.compiler.build.targets import Cpu
from longattn.compiler.build.wheel import DIST_INFO, KERNELS
from longattn.compiler.kernels import cuda_catalogue


@pytest.fixture(scope="module")
def path():
    assert "LONGATTN_WHEEL" in os.environ, "Run `scripts/dev test`, or name a wheel there."
    return Path(os.environ["LONGATTN_WHEEL"])


@pytest.fixture(scope="module")
def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def manifest(members):
    return Manifest.from_json(members[f"{KERNELS}/manifest.json"].decode())


def test_auditwheel_confirms_the_platform_tag(path):
    assert path.name.endswith(f"-py3-none-manylinux_2_28_{platform.machine()}.whl")
    report = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", path], text=True)
    verdict = re.search(
        r'consistent with the following platform tag: "(\w+)"', " ".join(report.split())
    )
    minor = re.fullmatch(rf"manylinux_2_(\d+)_{platform.machine()}", verdict[1])
    assert minor and int(minor[1]) <= 28, report


def test_the_record_has_the_hash_of_every_member(members):
    record = dict(line.split(",")[:2] for line in members[f"{DIST_INFO}/RECORD"].decode().split())
    assert list(record) == list(members)
    del record[f"{DIST_INFO}/RECORD"]
    for name, digest in record.items():
        decoded = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
        assert decoded.hex() == sha256(members[name])


def test_it_holds_one_package_and_depends_on_two(path, members):
    assert {name.split("/")[0] for name in members} == {"longattn", DIST_INFO}
    required = Metadata.from_email(members[f"{DIST_INFO}/METADATA"]).requires_dist
    assert [each.name for each in required if not each.marker] == ["torch", "apache-tvm-ffi"]
    assert path.stat().st_size < 40e6


def test_it_declares_and_holds_the_licence_of_the_cuda_runtime(members):
    declared = Metadata.from_email(members[f"{DIST_INFO}/METADATA"])
    assert declared.license_expression == "Apache-2.0 AND LicenseRef-NVIDIA-Proprietary"
    ours, nvidias = (members[f"{DIST_INFO}/licenses/{name}"] for name in declared.license_files)
    assert b"Apache License" in ours and b"libcudart_static.a" in nvidias


@pytest.mark.parametrize("cuda", ["true", "false"])
def test_pip_is_told_of_that_licence_only_where_cuda_is_built(tmp_path, cuda):
    folder = backend.prepare_metadata_for_build_wheel(str(tmp_path), {"cuda": cuda})
    text = (tmp_path / folder / "METADATA").read_bytes()
    assert (b"NVIDIA" in text.partition(b"\n\n")[0]) == (cuda == "true")


def test_every_field_of_the_project_reaches_the_metadata(monkeypatch):
    files = metadata.project_files()
    files["pyproject.toml"] += b'[project.urls]\nSource = "https://example.invalid/source"\n'
    monkeypatch.setattr(metadata, "project_files", lambda: files)
    for text in (metadata.for_wheel(cuda=False)["METADATA"], metadata.for_sdist()["PKG-INFO"]):
        declared = Metadata.from_email(text)
        assert declared.project_urls == {"Source": "https://example.invalid/source"}
        assert "Operating System :: POSIX :: Linux" in declared.classifiers


def test_it_has_every_kernel_of_every_target_and_no_other_library(members, manifest):
    cpus = [Cpu(target) for target in CPU_TARGETS if target.machine == platform.machine()]
    expected = {cpu.name: cpu.catalogue() for cpu in cpus} | {CUDA: cuda_catalogue.kernels()}
    assert {library.target for library in manifest.libraries} == set(expected)
    for library in manifest.libraries:
        assert set(library.kernels) >= {kernel.name for kernel in expected[library.target]}
        assert sha256(members[f"{KERNELS}/{library.file}"]) == library.sha256
    binaries = {name for name, data in members.items() if data.startswith(b"\x7fELF")}
    assert binaries == {f"{KERNELS}/{library.file}" for library in manifest.libraries}


def test_no_library_is_tied_to_torch_cuda_or_tvm(members, manifest):
    for library in manifest.libraries:
        elf = ELFFile(io.BytesIO(members[f"{KERNELS}/{library.file}"]))
        needed = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        symbols = [symbol.name for symbol in elf.get_section_by_name(".dynsym").iter_symbols()]
        assert "libc.so.6" in needed
        assert not [name for name in needed if re.search("cuda|torch|c10|tvm", name)]
        assert not [name for name in symbols if re.match("_Z|cu[A-Z]|cuda|_*TVMBackend", name)]


def test_the_manifest_records_every_pin(manifest):
    assert (pins.TVM | pins.HOST | pins.NVCC).items() <= manifest.toolchain.items()


def test_nothing_built_names_the_machine_that_built_it(members):
    traces = [sys.prefix, "site-packages", "/tmp/longattn", f"/home/{getpass.getuser()}"]
    for name, data in members.items():
        if name.startswith(KERNELS):
            assert not [trace for trace in traces if trace.encode() in data], name


def test_the_lock_agrees_with_the_pins_and_names_no_index():
    lock = (CHECKOUT / "docker" / "toolchain.lock").read_text()
    for requirement in pins.requirements(pins.EVERYTHING):
        assert re.search(rf"(?m)^{re.escape(requirement)} \\\n +--hash=sha256:", lock), requirement
    for path in (CHECKOUT / "docker").glob("*.lock"):
        assert "://" not in path.read_text()

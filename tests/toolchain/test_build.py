"""Builds of a small project: what the cache rebuilds, and what a failure leaves behind."""

import resource
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest
from support.project import BASELINE, Project, Work

from longattn._spec.manifest import Manifest
from longattn._spec.records import TuningRecord
from longattn.compiler import pins
from longattn.compiler.build import wheel

FIRST = "compiler/kernels/first.py"
HOOK = "pass  # hook"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    assert project.build() == Work("abc", linked=True)
    return project


@pytest.fixture
def project(built, tmp_path):
    return built.copy(tmp_path / "a copy")


def test_a_moved_project_rebuilds_nothing(built, project):
    assert project.build() == Work()
    assert project.wheel.read_bytes() == built.wheel.read_bytes()


@pytest.mark.parametrize(
    ("file", "old", "new", "work"),
    [
        (FIRST, "100", "101", Work("a", linked=True)),
        ("compiler/kernels/shared.py", "200", "201", Work("bc", linked=True)),
        ("compiler/kernels/cpu_catalogue.py", '"step": 3', '"step": 4', Work("c", linked=True)),
        ("compiler/build/cpu/lower.py", "import tvm\n", "import tvm  # edited\n", Work("abc")),
        ("runtime/shim.c", "ALIGNMENT = 64", "ALIGNMENT = 128", Work(linked=True)),
        ("compiler/build/cpu/link.py", '"-O2"', '"-O1"', Work(linked=True)),
        ("runtime/_loader.py", "import os\n", "import os  # edited\n", Work()),
    ],
    ids=["generator", "import", "tile", "lowering", "shim", "flag", "unrelated"],
)
def test_an_edit_rebuilds_what_it_affects_and_nothing_else(project, file, old, new, work):
    project.edit(file, old, new)
    assert project.build() == work


@pytest.mark.parametrize(
    ("package", "work"), [("apache-tvm", Work("abc")), ("ziglang", Work(linked=True))]
)
def test_a_new_pin_is_enforced_then_rebuilds_what_it_affects(project, package, work):
    version = (pins.TVM | pins.HOST)[package]
    project.edit("compiler/pins.py", f'"{package}": "{version}"', f'"{package}": "99.0"')
    message = project.failure()
    assert f"{package} 99.0 (found: {version})" in message
    assert f"pip install {package}==99.0" in message

    installed = project.root / f"{package.replace('-', '_')}-99.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: {package}\nVersion: 99.0\n")
    assert project.build() == work
    with zipfile.ZipFile(project.wheel) as archive:
        manifest = Manifest.from_json(archive.read("longattn/_kernels/manifest.json").decode())
    assert manifest.toolchain[package] == "99.0"


def test_a_tuning_record_rebuilds_only_the_kernel_that_it_changes(project):
    project.edit(
        "compiler/kernels/cpu_catalogue.py", '{"step": 3}', '{"step": 3}, space={"step": (3, 5)}'
    )
    record = project.root / "record.json"
    for step, work in ((3, Work()), (5, Work("c", linked=True))):
        record.write_text(TuningRecord(BASELINE, {"c": {"step": step}}).to_json())
        assert project.build(f"--tuning={record}") == work


def test_a_cuda_flag_or_architecture_invalidates_all_of_cuda_and_nothing_else(project):
    before = project.keys("--cuda")
    more_code = project.keys("--cuda-arch=sm_89")
    project.edit("compiler/build/cuda/nvcc.py", '"-O3"', '"-O2"')
    for after in (more_code, project.keys("--cuda")):
        assert after[BASELINE] == before[BASELINE]
        assert before["cuda"] and not after["cuda"] & before["cuda"]


def test_a_damaged_cache_entry_is_made_again(built, project):
    for entry in (project.cache / "entries").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert project.build("--shuffle=1") == Work("abc", linked=True)
    assert project.wheel.read_bytes() == built.wheel.read_bytes()


def test_a_source_archive_builds_the_same_wheel(built, project, tmp_path):
    def call_backend(hook, folder):
        settings = {"target": BASELINE}
        code = f"from longattn.compiler.build import backend; backend.{hook}('dist', {settings})"
        environment = project.environment() | {"PYTHONPATH": str(folder)}
        subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)

    call_backend("build_sdist", project.root)
    with tarfile.open(project.root / "dist" / f"{wheel.STEM}.tar.gz") as archive:
        for member in archive:
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    call_backend("build_wheel", tmp_path / wheel.STEM)
    rebuilt = tmp_path / wheel.STEM / "dist" / built.wheel.name
    assert rebuilt.read_bytes() == built.wheel.read_bytes()


def test_wheels_that_differ_are_told_apart_by_member(built, project):
    project.edit("runtime/_loader.py", "import os\n", "import os  # edited\n")
    project.build()
    assert wheel.differing_members(built.wheel, project.wheel) == ["longattn/runtime/_loader.py"]


def test_builds_side_by_side_share_the_work(built, project):
    shutil.rmtree(project.cache / "entries")
    log = project.root / "log"
    project.edit(FIRST, HOOK, f"open({str(log)!r}, 'a').write('generated')")
    builds = [project.start(), project.start()]
    assert [(build.communicate(), build.returncode)[1] for build in builds] == [0, 0]
    assert log.read_text() == "generated"
    assert wheel.differing_members(built.wheel, project.wheel) == [f"longattn/{FIRST}"]


def test_a_killed_build_leaves_the_old_wheel_and_no_worker(built, project):
    flag = project.root / "worker"
    wait = f"import os, time; os.symlink(str(os.getpid()), {str(flag)!r}); time.sleep(600)"
    project.edit(FIRST, HOOK, wait)
    with project.start() as build:
        while not flag.is_symlink():
            assert build.poll() is None
            time.sleep(0.05)
        build.kill()
        build.communicate(timeout=60)  # The worker shares this pipe, so it has ended too.
    assert project.wheel.read_bytes() == built.wheel.read_bytes()
    project.edit(FIRST, wait, "pass")
    assert project.build() == Work("a")


def test_a_full_disk_leaves_the_old_wheel(built, project):
    project.edit("runtime/_loader.py", "import os\n", "import os  # edited\n")
    half = built.wheel.stat().st_size // 2
    message = project.failure(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (half, half))
    )
    assert "free space" in message
    assert project.wheel.read_bytes() == built.wheel.read_bytes()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raise ValueError('no such tile')", ["ValueError: no such tile", "first.py", "--only a"]),
        ("import os; os.kill(os.getpid(), 9)", ["crashed", f"{BASELINE} a"]),
        ("def (", ["first.py, line"]),
    ],
    ids=["exception", "crash", "syntax"],
)
def test_a_failed_compile_names_its_kernel_and_keeps_the_old_wheel(built, project, fault, expected):
    project.edit(FIRST, HOOK, fault)
    message = project.failure()
    assert all(text in message for text in expected), message
    assert project.wheel.read_bytes() == built.wheel.read_bytes()


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--only=d*", "No kernel matches 'd*'. The kernels are: a, b, c."),
        ("--target=avx3", "invalid choice"),
        ("--jobs=0", "from 1 up"),
        ("--cuda-home=/nowhere", "/nowhere"),
        ("--cuda-arch=sm_70", "sm_70"),
    ],
)
def test_a_bad_flag_is_refused_by_name(project, flag, expected):
    assert expected in project.failure(flag)


def test_a_folder_of_kernels_keeps_nothing_from_an_earlier_build(project):
    folder = project.root / "out"
    project.build(f"--output={folder}", command="kernels")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(f"longattn_{BASELINE}.so", "old.so"))
    (folder / "old.so").touch()
    (folder / "notes.txt").touch()
    project.build(f"--output={folder}", command="kernels")
    names = {path.name for path in folder.iterdir()}
    assert names == {f"longattn_{BASELINE}.so", "manifest.json", "notes.txt"}

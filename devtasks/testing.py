"""The test stage: groups of tests, each in the least environment that it needs."""

import contextlib
import os
import platform
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from devtasks import building, gpu_pack, host, venvs
from devtasks.engines import Engine, Environment, Runtime
from longattn.compiler.build.cache import FOLDER_VARIABLE
from longattn.compiler.build.wheel import KERNELS

_NOT_COPIED = ("build", "dist")
_COPIED = (".gitignore", ".dockerignore")  # Of the hidden files.
_NO_TESTS = 5  # pytest's exit status.
_MOST_WORKERS = 8
#: For each kind of host: the other kind, and Debian's package of its C library.
_FOREIGN = {"x86_64": ("aarch64", "libc6-arm64-cross"), "aarch64": ("x86_64", "libc6-amd64-cross")}
_OTHER_GROUPS = ("--ignore=tests/toolchain", "--ignore=tests/integration")


@dataclass(frozen=True)
class Stage:
    engine: Engine
    wheel: Path
    runtime: Runtime
    arguments: Sequence[str]  # The user's own, for pytest.
    not_run: list[str] = field(default_factory=list)  # What this machine lacks the means to test.

    def pytest(self, environment: Environment, tree: Path, *selection: str, **env: str) -> int:
        workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        command = ["pytest", "-q", f"--numprocesses={workers}", "--dist=loadfile", "--durations=5"]
        # Workers share the cores, so OpenMP's idle threads must sleep and not spin.
        env |= {"OMP_WAIT_POLICY": "passive", "LONGATTN_WHEEL": str(self.wheel)}
        return environment.run([*command, *selection, *self.arguments], tree, env)


def _toolchain(stage: Stage) -> int:
    cache = building.cache_folder()
    with (
        _copy_of_checkout() as tree,
        stage.engine.toolchain([tree, cache, stage.wheel.parent]) as environment,
    ):
        # tests/conftest.py imports torch, which the toolchain does not have.
        selection = "tests/toolchain", "--confcutdir=tests/toolchain"
        variables = {"PYTHONPATH": str(tree), FOLDER_VARIABLE: str(cache)}
        return stage.pytest(environment, tree, *selection, **variables)


def _wheel(stage: Stage) -> int:
    with _installed(stage) as (environment, tree):
        return stage.pytest(environment, tree, *_OTHER_GROUPS, "-m", "not weights")


def _weights(stage: Stage) -> int:
    environment = venvs.develop()
    building.install(environment, stage.wheel)
    with _copy_of_checkout(without="longattn") as tree:
        return stage.pytest(environment, tree, *_OTHER_GROUPS, "-m", "weights")


def _integration(stage: Stage) -> int:
    selection = ["tests/integration"]
    if stage.engine.name != "docker":
        stage.not_run.append("the tests of containers, which need a Docker engine")
        selection += ["-m", "not docker"]
    foreign, libc = _FOREIGN[platform.machine()]
    if not (shutil.which(f"qemu-{foreign}") and Path(f"/usr/{foreign}-linux-gnu/lib").is_dir()):
        stage.not_run.append(f"other processors' kernels, which need qemu-user and {libc}")
        selection += ["--ignore-glob=*/test_qemu*.py"]
    return _with_toolchain_and_torch(stage, *selection)


def _emulated(stage: Stage) -> int:
    """The GPU stage as a GPU's machine gets it, on the simulated device."""
    if stage.arguments:
        return _with_toolchain_and_torch(stage, "--device=emulated")
    with tempfile.TemporaryDirectory(prefix="longattn-") as name:
        archive = gpu_pack.write(stage.wheel, "{}.{}".format(*sys.version_info), Path(name))
        host.check(["tar", "xf", archive], "Check the free space in TMPDIR.", Path(name))
        variables = {FOLDER_VARIABLE: str(building.cache_folder())}
        return venvs.develop().run(
            ["python", gpu_pack.COMMAND, "--simulate"], Path(name), variables
        )


def _with_toolchain_and_torch(stage: Stage, *selection: str) -> int:
    """These tests compile kernels too, so they get the sources beside the wheel's libraries."""
    with _copy_of_checkout() as tree, zipfile.ZipFile(stage.wheel) as archive:
        archive.extractall(tree, [name for name in archive.namelist() if name.startswith(KERNELS)])
        variables = {"PYTHONPATH": str(tree), FOLDER_VARIABLE: str(building.cache_folder())}
        return stage.pytest(venvs.develop(), tree, *selection, **variables)


GROUPS = {
    "toolchain": _toolchain,
    "wheel": _wheel,
    "integration": _integration,
    "emulated": _emulated,
    "weights": _weights,
}


def check_request(names: Sequence[str], gpu: bool) -> None:
    """Refuse at once, not after a build."""
    if gpu and not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        raise host.TaskError("GPU stage not run: this machine has no NVIDIA GPU with a driver.")
    if unknown := [name for name in names if name not in GROUPS]:
        raise host.TaskError(f"The test groups are {', '.join(GROUPS)}, got {unknown[0]!r}.")


def run_groups(stage: Stage, names: Sequence[str]) -> None:
    """Run every group, then sum up. Only the user's own selection may leave a group empty."""
    results = {}
    for name in names:
        host.say(f"test group: {name}")
        start = time.monotonic()
        results[name] = GROUPS[name](stage), time.monotonic() - start
    for name, (status, seconds) in results.items():
        outcome = {0: "passed", _NO_TESTS: "no tests"}.get(status, "FAILED")
        host.say(f"{name:12} {outcome:8} {seconds:4.0f} s")
    for tests in stage.not_run:
        host.say(f"NOT RUN: {tests}")
    statuses = {status for status, _ in results.values()}
    if 0 not in statuses or statuses - ({0, _NO_TESTS} if stage.arguments else {0}):
        raise host.TaskError(
            "Tests failed. To repeat some: scripts/dev test --group NAME -- -k EXPRESSION"
        )


def run_on_gpu(stage: Stage) -> None:
    """Test in the test environment. Benchmark on the host, as FlexAttention needs a compiler."""
    command: host.Command = ["python", "scripts/gpu-stage", stage.wheel]
    checks = ["--step=doctor", "--step=tests", "--step=sanitizer"]
    # compute-sanitizer has to match the driver, so it comes from the host's toolkit.
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")).resolve()
    with _installed(stage, [toolkit] if toolkit.is_dir() else []) as (environment, tree):
        variables = {"CUDA_HOME": str(toolkit)}
        status = environment.run([*command, *checks, *stage.arguments], tree, variables)
    if status or venvs.develop().run([*command, "--step=benchmark"]):
        raise host.TaskError("The GPU stage failed or was not run. The reason is above.")


@contextlib.contextmanager
def _installed(stage: Stage, folders: Sequence[Path] = ()) -> Iterator[tuple[Environment, Path]]:
    """Yield a user's environment with the wheel in it, and a tree with no source package."""
    with (
        _copy_of_checkout(without="longattn") as tree,
        stage.engine.test([tree, stage.wheel.parent, *folders], stage.runtime) as environment,
    ):
        building.install(environment, stage.wheel)
        yield environment, tree


@contextlib.contextmanager
def _copy_of_checkout(without: str = "") -> Iterator[Path]:
    """Tests run in a copy, so they see nothing left by an earlier run, and leave nothing."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        if Path(folder) != host.ROOT:
            return ["__pycache__", Path(KERNELS).name]
        hidden = [name for name in names if name.startswith(".") and name not in _COPIED]
        return [*hidden, *_NOT_COPIED, without]

    host.BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tests-", dir=host.BUILD) as folder:
        shutil.copytree(host.ROOT, folder, ignore=ignored, dirs_exist_ok=True)
        yield Path(folder)

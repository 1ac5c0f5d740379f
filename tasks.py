"""The project's tasks. `scripts/dev --list` names them, and docs/building.md explains them."""

import shutil
from pathlib import Path

from invoke.context import Context
from invoke.tasks import task

from devtasks import building, engines, gpu_pack, host, paths, requirements, testing, venvs
from devtasks import repro as reproducibility

#: With any default but None, invoke would not collect a repeated flag in a list.
Repeated = list[str] | None

_ENGINE = {"engine": "docker or local. Default: Docker where an engine answers."}
_WHEEL = {"wheel": "Use this wheel, and build none."}
_EMITTED = ("tir", "llvm", "asm", "cuda", "ptx")
_SELECTION = {
    "target": "Build only this target: avx512, avx2, sse2, neon or cuda. Repeatable.",
    "only": "Build only the kernels that match this glob. Repeatable.",
}


@task(help=_ENGINE | {"test": "Also build the test image, which has torch (the default)."})
def image(c: Context, engine: str | None = None, test: bool = True) -> None:
    """Build the toolchain and test images (or venvs), unless they are up to date."""
    chosen = engines.choose(engine)
    with chosen.toolchain([]):
        engines.tag_toolchain(chosen)
        host.say("the toolchain is up to date")
    if test:
        with chosen.test([], engines.Runtime()):
            host.say("the test environment is up to date")


@task(help={"upgrade": "Also move the packages that are not pinned to their newest versions."})
def lock(c: Context, upgrade: bool = False) -> None:
    """Regenerate the hash locks in docker/."""
    requirements.write_locks(upgrade)


@task(
    iterable=["target", "only", "cuda_arch", "kernel", "tuning"],
    auto_shortflags=False,
    help=_ENGINE
    | _SELECTION
    | {
        "cuda": "Include the CUDA kernels (the default, unless --target is given).",
        "cuda_arch": "Add machine code for a GPU architecture, such as sm_120. Repeatable.",
        "cuda_home": "Use the CUDA toolkit in this folder, not the pinned one.",
        "kernel": "Add the kernels of your own that are in this file. Repeatable.",
        "package": "Write an importable package of the --kernel files here, and no wheel.",
        "emit": f"Write the generated code, and no wheel: {', '.join(_EMITTED)}.",
        "output": "The folder for the wheel (default: dist), or for --emit (default: build/emit).",
        "tuning": "Apply this tuning record after the committed ones. Repeatable.",
        "jobs": "How many kernels to compile at once. Default: one for each core.",
    },
)
def build(
    c: Context,
    engine: str | None = None,
    target: Repeated = None,
    only: Repeated = None,
    cuda: bool = True,
    cuda_arch: Repeated = None,
    cuda_home: str | None = None,
    kernel: Repeated = None,
    tuning: Repeated = None,
    jobs: str | None = None,
    package: str | None = None,
    emit: str | None = None,
    output: str | None = None,
) -> None:
    """Compile the kernels that changed, and write the wheel to dist/, or a package of your own."""
    _check_outputs(kernel, package, emit, output)
    own = bool(package or emit or output)
    toolkit = [paths.existing_folder(cuda_home, own)] if cuda_home else []
    kernels = [paths.existing_file(name, own) for name in kernel or ()]
    records = [paths.existing_file(name, own) for name in tuning or ()]
    flags = building.flags(target=target, only=only, cuda_arch=cuda_arch, jobs=jobs)
    flags += building.flags(cuda_home=toolkit, kernel=kernels, tuning=records)
    flags += ["--cuda"] * (cuda and not target)
    inputs = toolkit + [file.parent for file in kernels + records]
    chosen = engines.choose(engine)
    if emit:
        building.emit(chosen, emit, flags, inputs, paths.to_write(output or host.BUILD / "emit"))
    elif package:
        building.build_package(chosen, flags, inputs, paths.to_write(package))
    else:
        building.build_wheel(chosen, flags, inputs, paths.to_write(output or host.DIST))


def _check_outputs(
    kernel: Repeated, package: str | None, emit: str | None, output: str | None
) -> None:
    if emit is not None and emit not in _EMITTED:
        raise host.TaskError(f"--emit takes one of {', '.join(_EMITTED)}, got {emit!r}.")
    if package is not None and not (package and kernel):
        raise host.TaskError("--package takes a folder, and needs at least one --kernel FILE.")
    if package and emit:
        raise host.TaskError("--package and --emit are separate builds. Run one after the other.")
    if package and output:
        raise host.TaskError("A package goes to the folder in --package DIR. Leave out --output.")


@task(help={"file": "A file of kernels, with their torch references."})
def check(c: Context, file: str) -> None:
    """Check your own kernels on awkward sizes and strides. Flags go after `--`."""
    path = paths.existing_file(file, caller_first=True)
    building.run_from_source("check", [str(path), *host.passed_through()], paths.CALLER)


@task
def tune(c: Context) -> None:
    """Search tiles on this machine. A pattern and flags go after `--`: try `-- --help`."""
    arguments = host.passed_through()
    building.run_from_source("tune", arguments, paths.working_folder(arguments, Path.cwd()))


@task(
    iterable=["group"],
    auto_shortflags=False,
    help=_ENGINE
    | _WHEEL
    | {
        "group": f"Run only this group: {', '.join(testing.GROUPS)}. Repeatable.",
        "gpu": "Run the GPU stage instead. It fails where there is no GPU.",
        "torch": "Run the wheel group on this version of torch.",
        "python": "Run the wheel group on this Python executable (with --engine local).",
    },
)
def test(
    c: Context,
    engine: str | None = None,
    wheel: str | None = None,
    group: Repeated = None,
    gpu: bool = False,
    torch: str | None = None,
    python: str | None = None,
) -> None:
    """Bring the wheel up to date and test it. Arguments after `--` go to pytest."""
    groups = group or (["wheel"] if torch or python else list(testing.GROUPS))
    testing.check_request(groups, gpu)
    chosen = engines.choose(engine)
    runtime = engines.Runtime(torch, python, gpu)
    path = building.current_wheel(engine, wheel)
    stage = testing.Stage(chosen, path, runtime, host.passed_through())
    if gpu:
        testing.run_on_gpu(stage)
    else:
        testing.run_groups(stage, groups)


@task(help=_ENGINE | _WHEEL | {"python": "The version of Python on the GPU's machine."})
def pack_gpu(
    c: Context, engine: str | None = None, wheel: str | None = None, python: str = "3.12"
) -> None:
    """Write one archive with all that the GPU stage needs on a machine with no network."""
    gpu_pack.check_version(python)
    archive = gpu_pack.write(building.current_wheel(engine, wheel), python, host.DIST)
    host.say(f"wrote {archive}, {archive.stat().st_size / 2**20:.0f} MiB. On the GPU's machine:")
    host.say(f"tar xf {archive.name} && python {gpu_pack.COMMAND} --output results --budget 570")


@task(iterable=["target", "only"], help=_ENGINE | _SELECTION)
def repro(
    c: Context, engine: str | None = None, target: Repeated = None, only: Repeated = None
) -> None:
    """Build the last commit twice, with no cache and in unlike circumstances, and compare."""
    flags = building.flags(target=target, only=only) + ["--cuda"] * (not target)
    reproducibility.check(engines.choose(engine), flags)


@task(help=_ENGINE | {"torch": "Have torch too, to run what you build. This is always a venv."})
def shell(c: Context, engine: str | None = None, torch: bool = False) -> None:
    """Open a shell in the toolchain, with the checkout mounted."""
    if torch and engine not in (None, "local"):
        raise host.TaskError("--torch opens a virtual environment. Leave out --engine.")
    if torch:
        venvs.develop().shell(paths.CALLER, building.variables())
    else:
        with engines.choose(engine).toolchain([host.ROOT, building.cache_folder()]) as toolchain:
            toolchain.shell(host.ROOT, building.variables())


@task
def lint(c: Context) -> None:
    """Run ruff, import-linter and mypy."""
    environment = venvs.develop()
    commands = ["ruff check", "ruff format --check", "lint-imports --no-cache --no-logo", "mypy"]
    commands.append("mypy scripts/sweep")  # One run takes only one `__main__`.
    with host.step("lint"):
        if failed := [command for command in commands if environment.run(command.split())]:
            raise host.TaskError(f"Failed: {', '.join(failed)}. The findings are above.")


@task(help=_ENGINE | _WHEEL | {"peers": "Install ONNX Runtime and OpenVINO (the default)."})
def bench(
    c: Context, engine: str | None = None, wheel: str | None = None, peers: bool = True
) -> None:
    """Benchmark the wheel beside its peers. Suites and flags go after `--`: try `-- --list`."""
    path = building.current_wheel(engine, wheel)
    environment = venvs.bench() if peers else venvs.develop()
    building.run_with_wheel(environment, path, "scripts/bench", host.passed_through())


@task(help=_ENGINE | _WHEEL)
def demo(c: Context, engine: str | None = None, wheel: str | None = None) -> None:
    """Encode a long text with ModernBERT, beside SDPA. A file and flags go after `--`."""
    path = building.current_wheel(engine, wheel)
    building.run_with_wheel(venvs.develop(), path, "scripts/demo.py", host.passed_through())


@task(help={"images": "Also remove the Docker images, which other checkouts may share."})
def clean(c: Context, images: bool = False) -> None:
    """Remove the wheel, the kernel cache, the downloads and the environments under build/."""
    for folder in (host.BUILD, host.DIST, host.ROOT / "longattn" / "_kernels"):
        if folder.exists():
            shutil.rmtree(folder)
    if images:
        engines.remove_images()

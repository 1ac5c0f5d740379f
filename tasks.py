"""The project's tasks. `scripts/dev --list` names them, and docs/building.md explains them."""

import shutil
from pathlib import Path

from invoke.context import Context
from invoke.tasks import task

from devtasks import building, engines, host, requirements, testing, venvs
from devtasks import repro as reproducibility
from longattn.compiler.build.cache import FOLDER_VARIABLE

#: With any default but None, invoke would not collect a repeated flag in a list.
Repeated = list[str] | None

_ENGINE = {"engine": "docker or local. Default: Docker where an engine answers."}
_WHEEL = {"wheel": "Use this wheel, and build none."}
_SELECTION = {
    "target": "Build only this target: avx512, avx2, sse2, neon or cuda. Repeatable.",
    "only": "Build only the kernels that match this glob. Repeatable.",
}


@task(help=_ENGINE)
def image(c: Context, engine: str | None = None) -> None:
    """Build the toolchain and test images (or venvs), unless they are up to date."""
    chosen = engines.choose(engine)
    with chosen.toolchain([]), chosen.test([], engines.Runtime()):
        host.say("the toolchain and the test environment are up to date")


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
        "kernel": "Add the kernel of your own that is in this file. Repeatable.",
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
) -> None:
    """Compile the kernels that changed, and write the wheel to dist/."""
    toolkit = [host.existing_folder(cuda_home)] if cuda_home else []
    flags = building.flags(target=target, only=only, cuda_arch=cuda_arch, jobs=jobs)
    flags += building.flags(cuda_home=[str(folder) for folder in toolkit])
    flags += ["--cuda"] * (cuda and not target)
    kernels, records = (list(map(host.existing_file, names or ())) for names in (kernel, tuning))
    flags += building.flags(kernel=list(map(str, kernels)), tuning=list(map(str, records)))
    outside = [file.parent for file in kernels + records if not file.is_relative_to(host.ROOT)]
    building.build_wheel(engines.choose(engine), flags, toolkit + outside)


@task
def tune(c: Context) -> None:
    """Search tiles on this machine. A pattern and flags go after `--`: try `-- --help`."""
    variables = {"PYTHONPATH": str(host.ROOT), FOLDER_VARIABLE: str(building.cache_folder())}
    command = ["python", "-m", "longattn", "tune", *host.passed_through()]
    if status := venvs.develop().run(command, Path.cwd(), variables):
        raise host.TaskError(f"The tuner stopped with status {status}. The reason is above.")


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


@task(iterable=["target", "only"], help=_ENGINE | _SELECTION)
def repro(
    c: Context, engine: str | None = None, target: Repeated = None, only: Repeated = None
) -> None:
    """Build the last commit twice, with no cache and in unlike circumstances, and compare."""
    flags = building.flags(target=target, only=only) + ["--cuda"] * (not target)
    reproducibility.check(engines.choose(engine), flags)


@task(help=_ENGINE)
def shell(c: Context, engine: str | None = None) -> None:
    """Open a shell in the toolchain, with the checkout mounted."""
    with engines.choose(engine).toolchain([host.ROOT]) as toolchain:
        toolchain.shell()


@task
def lint(c: Context) -> None:
    """Run ruff, import-linter and mypy."""
    environment = venvs.develop()
    commands = ["ruff check", "ruff format --check", "lint-imports --no-cache --no-logo", "mypy"]
    with host.step("lint"):
        if failed := [command for command in commands if environment.run(command.split())]:
            raise host.TaskError(f"Failed: {', '.join(failed)}. The findings are above.")


@task(help=_ENGINE | _WHEEL)
def bench(c: Context, engine: str | None = None, wheel: str | None = None) -> None:
    """Benchmark the wheel beside its peers. Suites and flags go after `--`: try `-- --list`."""
    path = building.current_wheel(engine, wheel)
    building.run_with_wheel(path, "scripts/bench", host.passed_through())


@task(help=_ENGINE | _WHEEL)
def demo(c: Context, engine: str | None = None, wheel: str | None = None) -> None:
    """Encode a long text with ModernBERT, beside SDPA. A file and flags go after `--`."""
    path = building.current_wheel(engine, wheel)
    building.run_with_wheel(path, "scripts/demo.py", host.passed_through())


@task(help={"images": "Also remove the Docker images, which other checkouts may share."})
def clean(c: Context, images: bool = False) -> None:
    """Remove the wheel, the kernel cache and the environments under build/."""
    for folder in (host.BUILD, host.DIST, host.ROOT / "longattn" / "_kernels"):
        if folder.exists():
            shutil.rmtree(folder)
    if images:
        engines.remove_images()

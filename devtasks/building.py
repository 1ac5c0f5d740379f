"""The build stage, and installing its wheel."""

import os
import platform
import shlex
from collections.abc import Sequence
from pathlib import Path

from devtasks import engines, host, paths, venvs
from devtasks.engines import Engine, Environment
from longattn.compiler.build import wheel
from longattn.compiler.build.cache import FOLDER_VARIABLE

#: `python -m longattn.compiler`, without the seconds that it takes to import a torch that is there.
COMPILER = (
    *("python", "-c"),
    "import runpy, sys; sys.modules['torch'] = None; "
    "runpy.run_module('longattn.compiler', run_name='__main__')",
)
COMMAND = (*COMPILER, "wheel")

_RETRY = host.BUILD / "retry"  # Building one kernel again must replace no wheel or package.
_built: list[Path] = []


def cache_folder() -> Path:
    folder = Path(os.environ.get(FOLDER_VARIABLE) or host.BUILD / "cache").resolve()
    folder.mkdir(parents=True, exist_ok=True)  # Or Docker could not mount it.
    return folder


def variables() -> dict[str, str]:
    """Make this checkout's longattn and its cache the ones in use, from any folder."""
    return {"PYTHONPATH": str(host.ROOT), FOLDER_VARIABLE: str(cache_folder())}


def flags(**options: str | int | Sequence[str | Path] | None) -> list[str]:
    """Spell a task's options as the compiler's flags."""
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, values in options.items()
        for value in ([values] if isinstance(values, str | int) else values or ())
    ]


def build_wheel(
    engine: Engine, arguments: Sequence[str], inputs: Sequence[Path] = (), output: Path = host.DIST
) -> Path:
    """`inputs` are the folders that the build reads."""
    _compile(engine, [*COMMAND, *arguments], inputs, output, [f"--output={_RETRY / 'wheel'}"])
    _built.append(output / wheel.file_name(platform.machine()))
    return _built[-1]


def build_package(
    engine: Engine, arguments: Sequence[str], inputs: Sequence[Path], output: Path
) -> None:
    retry = [f"--package={_RETRY / 'package'}"]
    _compile(engine, [*COMPILER, "package", *arguments], inputs, output, retry)


def emit(
    engine: Engine, form: str, arguments: Sequence[str], inputs: Sequence[Path], output: Path
) -> None:
    retry = [f"--emit={form}", f"--output={output}"]
    _compile(engine, [*COMPILER, "emit", form, *arguments], inputs, output, retry)


def _compile(
    engine: Engine,
    command: host.Command,
    inputs: Sequence[Path],
    output: Path,
    retry: Sequence[str],
) -> None:
    """`retry` are the flags of `build` that the compiler's hint for a failed kernel starts with."""
    outside = [folder for folder in (*inputs, output) if not folder.is_relative_to(host.ROOT)]
    mounts = list(dict.fromkeys([host.ROOT, cache_folder(), *outside]))
    env = variables()
    if host.TOOLCHAIN_VARIABLE not in os.environ:  # Or the compiler's own command line serves.
        task = [str(host.ROOT / "scripts" / "dev"), "build", f"--engine={engine.name}", *retry]
        env["LONGATTN_COMMAND"] = shlex.join(task)
    with paths.mountable(output), engine.toolchain(mounts) as toolchain, host.step("build"):
        if toolchain.run([*command, f"--output={output}"], env=env):
            raise host.TaskError("The build failed. The reason is above.")


def current_wheel(engine: str | None, chosen: str | None = None) -> Path:
    """Return the user's wheel, or the one built earlier in this command, or an up-to-date one.

    The kernel cache knows exactly what is stale, so the last is simply a build.
    """
    if chosen is None:
        return _built[-1] if _built else build_wheel(engines.choose(engine), ["--cuda"])
    if not (Path(chosen).is_file() or (paths.CALLER / chosen).is_file()):
        raise host.TaskError(f"There is no wheel at {chosen}. `scripts/dev build` makes one.")
    return paths.existing_file(chosen)


def install(environment: Environment, path: Path) -> None:
    """Install the wheel from disk alone, in place of any earlier build."""
    pip: list[str | Path] = ["python", "-m", "pip", "install", "-qq", "--no-index"]
    pip += ["--disable-pip-version-check", "--no-cache-dir", "--force-reinstall", "--no-deps"]
    if environment.run([*pip, path], path.parent, {"PIP_ROOT_USER_ACTION": "ignore"}):
        raise host.TaskError(f"Cannot install {path.name}. Is it for this machine?")


def run_with_wheel(
    environment: venvs.Venv, path: Path, script: str, arguments: Sequence[str]
) -> None:
    """Run one of scripts/ on the host, where the network and a C++ compiler are."""
    install(environment, path)
    folder = paths.working_folder(arguments, host.ROOT)
    cache = {FOLDER_VARIABLE: str(cache_folder())}  # For the scripts that build kernels.
    with host.step(f"run {script}"):
        if status := environment.run(["python", host.ROOT / script, *arguments], folder, cache):
            raise host.TaskError(f"{script} failed with status {status}. The reason is above.")


def run_from_source(command: str, arguments: Sequence[str], folder: Path) -> None:
    """Run one of `python -m longattn`'s commands that need both torch and the toolchain."""
    full = ["python", "-m", "longattn", command, *arguments]
    if status := venvs.develop().run(full, folder, variables()):
        raise host.TaskError(f"`{command}` stopped with status {status}. The reason is above.")

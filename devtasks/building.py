"""The build stage, and installing its wheel."""

import platform
from collections.abc import Sequence
from pathlib import Path

from devtasks import engines, host, venvs
from devtasks.engines import Engine, Environment
from longattn.compiler.build import wheel
from longattn.compiler.build.cache import FOLDER_VARIABLE, Cache

COMMAND = ("python", "-m", "longattn.compiler", "wheel")

_built: list[Path] = []


def cache_folder() -> Path:
    folder = Cache.default().folder
    folder.mkdir(parents=True, exist_ok=True)  # Or Docker could not mount it.
    return folder


def flags(**options: str | int | Sequence[str] | None) -> list[str]:
    """Spell a task's options as the compiler's flags."""
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, values in options.items()
        for value in ([values] if isinstance(values, str | int) else values or ())
    ]


def build_wheel(engine: Engine, arguments: Sequence[str], inputs: Sequence[Path] = ()) -> Path:
    """Build into dist/. `inputs` are the folders outside the checkout that the build reads."""
    cache = cache_folder()
    folders = list(dict.fromkeys([host.ROOT, cache, *inputs]))
    with engine.toolchain(folders) as toolchain, host.step("build the wheel"):
        if toolchain.run([*COMMAND, *arguments], env={FOLDER_VARIABLE: str(cache)}):
            raise host.TaskError(
                "The build failed, and dist/ is unchanged. The reason is above; "
                "`scripts/dev shell` opens the toolchain to look into it."
            )
    _built.append(host.DIST / wheel.file_name(platform.machine()))
    return _built[-1]


def current_wheel(engine: str | None, chosen: str | None = None) -> Path:
    """Return the user's wheel, or the one built earlier in this command, or an up-to-date one.

    The kernel cache knows exactly what is stale, so the last is simply a build.
    """
    if chosen is None:
        return _built[-1] if _built else build_wheel(engines.choose(engine), ["--cuda"])
    if not Path(chosen).is_file():
        raise host.TaskError(f"There is no wheel at {chosen}. `scripts/dev build` makes one.")
    return Path(chosen).resolve()


def install(environment: Environment, path: Path) -> None:
    """Install the wheel from disk alone, in place of any earlier build."""
    pip: list[str | Path] = ["python", "-m", "pip", "install", "-qq", "--no-index"]
    pip += ["--disable-pip-version-check", "--no-cache-dir", "--force-reinstall", "--no-deps"]
    if environment.run([*pip, path], path.parent, {"PIP_ROOT_USER_ACTION": "ignore"}):
        raise host.TaskError(f"Cannot install {path.name}. Is it for this machine?")


def run_with_wheel(path: Path, script: str, arguments: Sequence[str]) -> None:
    """Run one of scripts/ on the host, where the network and a C++ compiler are."""
    environment = venvs.develop()
    install(environment, path)
    with host.step(f"run {script}"):
        if status := environment.run(["python", host.ROOT / script, *arguments]):
            raise host.TaskError(f"{script} failed with status {status}. The reason is above.")

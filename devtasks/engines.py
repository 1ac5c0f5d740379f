"""Where the toolchain and the wheel's tests run: in containers, or in venvs from the same locks."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from devtasks import host, venvs

VARIABLE = "LONGATTN_ENGINE"
_ENGINE_TIMEOUT_SECONDS = 3600  # A quiet step, such as installing torch, is not a failure.


class Environment(Protocol):
    def run(
        self, command: host.Command, cwd: Path = host.ROOT, env: Mapping[str, str] | None = None
    ) -> int:
        """Run a command, show its output, and return its exit status."""

    def shell(self, cwd: Path, env: Mapping[str, str]) -> int: ...


@dataclass(frozen=True)
class Runtime:
    """What the wheel is tested on, where that differs from docker/test.txt."""

    torch: str | None = None
    python: str | None = None
    gpu: bool = False


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def toolchain(
        self, folders: Sequence[Path], user: int | None = None
    ) -> AbstractContextManager[Environment]:
        """Enter the toolchain. Of the host's files, it may see only `folders`."""

    def test(
        self, folders: Sequence[Path], runtime: Runtime
    ) -> AbstractContextManager[Environment]:
        """Enter an environment with torch and pytest, and no compiler."""


class Local:
    name = "local"

    @contextlib.contextmanager
    def toolchain(self, folders: Sequence[Path], user: int | None = None) -> Iterator[Environment]:
        yield venvs.Venv(Path(sys.prefix)) if _inside_toolchain() else venvs.toolchain()

    @contextlib.contextmanager
    def test(self, folders: Sequence[Path], runtime: Runtime) -> Iterator[Environment]:
        yield venvs.test(runtime.torch, runtime.python)


@dataclass(frozen=True)
class Docker:
    client: Any
    name = "docker"

    @contextlib.contextmanager
    def toolchain(self, folders: Sequence[Path], user: int | None = None) -> Iterator[Environment]:
        from devtasks import containers, images

        with _explained():
            image = images.toolchain(self.client)
            with containers.start(self.client, image, folders, user) as container:
                yield container

    @contextlib.contextmanager
    def test(self, folders: Sequence[Path], runtime: Runtime) -> Iterator[Environment]:
        from devtasks import containers, images

        if runtime.python:
            raise host.TaskError("The test image has one Python. Add --engine local to --python.")
        with _explained(runtime.gpu):
            image = images.test(self.client, runtime.torch)
            with containers.start(self.client, image, folders, gpu=runtime.gpu) as container:
                yield container


@functools.cache
def choose(name: str | None) -> Engine:
    """Return the engine asked for. The default is Docker where an engine answers."""
    name = name or os.environ.get(VARIABLE) or None
    if name not in (None, "docker", "local"):
        raise host.TaskError(f"The engine is docker or local, got {name!r}.")
    if name == "local" or (name is None and _inside_toolchain()):
        host.say(f"engine: {'this toolchain shell' if _inside_toolchain() else 'local'}")
        return Local()
    try:
        client = _connect()
    except _NoEngine as error:
        if name == "docker":
            raise host.TaskError(f"{error} Or pass --engine local.") from error
        host.say(f"engine: local. {error}")
        return Local()
    host.say("engine: docker")
    return Docker(client)


def tag_toolchain(engine: Engine) -> None:
    if isinstance(engine, Docker):
        from devtasks import images

        with _explained():
            images.add_sources(engine.client, images.toolchain(engine.client))


def remove_images() -> None:
    try:
        client = _connect()
    except _NoEngine as error:
        raise host.TaskError(f"No image was removed. {error}") from error
    from devtasks import images

    with _explained():
        images.remove_all(client)


class _NoEngine(Exception):
    """Docker is out of reach. The message says why, and what to do."""


def _connect() -> Any:
    if _inside_toolchain():
        raise _NoEngine("This shell has no Docker engine. Leave it first.")
    try:
        import docker.errors
    except ImportError as error:
        raise _NoEngine("Docker's SDK is missing. Run `pip install docker`.") from error
    try:
        version = docker.from_env(timeout=10).api.api_version
    except docker.errors.DockerException as error:
        if "PermissionError" in str(error):  # The SDK keeps only the text of the cause.
            raise _NoEngine(
                "You have no permission to use Docker's socket. Join the group that owns it, "
                "usually `docker`, and log in again."
            ) from error
        raise _NoEngine("No Docker engine answers. Start one and check `docker info`.") from error
    return docker.from_env(version=version, timeout=_ENGINE_TIMEOUT_SECONDS)


def _inside_toolchain() -> bool:
    return host.TOOLCHAIN_VARIABLE in os.environ


@contextlib.contextmanager
def _explained(gpu: bool = False) -> Iterator[None]:
    import docker.errors

    try:
        yield
    except docker.errors.APIError as error:
        if gpu and re.search("gpu|nvidia", str(error.explanation), re.IGNORECASE):
            raise host.TaskError(
                f"GPU stage not run: Docker cannot attach a GPU ({error.explanation}). "
                "It needs an NVIDIA driver and the NVIDIA Container Toolkit."
            ) from error
        raise host.TaskError(
            f"Docker failed: {error.explanation}\nCheck `docker info`, or pass --engine local."
        ) from error

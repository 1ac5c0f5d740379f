"""Containers that have no network, run as the calling user, and cannot outlive their task."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker.errors
from docker.types import DeviceRequest, Mount

from devtasks import host

LABEL = "longattn.checkout"
_START_SECONDS = 60


@dataclass(frozen=True)
class Container:
    api: Any
    id: str

    def run(
        self, command: host.Command, cwd: Path = host.ROOT, env: Mapping[str, str] | None = None
    ) -> int:
        arguments = [str(argument) for argument in command]
        process = self.api.exec_create(self.id, arguments, workdir=str(cwd), environment=env)
        for chunk in self.api.exec_start(process, stream=True):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        while (state := self.api.exec_inspect(process))["Running"]:
            time.sleep(0.05)
        return state["ExitCode"]

    def shell(self, cwd: Path, env: Mapping[str, str]) -> int:
        """Hand the terminal to Docker's own client, which knows how to drive one."""
        flags = ["-it" if sys.stdin.isatty() else "-i", f"--workdir={cwd}"]
        flags += [f"--env={name}={value}" for name, value in env.items()]
        bash = ["sh", "-c", 'PATH="$0:$PATH" exec bash', str(host.SHELL_COMMANDS)]
        return host.call(["docker", "exec", *flags, self.id, *bash])


@contextlib.contextmanager
def start(
    client: Any,
    image: str,
    folders: Sequence[Path],
    user: int | None = None,
    gpu: bool = False,
    to_commit: bool = False,
) -> Iterator[Container]:
    """Start a container that sees each of the host's `folders` under its own path.

    Its first process only reads an input that we hold open. However this process ends, SIGKILL
    included, that input closes, the container stops, and the engine removes it.
    """
    security = " ".join(client.info().get("SecurityOptions") or ())
    # Under a rootless engine, user 0 is the caller.
    caller = "0:0" if "rootless" in security else f"{os.getuid()}:{os.getgid()}"
    _remove_stillborn(client)
    api = client.api
    settings = api.create_host_config(
        mounts=[Mount(str(folder), str(folder), type="bind") for folder in folders],
        network_mode="none",
        auto_remove=True,
        init=True,
        shm_size="1g",  # DataLoader workers pass tensors through shared memory.
        device_requests=[DeviceRequest(count=-1, capabilities=[["gpu"]])] if gpu else None,
        # SELinux denies the mounts, and the other remedy, `:z`, relabels the user's folders.
        security_opt=["label=disable"] if "selinux" in security else None,
        # A remapped user could not write to them. But an image can hold only remapped owners.
        userns_mode="host" if "userns" in security and not to_commit else None,
    )
    container = api.create_container(
        image,
        ["cat"],
        stdin_open=True,
        user=caller if user is None else f"{user}:{user}",
        environment={"HOME": "/tmp", "USER": "longattn", "PYTHONUNBUFFERED": "1"},
        labels={LABEL: str(host.ROOT)},
        host_config=settings,
    )["Id"]
    try:
        with contextlib.closing(api.attach_socket(container, {"stdin": 1, "stream": 1})):
            api.start(container)
            yield Container(api, container)
    finally:
        _remove(client, container)


def _remove_stillborn(client: Any) -> None:
    """A task killed between creating a container and starting it cannot remove it."""
    for entry in client.api.containers(all=True, filters={"label": LABEL, "status": "created"}):
        if time.time() - entry["Created"] > _START_SECONDS:
            _remove(client, entry["Id"])


def _remove(client: Any, container: str) -> None:
    with contextlib.suppress(docker.errors.APIError):  # The engine may be removing it already.
        client.api.remove_container(container, force=True)

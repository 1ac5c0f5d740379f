"""The toolchain and test images. A tag is a digest of the image's inputs."""

import functools
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import docker.errors

from devtasks import host
from devtasks.requirements import Requirements
from longattn.compiler.build.cache import make_key, sha256

BASE = "debian@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd"
BASE_RELEASE = "bookworm"  # The digest is that of debian:bookworm-20250520-slim.
BASE_VARIABLE = "LONGATTN_BASE_IMAGE"
_BOOTSTRAPPED = "longattn-base:debootstrap"
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")


def toolchain(client: Any) -> str:
    return _ensure(client, "toolchain", Requirements.read("toolchain.lock"))


def test(client: Any, torch: str | None = None) -> str:
    return _ensure(client, "test", Requirements.read("test.txt").with_torch(torch))


def remove_all(client: Any) -> None:
    for name in ("toolchain", "test", "base"):
        for image in client.images.list(f"longattn-{name}"):
            client.images.remove(image.id, force=True)


def _ensure(client: Any, name: str, requirements: Requirements) -> str:
    machine = client.info()["Architecture"]
    requirements = requirements.for_image(machine)
    files = {path.name: path for path in (host.DOCKER / name).iterdir() if path.is_file()}
    base = _base(client)
    key = make_key(
        base=client.images.get(base).id,
        requirements=requirements.text,
        files={file: sha256(path.read_bytes()) for file, path in files.items()},
    )
    tag = f"longattn-{name}:{key[:12]}"
    with host.exclusive(f"{name}-image"):
        if not _exists(client, tag):
            with (
                host.step(f"build the image {tag}"),
                tempfile.TemporaryDirectory(dir=host.BUILD) as scratch,
            ):
                wheels = Path(scratch, "wheels")
                requirements.download(machine, wheels)
                (wheels / "requirements.txt").write_text(requirements.text)
                _build(client, tag, base, [wheels, *files.values()])
    return tag


def _build(client: Any, tag: str, base: str, context: Iterable[Path]) -> None:
    proxies = {name: os.environ[name] for name in _PROXIES if name in os.environ}
    with tempfile.TemporaryFile(dir=host.BUILD) as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for path in context:
                archive.add(path, path.name, filter=_readable)
        file.seek(0)
        events = client.api.build(
            fileobj=file,
            custom_context=True,
            tag=tag,
            buildargs={"BASE": base, **proxies},
            network_mode="host",
            forcerm=True,
            decode=True,
        )
        _follow(events, tag)


def _readable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Containers run as any user, whatever the umask of the one who built the image."""
    member.mode = 0o755 if member.isdir() else 0o644
    return member


def _follow(events: Iterable[dict[str, Any]], tag: str) -> None:
    """Show each step of a build as it starts, and a step's output only if it fails."""
    output = ""
    for event in events:
        text = event.get("stream", "")
        if text.startswith("Step "):
            print(text.strip()[:100], flush=True)
            output = ""
        elif "error" in event:
            tail = "\n".join(output.splitlines()[-20:])
            raise host.TaskError(
                f"Cannot build {tag}: {event['error']}\n{tail}\n"
                "Check the network and the disk's free space, or pass --engine local."
            )
        else:
            output += text


@functools.cache
def _base(client: Any) -> str:
    """Return the user's base image, or the pinned one, or a local stand-in for it."""
    chosen = os.environ.get(BASE_VARIABLE)
    wanted = chosen or BASE
    with host.exclusive("base-image"):
        if _exists(client, wanted):
            return wanted
        if chosen or not _exists(client, _BOOTSTRAPPED):
            try:
                with host.step(f"pull {wanted}"):
                    client.images.pull(wanted)
                return wanted
            except docker.errors.APIError as error:
                if chosen or os.geteuid() or not shutil.which("debootstrap"):
                    raise host.TaskError(
                        f"Cannot pull {wanted}: {error.explanation}\nPass --engine local, or set "
                        f"{BASE_VARIABLE} to a Debian 12 image within reach, or install "
                        "debootstrap and run as root."
                    ) from error
            _bootstrap(client)
    host.say(f"the pinned base image could not be pulled, so the base is {_BOOTSTRAPPED}")
    return _BOOTSTRAPPED


def _bootstrap(client: Any) -> None:
    with host.step("make a base image with debootstrap"), tempfile.TemporaryDirectory() as scratch:
        root, archive = Path(scratch, "root"), Path(scratch, "root.tar")
        command = ["debootstrap", "--variant=minbase", BASE_RELEASE, str(root)]
        result = subprocess.run(command, capture_output=True, text=True, umask=0o022)
        if result.returncode:
            reason = (result.stdout + result.stderr).strip().splitlines()[-1]
            raise host.TaskError(f"debootstrap failed: {reason}\nPass --engine local.")
        pack = ["tar", "-c", "-f", str(archive), "--exclude=*.deb", "-C", str(root), "."]
        host.check(pack, "Check the disk's free space.")
        repository, tag = _BOOTSTRAPPED.split(":")
        client.api.import_image(str(archive), repository, tag)


def _exists(client: Any, name: str) -> bool:
    try:
        client.images.get(name)
    except docker.errors.ImageNotFound:
        return False
    return True

"""The toolchain and test images. A tag is a digest of the image's inputs, or else `latest`."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import docker.errors
from docker.credentials.errors import StoreError
from docker.utils.build import exclude_paths

from devtasks import containers, host
from devtasks.pip import Python
from devtasks.requirements import Requirements
from longattn.compiler.build.cache import make_key, sha256

STABLE = "longattn-toolchain:latest"
BASE_RELEASE = "bookworm"
BASE_VARIABLE = "LONGATTN_BASE_IMAGE"
_BOOTSTRAPPED = "longattn-base:debootstrap"
_DOCKERFILE = host.ROOT / "Dockerfile"
_INPUTS_LABEL = "longattn.inputs"
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "all_proxy")
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}  # Podman gives Go's names.


def toolchain(client: Any) -> str:
    """Return the image of the tools alone. Tasks mount the sources."""
    recipe, _ = _split(_DOCKERFILE)
    requirements = Requirements.read("toolchain.lock")
    files = _context("docker/toolchain.lock", "docker/stub-libcuda.sh")
    base = _base(client)
    tag = _tag(client, "toolchain", base, recipe, requirements, files)
    with host.exclusive("toolchain-image"):
        if not _find(client, tag):
            with host.step(f"build the image {tag}"), _scratch() as scratch:
                wheels, python = scratch / "wheels", _python(client)
                requirements.pip(python, python.download(wheels))
                context = files | {"docker/toolchain.wheels": wheels}
                _build(client, tag, recipe, context, {"BASE": base, "PIP_NO_INDEX": "1"})
            add_sources(client, tag)
    return tag


def add_sources(client: Any, tools: str) -> None:
    """Give the stable tag to what `docker build` would make: these tools and these sources."""
    recipe = f"FROM {tools}\n{_split(_DOCKERFILE)[1]}"
    patterns = (host.ROOT / ".dockerignore").read_text().split()
    seen = _context(*sorted(exclude_paths(str(host.ROOT), patterns)))
    files = {name: path for name, path in seen.items() if path.is_file()}
    key = make_key(recipe=recipe, files=_digests(files))
    previous = _find(client, STABLE)
    previous_key = previous.labels.get(_INPUTS_LABEL) if previous else None
    if previous_key != key:
        with host.step(f"put the sources in {STABLE}"):
            _build(client, STABLE, f"{recipe}LABEL {_INPUTS_LABEL}={key}\n", files, {})
        if previous_key and previous.tags == [STABLE]:
            _discard(client, previous.id)


def test(client: Any, torch: str | None = None) -> str:
    """Install from a mount. Through a build's context and stages, torch would be copied thrice."""
    recipe, _ = _split(host.DOCKER / "test" / "Dockerfile")
    requirements = Requirements.read("test.txt").with_torch(torch)
    script = host.DOCKER / "test" / "install.sh"
    base = _base(client)
    tag = _tag(client, "test", base, recipe, requirements, {script.name: script})
    with host.exclusive("test-image"):
        if not _find(client, tag):
            with host.step(f"build the image {tag}"):
                wheels = requirements.stock(_python(client))
                for path in (wheels, *wheels.iterdir()):  # Root may be remapped to a stranger.
                    path.chmod(path.stat().st_mode | (0o555 if path.is_dir() else 0o444))
                _build(client, "longattn-base:python", recipe, {}, {"BASE": base})
                command = ["sh", "-c", script.read_text(), script.name, "--no-index"]
                command += [f"--find-links={wheels}", *requirements.lines()]
                _commit(client, tag, "longattn-base:python", command, wheels)
    return tag


def remove_all(client: Any) -> None:
    with contextlib.suppress(docker.errors.ImageNotFound):
        client.images.remove(STABLE, force=True)  # First, as it is built on another.
    for name in ("toolchain", "test", "base"):
        for image in client.images.list(f"longattn-{name}"):
            client.images.remove(image.id, force=True)


def pinned_base(dockerfile: Path = _DOCKERFILE) -> str:
    return re.findall(r"(?m)^ARG BASE=(\S+)$", dockerfile.read_text())[0]


def _split(dockerfile: Path) -> tuple[str, str]:
    """Return all but the last stage, and the instructions of that one."""
    before, _, last = dockerfile.read_text().rpartition("\nFROM ")
    return before + "\n", last.partition("\n")[2]


def _context(*names: str) -> dict[str, Path]:
    return {name: host.ROOT / name for name in names}


def _digests(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: sha256(path.read_bytes()) for name, path in files.items()}


def _tag(
    client: Any,
    name: str,
    base: str,
    recipe: str,
    requirements: Requirements,
    files: Mapping[str, Path],
) -> str:
    key = make_key(
        base=client.images.get(base).id,
        recipe=recipe,
        requirements=requirements.key(),
        files=_digests(files),
    )
    return f"longattn-{name}:{key[:12]}"


def _python(client: Any) -> Python:
    name = client.info()["Architecture"]
    return Python(image_machine=_MACHINES.get(name, name))


def _commit(client: Any, tag: str, image: str, command: host.Command, mount: Path) -> None:
    with containers.start(client, image, [mount], user=0, to_commit=True) as container:
        if container.run(command, Path("/")):
            raise host.TaskError(f"Cannot build {tag}. The reason is above.")
        client.api.commit(container.id, *tag.split(":"), changes='CMD ["bash"]')


def _build(
    client: Any, tag: str, recipe: str, context: Mapping[str, Path], arguments: Mapping[str, str]
) -> None:
    with _scratch() as scratch, (scratch / "context.tar").open("w+b") as file:
        (scratch / "Dockerfile").write_text(recipe)
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, path in {**context, "Dockerfile": scratch / "Dockerfile"}.items():
                archive.add(path, name, filter=_readable)
        file.seek(0)
        with _without_credentials(client):
            events = client.api.build(
                fileobj=file,
                custom_context=True,
                tag=tag,
                buildargs={**arguments, **_proxies()},
                network_mode="host",
                forcerm=True,
                decode=True,
            )
        stages = _follow(events, tag)
    for image in stages[1:-1]:  # The stage that held the wheels.
        _discard(client, image)


def _proxies() -> dict[str, str]:
    """Give each in both cases: users set either, and apt reads only the lower."""
    values = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXIES}
    return {key: v for name, v in values.items() if v for key in (name, name.upper())}


@contextlib.contextmanager
def _without_credentials(client: Any) -> Iterator[None]:
    """The base is here already, yet the SDK would run the credential helper of every registry."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"auths": {"none.invalid": {}}}, file)  # An empty table counts as not loaded.
        file.flush()
        client.api.reload_config(file.name)
    try:
        yield
    finally:
        client.api.reload_config()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="image-", dir=host.BUILD) as folder:
        yield Path(folder)


def _readable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Containers run as any user, whatever the umask of the one who built the image."""
    member.mode = 0o755 if member.isdir() else 0o644
    return member


def _follow(events: Iterable[dict[str, Any]], tag: str) -> list[str]:
    """Show each step as it starts, and its output only if it fails. Return each stage's image."""
    output, stages = "", []
    for event in events:
        text = event.get("stream", "")
        if text.lower().startswith("step "):
            print(text.strip()[:100], flush=True)
            output = ""
        elif "error" in event:
            tail = "\n".join(output.splitlines()[-20:])
            raise host.TaskError(
                f"Cannot build {tag}: {event['error']}\n{tail}\n"
                "The step's last lines are above. With --engine local, no image is needed."
            )
        elif "ID" in event.get("aux", ()):
            stages.append(event["aux"]["ID"])
        else:
            output += text
    return stages


def _discard(client: Any, image: str) -> None:
    with contextlib.suppress(docker.errors.APIError):  # Something else may still use it.
        client.images.remove(image)


@functools.cache
def _base(client: Any) -> str:
    """Return the user's base image, or the pinned one, or a local stand-in for it."""
    chosen = os.environ.get(BASE_VARIABLE)
    wanted = chosen or pinned_base()
    with host.exclusive("base-image"):
        if _find(client, wanted):
            return wanted
        if chosen or not _find(client, _BOOTSTRAPPED):
            try:
                _pull(client, wanted)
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


def _pull(client: Any, name: str) -> None:
    with host.step(f"pull {name}"):
        try:
            client.images.pull(name)
        except docker.errors.APIError:
            raise
        except (docker.errors.DockerException, StoreError) as error:
            host.say(f"pulling without credentials, as Docker's helper failed: {error}")
            client.images.pull(name, auth_config={})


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


def _find(client: Any, name: str) -> Any:
    try:
        return client.images.get(name)
    except docker.errors.ImageNotFound:
        return None

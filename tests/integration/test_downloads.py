"""What the tasks fetch, and what they say when they cannot. The index holds tiny wheels."""

import os
import platform
import shutil
import socket
import subprocess
import sys
import zipfile

import pytest
from support.project import CHECKOUT

from devtasks import host
from devtasks.pip import Python
from devtasks.requirements import TORCH_INDEX_VARIABLE, Requirements


def publish(index, name, version="1", requires=(), tag="py3-none-any"):
    path = index / name / f"{name}-{version}-{tag}.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {each}" for each in requires]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}")
    (path.parent / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
    return path


@pytest.fixture
def index(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PIP_", "LONGATTN_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    monkeypatch.setattr(host, "BUILD", tmp_path / "build")
    return tmp_path / "index"


def names(folder):
    return sorted(path.name.removesuffix("-py3-none-any.whl") for path in folder.iterdir())


def test_a_dependencys_own_markers_are_read_for_the_image_and_not_the_host(index):
    markers = {
        "old": "python_version < '3.10'",
        "new": "python_full_version >= '3.10'",
        "theirs": "platform_machine == 'riscv64'",
        "ours": f"platform_machine == '{platform.machine()}'",
    }
    publish(index, "top", requires=[f"{name}; {marker}" for name, marker in markers.items()])
    for name in markers:
        publish(index, name)
    folder = Requirements("top").stock(
        Python(image_machine="riscv64", image_version="3.9")
    )  # Of no host.
    assert names(folder) == ["old-1", "theirs-1", "top-1"]


def test_an_image_and_a_venv_share_one_download_of_torch(index):
    publish(index, "torch", requires=["cublas"])
    publish(index, "cublas")
    folder = Requirements("torch==1").stock(Python())
    for wheel in index.glob("*/*.whl"):
        wheel.write_text("Fetching this again would fail.")
    assert Requirements("torch==1").stock(Python(image_machine=platform.machine())) == folder
    assert names(folder) == ["cublas-1", "torch-1"]


def test_a_user_can_choose_the_cpu_build_of_torch(index, tmp_path, monkeypatch):
    publish(index, "torch", requires=["cublas"])
    publish(index, "sympy")
    publish(tmp_path / "cpu", "torch", "1+cpu", requires=["sympy"])
    requirements = Requirements("torch==1")
    key = requirements.key()
    monkeypatch.setenv(TORCH_INDEX_VARIABLE, (tmp_path / "cpu").as_uri())
    assert names(requirements.stock(Python())) == ["sympy-1", "torch-1+cpu"]
    assert requirements.key() != key


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ancient==1", rf"no wheel of ancient==1 for Python {platform.python_version()} on"),
        (f"plain==1 --hash=sha256:{'0' * 64}", "differs from its lock"),
        ("plain=1", "Its reason is above"),
    ],
)
def test_a_failure_that_is_not_the_networks_says_what_it_is(index, capsys, line, cause):
    publish(index, "ancient", tag="cp27-cp27m-manylinux1_x86_64")
    publish(index, "plain")
    with pytest.raises(host.TaskError, match=cause) as caught:
        Requirements(line).stock(Python())
    assert "network" not in caught.value.message
    assert line.partition(" ")[0] in capsys.readouterr().err


def test_an_index_out_of_reach_is_the_networks_failure(index, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("PIP_RETRIES", "1")
        with pytest.raises(host.TaskError, match="cannot reach its index"):
            Requirements("plain").stock(Python())


def test_the_launcher_shows_pips_reason_and_leaves_a_users_venv_alone(index, tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("scripts", "docker", ".venv"):
        (checkout / folder).mkdir(parents=True)
    shutil.copy(CHECKOUT / "scripts" / "dev", checkout / "scripts")
    (checkout / "docker" / "tasks.lock").write_text(f"absent==1 --hash=sha256:{'0' * 64}\n")
    environment = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run(checkout / "scripts/dev", env=environment, capture_output=True)
    assert result.returncode == 1
    assert b"No matching distribution found for absent==1" in result.stderr
    assert b"network" not in result.stderr
    assert not list((checkout / ".venv").iterdir())
